//! Keeps credentials out of all text that leaves the library.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderMap;
use percent_encoding::percent_decode_str;
use url::Url;

/// Shorter values are not credentials, and replacing them would garble ordinary words.
const MIN_SECRET_LEN: usize = 6;

/// What a request carried that a server or proxy might quote back in an error.
#[derive(Default)]
pub struct Secrets {
    pub headers: HeaderMap,
    /// The stream's URL as the caller gave it, without the protocol's own parameters.
    pub url: Option<Url>,
}

impl Secrets {
    pub fn remove_from(&self, text: &str) -> String {
        // The last word, since a token is often quoted without its `Bearer`.
        let in_headers = self.headers.values().filter_map(|value| value.to_str().ok()?.rsplit(' ').next());
        let in_url = self.url.iter().flat_map(|url| {
            let pairs = url.query().unwrap_or_default().split('&');
            pairs.map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value)).chain(url.password())
        });
        let basic = self.url.as_ref().and_then(basic_credentials);
        let secrets = in_headers.chain(in_url).chain(basic.as_deref());
        secrets.filter(|secret| secret.len() >= MIN_SECRET_LEN).fold(text.to_owned(), |text, secret| {
            let decoded = percent_decode_str(secret).decode_utf8_lossy();
            text.replace(secret, "[hidden]").replace(&*decoded, "[hidden]")
        })
    }
}

/// The form in which a URL's user and password are sent.
fn basic_credentials(url: &Url) -> Option<String> {
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    (pair != ":").then(|| BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>()))
}

/// The URL without its user, password and query.
pub fn public_url(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}
