//! What caches may do with a page. None may serve a stale tail, or another life's data for an offset.

use http::{HeaderMap, HeaderValue, header};

use super::{call::Call, content, read_options::ReadOptions};
use crate::{
    http::headers::{self, NO_STORE},
    model::{Micros, SECOND, Start},
    streams::Delivery,
};

const MAX_AGE: i64 = 60;
const STALE_WHILE_REVALIDATE: i64 = 300;

pub fn cache_control(
    call: &Call<'_>,
    reading: &ReadOptions,
    delivery: &Delivery,
    now: Micros,
) -> HeaderValue {
    let page = &delivery.page;
    let sent_credential = call.request.headers.contains_key(header::AUTHORIZATION);
    // A shared cache would skip the checks of a gateway, which may not pass on what it checked.
    let has_gateway = sent_credential || call.app.config.allow_anonymous;
    let is_shared = call.app.is_public(&call.path) || (call.app.access.is_open() && !has_gateway);
    let audience = if is_shared { "public" } else { "private" };
    match reading.start {
        _ if page.is_empty() || page.has_ephemeral || delivery.gap => NO_STORE,
        Start::Now | Start::Last(_) => NO_STORE,
        _ if reading.backwards.is_some() => NO_STORE,
        // A fork that is made again accepts its source's offsets again, so those do not name one life.
        Start::At(offset) if !page.head.inherited(offset) && (reading.is_live || !page.up_to_date) => {
            let life = page.head.deadline.map_or(i64::MAX, |deadline| (deadline - now).max(0) / SECOND);
            let (fresh, stale) = (life.min(MAX_AGE), (life - MAX_AGE).clamp(0, STALE_WHILE_REVALIDATE));
            headers::value(format!("{audience}, max-age={fresh}, stale-while-revalidate={stale}"))
        }
        _ if is_shared => HeaderValue::from_static("no-cache"),
        _ => HeaderValue::from_static("private, no-cache"),
    }
}

/// Differs whenever the body, or a header that a 304 could not take back, does.
pub fn etag(delivery: &Delivery) -> String {
    let page = &delivery.page;
    let flags = [(page.up_to_date, ":u"), (page.is_last(), ":c"), (delivery.gap, ":g")];
    let flags: String = flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| *flag).collect();
    let (stream, from, len) = (page.head.id(), page.from, content::len(page));
    format!("\"{stream:x}:{}_{}:{}:{len}{flags}\"", from.position, from.tick, delivery.next)
}

/// By the weak comparison that If-None-Match calls for: a proxy that compresses marks the tag `W/`.
pub fn is_unchanged(request: &HeaderMap, etag: &str) -> bool {
    let lists = request.get_all(header::IF_NONE_MATCH).into_iter().filter_map(|list| list.to_str().ok());
    lists
        .flat_map(|list| list.split(','))
        .any(|tag| tag.trim() == "*" || tag.trim().trim_start_matches("W/") == etag)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_list_matches_exactly_when_it_holds_the_tag(tags in prop::collection::vec((" ?(W/)?", "[ab]{1,2}"), 1..4)) {
            let list: Vec<_> = tags.iter().map(|(weak, tag)| format!("{weak}\"{tag}\"")).collect();
            let request = HeaderMap::from_iter([(header::IF_NONE_MATCH, headers::value(list.join(",")))]);
            prop_assert_eq!(is_unchanged(&request, "\"a\""), tags.iter().any(|(_, tag)| tag == "a"));
        }
    }
}
