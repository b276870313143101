//! Which web pages may use the server.

use std::net::IpAddr;

use url::{Host, Url};

use crate::config::{Config, values::AllowedOrigin};

#[derive(Debug, Clone)]
pub struct Origins {
    any: bool,
    listed: Vec<String>,
    loopback: bool,
    /// A page can point its own name at 127.0.0.1 and so seem to be the server's own origin. A name in
    /// `Host` is therefore trusted only where credentials stand guard, or a gateway whose name is not known.
    trusts_host_names: bool,
}

impl Origins {
    pub(super) fn new(config: &Config, is_open: bool) -> Self {
        let exact = |origin: &AllowedOrigin| match origin {
            AllowedOrigin::Exact(origin) => Some(origin.clone()),
            AllowedOrigin::Any => None,
        };
        let own = config.public_url.as_ref().map(|url| url.origin());
        Self {
            any: config.cors_origin.contains(&AllowedOrigin::Any)
                || (config.cors_origin.is_empty() && !is_open),
            listed: config.cors_origin.iter().filter_map(exact).chain(own).collect(),
            loopback: config.cors_origin.is_empty(),
            trusts_host_names: !is_open || (config.allow_anonymous && config.public_url.is_none()),
        }
    }

    pub fn allows_any(&self) -> bool {
        self.any
    }

    /// `host` is the one that the request was addressed to.
    pub fn allows(&self, origin: &str, host: Option<&str>) -> bool {
        if self.any || self.listed.iter().any(|listed| listed == origin) {
            return true;
        }
        let Some(url) = Url::parse(origin).ok().filter(|url| matches!(url.scheme(), "http" | "https")) else {
            return false;
        };
        let (is_name, is_loopback) = match url.host() {
            Some(Host::Domain(name)) => (true, name == "localhost" || name.ends_with(".localhost")),
            Some(Host::Ipv4(address)) => (false, address.is_loopback()),
            Some(Host::Ipv6(address)) => (false, IpAddr::from(address).to_canonical().is_loopback()),
            None => return false,
        };
        let is_own =
            origin.split_once("://").zip(host).is_some_and(|((_, own), host)| own.eq_ignore_ascii_case(host));
        (is_loopback && self.loopback) || (is_own && (is_loopback || !is_name || self.trusts_host_names))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    fn origins(toml: &str, is_open: bool) -> Origins {
        Origins::new(&Config::from_toml(toml, "test").unwrap(), is_open)
    }

    #[test]
    fn an_open_server_allows_loopback_pages_and_no_lookalike() {
        let open = origins("", true);
        for origin in
            ["http://localhost:3000", "https://app.localhost", "http://127.0.0.2", "http://[::1]:80"]
        {
            assert!(open.allows(origin, None), "{origin}");
        }
        for origin in
            ["null", "https://localhost.example", "http://127.0.0.1.example", "file://localhost", ""]
        {
            assert!(!open.allows(origin, Some("127.0.0.1:4437")), "{origin}");
        }
    }

    #[test]
    fn a_name_is_the_servers_own_only_behind_a_gateway_or_as_its_public_url() {
        let (origin, host) = ("http://streams.example:4437", Some("streams.example:4437"));
        assert!(!origins("", true).allows(origin, host));
        assert!(origins("allow_anonymous = true", true).allows(origin, host));
        assert!(
            !origins("allow_anonymous = true\npublic_url = 'http://127.0.0.1:4437'", true)
                .allows(origin, host)
        );
        assert!(origins("public_url = 'http://streams.example:4437/x'", true).allows(origin, None));
    }

    #[test]
    fn a_list_replaces_the_default() {
        assert!(origins("", false).allows("https://any.example", None));
        let listed = origins("cors_origin = 'https://App.example:443/'", false);
        assert!(listed.allows("https://app.example", None));
        assert!(!listed.allows("https://any.example", None));
        assert!(!listed.allows("http://localhost:3000", Some("localhost:4437")));
        assert!(listed.allows("http://localhost:4437", Some("localhost:4437")));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_open_server_goes_by_the_end_of_the_host_alone(
            before in "((localhost|127\\.0\\.0\\.1|app)[.@-]){0,2}",
            last in "localhost|example",
            port in "(:[1-9][0-9]{0,3})?",
        ) {
            let is_loopback = last == "localhost" && !before.ends_with('-');
            prop_assert_eq!(origins("", true).allows(&format!("http://{before}{last}{port}"), None), is_loopback);
        }
    }
}
