//! Where a webhook may be sent: to public addresses over HTTPS, and in development to this machine.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use url::{Host, Url};

const MAX_URL_BYTES: usize = 2048;
const LOCAL_SUFFIXES: [&str; 4] = [".localhost", ".local", ".internal", ".home.arpa"];

/// The networks that are not globally reachable, as an address and a prefix length.
const SPECIAL_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    // Azure's platform address, which looks public.
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];

/// All that can be told without resolving the name. Made at creation, and again at each delivery.
pub fn check_url(text: &str, allow_loopback: bool) -> Result<Url, &'static str> {
    if text.len() > MAX_URL_BYTES {
        return Err("it is longer than 2048 bytes");
    }
    let url = Url::parse(text).map_err(|_| "it is not an absolute URL")?;
    let (is_loopback, is_public) = match url.host().ok_or("it has no host")? {
        Host::Ipv4(address) => (address.is_loopback(), is_public_v4(address)),
        Host::Ipv6(address) => (address.is_loopback(), is_public_v6(address)),
        Host::Domain(name) => {
            let bare = name.trim_end_matches('.');
            let is_local = !bare.contains('.') || LOCAL_SUFFIXES.iter().any(|suffix| bare.ends_with(suffix));
            (name == "localhost", !is_local)
        }
    };
    match url.scheme() {
        _ if !url.username().is_empty() || url.password().is_some() => Err("it holds a user or a password"),
        "http" | "https" if is_loopback && allow_loopback => Ok(url),
        _ if is_loopback && !allow_loopback => Err("a loopback receiver needs --allow-loopback-webhooks"),
        "https" if is_public => Ok(url),
        "https" => Err("its host is not a public one"),
        _ => Err("it must start with https://"),
    }
}

