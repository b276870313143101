//! The inspector: the files of `server/ui`, built in. They hold no data, so they need no credential.

use axum::{Router, response::Redirect, routing::get};
use http::{StatusCode, header};

/// Nothing from elsewhere, nothing inline, no framing, and no string may become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

/// For curl, which does not follow the redirect.
const WELCOME: &str = "This is Tailwater. Streams are at /v1/stream/{path}, the inspector at /ui, and the API at /openapi.json.\n";

/// The route, content type and text of each file.
macro_rules! files {
    ($($content_type:literal: $($name:literal)+;)+) => {
        [
            ("/ui/", "text/html; charset=utf-8", include_str!("../../ui/index.html")),
            $($((concat!("/ui/", $name), $content_type, include_str!(concat!("../../ui/", $name))),)+)+
        ]
    };
}

const FILES: &[(&str, &str, &str)] = &files! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "style.css";
    "text/javascript; charset=utf-8": "api.js" "compose.js" "dialogs.js" "dom.js" "format.js" "http.js"
        "json.js" "list.js" "log.js" "main.js" "offsets.js" "pages.js" "poller.js" "rate.js" "reader.js"
        "rows.js" "search.js" "session.js" "stream.js" "subscriptions.js" "tools.js" "watch.js";
};

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    // Relative, as is every address in the files, so that a gateway's prefix is kept.
    let router = Router::new()
        .route("/", get(async || (StatusCode::TEMPORARY_REDIRECT, [(header::LOCATION, "ui/")], WELCOME)))
        .route("/ui", get(async || Redirect::temporary("ui/")));
    FILES.iter().fold(router, |router, &(route, content_type, text)| {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            // An upgrade must not leave a browser with a mix of old and new modules.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(route, get(async move || (headers, text)))
    })
}