/// The addresses of a name that passed [`check_url`], if every one of them may be called.
pub async fn resolve<F>(name: &str, resolver: F) -> Result<Vec<IpAddr>, String>
where
    F: Future<Output = std::io::Result<Vec<IpAddr>>>,
{
    let addresses = resolver.await.map_err(|error| format!("the name did not resolve: {error}"))?;
    let is_allowed = |address: &IpAddr| match address {
        _ if name == "localhost" => address.is_loopback(),
        IpAddr::V4(address) => is_public_v4(*address),
        IpAddr::V6(address) => is_public_v6(*address),
    };
    match !addresses.is_empty() && addresses.iter().all(is_allowed) {
        true => Ok(addresses),
        false => Err("the name resolves to an address that is not public".into()),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let within = |(network, bits): &([u8; 4], u32)| {
        (address.to_bits() ^ u32::from_be_bytes(*network)).leading_zeros() >= *bits
    };
    !SPECIAL_V4.iter().any(within)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64, by which a network without IPv4 reaches it.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public_v4(Ipv4Addr::from_bits(address.to_bits() as u32)),
        // Teredo and other protocols, documentation, and 6to4.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

/// These open no socket and ask no name server: addresses are only text here.
#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::model::testing::seeded;

    const NOT_PUBLIC: [&str; 24] = [
        "0.0.0.0",
        "10.0.0.1",
        "100.64.0.1",
        "100.127.255.255",
        "168.63.129.16",
        "169.254.169.254",
        "172.16.0.1",
        "172.31.255.255",
        "192.0.0.192",
        "192.168.1.1",
        "198.19.0.1",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::ffff:10.0.0.1",
        "::ffff:127.0.0.1",
        "::10.0.0.1",
        "64:ff9b::10.0.0.1",
        "64:ff9b:1::1",
        "2001::1",
        "2002:a00:1::",
        "fd00:ec2::254",
        "fe80::1",
        "ff02::1",
    ];
    const PUBLIC: [&str; 5] =
        ["100.128.0.1", "172.32.0.1", "223.255.255.1", "2600::1", "64:ff9b::172.32.0.1"];

    fn url_of(address: &str) -> String {
        format!("https://{}/hook", std::net::SocketAddr::new(address.parse().unwrap(), 8443))
    }

    fn resolves(name: &str, to: &[&str]) -> bool {
        let fake = std::future::ready(Ok(to.iter().map(|address| address.parse().unwrap()).collect()));
        resolve(name, fake).now_or_never().unwrap().is_ok()
    }

    #[test]
    fn only_public_addresses_pass_as_text_or_once_resolved() {
        for address in NOT_PUBLIC {
            assert!(check_url(&url_of(address), true).is_err(), "{address}");
            assert!(!resolves("worker.example", &[PUBLIC[0], address]), "{address}");
        }
        for address in PUBLIC {
            assert!(check_url(&url_of(address), false).is_ok(), "{address}");
            assert!(resolves("worker.example", &[address]), "{address}");
        }
        assert!(!resolves("worker.example", &[]));
    }

    #[test]
    fn other_spellings_schemes_and_local_names_are_refused() {
        let hosts = ["167772161", "0xa.1", "012.0.0.1", "１０.0.0.1", "db", "db.", "a.internal", "A.LOCAL."];
        let others = ["http://worker.example", "ftp://127.0.0.1", "file:///a", "/a", "https://u:p@a.example"];
        for url in hosts.map(|host| format!("https://{host}/")).into_iter().chain(others.map(String::from)) {
            assert!(check_url(&url, true).is_err(), "{url}");
        }
        assert!(check_url(&format!("https://a.example/{}", "a".repeat(2048)), true).is_err());
        assert!(check_url("https://worker.example/hooks?key=1", false).is_ok());
    }

    #[test]
    fn loopback_needs_the_flag_and_must_be_named_as_such() {
        for url in ["http://localhost:1/", "http://127.0.0.9/", "https://[::1]/", "http://2130706433/"] {
            assert!(check_url(url, true).is_ok() && check_url(url, false).is_err(), "{url}");
        }
        assert!(resolves("localhost", &["127.0.0.1", "::1"]));
        assert!(!resolves("localhost", &["10.0.0.1"]));
        assert!(!resolves("worker.example", &["127.0.0.1"]));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_address_is_judged_by_its_network_however_it_is_spelled(
            (network, bits, is_public) in select(vec![
                ([10u8, 0, 0, 0], 8u32, false), ([100, 64, 0, 0], 10, false), ([127, 0, 0, 0], 8, false),
                ([169, 254, 0, 0], 16, false), ([172, 16, 0, 0], 12, false), ([192, 168, 0, 0], 16, false),
                ([224, 0, 0, 0], 3, false), ([11, 0, 0, 0], 8, true), ([172, 32, 0, 0], 11, true),
            ]),
            rest in any::<u32>(),
        ) {
            let number = u32::from_be_bytes(network) | (rest >> bits);
            let address = Ipv4Addr::from_bits(number).to_string();
            let translated = format!("[64:ff9b::{address}]");
            for host in [address.clone(), number.to_string(), format!("{number:#x}"), format!("0{number:o}"), translated] {
                prop_assert_eq!(check_url(&format!("https://{host}/"), false).is_ok(), is_public, "{}", host);
            }
            prop_assert_eq!(resolves("worker.example", &[PUBLIC[0], &address]), is_public);
        }

        #[test]
        fn any_text_that_passes_is_https_without_credentials_and_passes_again(
            text in "(https://|https://|http://|ftp:|)([a-z:]{0,3}@)?(a\\.example|localhost|\\PC{0,6})[/:@#?\\\\.a1]{0,5}",
        ) {
            if let Ok(url) = check_url(&text, false) {
                prop_assert_eq!((url.scheme(), url.username(), url.password()), ("https", "", None));
                prop_assert_ne!(url.host_str(), Some("localhost"));
                prop_assert_eq!(check_url(url.as_str(), false), Ok(url.clone()));
            }
        }
    }
}
