//! Seeded requests, mostly near to valid ones: none may cause a 5xx, and every refusal has the error body.

use fastrand::Rng;
use futures_util::future::join_all;
use http::request::Builder;
use tailwater_conformance::{Deployment, Endpoint, Setup, on_each_store};

use crate::wire;

const SEEDS: u64 = 16;
const REQUESTS_PER_SEED: usize = 400;

const METHODS: &str = "PUT PUT PUT POST POST POST POST GET GET GET GET HEAD DELETE OPTIONS PATCH";
const NAMES: &str = "a b c d";
const NUMBERS: &str = "0 0 0 1 1 2 3 17 3600 -1 +1 01 1e3 2147483648 4294967296 253402300799 9007199254740991 \
    9007199254740992 9223372036854775807 9223372036854775808 18446744073709551615 18446744073709551616";
const INSTANTS: &str = "2099-01-01T00:00:00Z 1970-01-01T00:00:00Z 0000-01-01T00:00:00+23:59 \
    9999-12-31T23:59:59-23:59 9999-12-30T00:00:00Z 2099-06-30T23:59:60Z 2099-01-01T00:00:00.123456789123Z";
const TYPES: &str = "text/plain text/plain application/json application/json application/octet-stream \
    TEXT/Plain;charset=x / ;";
const OFFSETS: &str = "-1 -1 now 0000000000000000_0000000000000000 \
    9999999999999999_9999999999999999_ffffffffffffffff 0000000000000000_0000000000000000_0000000000000000";
const DEBRIS: &str = "% %00 %FF %2F %2e%2e %C3 %ED%A0%80 %0D%0A / // .. _ - , ; : = & ' * $1 9 f";
const BODIES: [&[u8]; 10] = [
    b"",
    b"",
    b"1",
    b"[1,2,3]",
    b"[]",
    b"[[],{}]",
    b"\"\\ud800\"",
    b"\xE2\x82",
    b"\0\xFF\r\n",
    b"\xEF\xBB\xBF",
];

on_each_store!(no_request_causes_a_server_error);

async fn no_request_causes_a_server_error(setup: Setup) {
    let server = Deployment::with_config(setup, "long_poll_timeout = \"5ms\"\nsse_max_age = \"5ms\"").await;
    let statuses = join_all((0..SEEDS).map(|seed| Fuzzer::new(seed).run(&server))).await.concat();
    for status in [200, 201, 204, 400, 404, 409, 410] {
        assert!(statuses.contains(&status), "the fuzzer never got far enough to see a {status}");
    }
    server.get("/readyz").await.expect(200);
}

struct Fuzzer {
    seed: u64,
    rng: Rng,
    /// Offsets that the server gave, for any of this fuzzer's streams.
    offsets: Vec<String>,
}

impl Fuzzer {
    fn new(seed: u64) -> Self {
        Self { seed, rng: Rng::with_seed(seed), offsets: Vec::new() }
    }

    async fn run(mut self, server: &Endpoint) -> Vec<u16> {
        let mut statuses = Vec::new();
        for step in 0..REQUESTS_PER_SEED {
            let method = self.pick(METHODS);
            let (request, body) = (self.request(&method), BODIES[self.rng.usize(..BODIES.len())]);
            let sent = format!("seed {}, step {step}: {request:?} {body:?}", self.seed);
            let reply = wire::send(server, request, body).await;
            assert!(reply.status < 500, "{sent} got {reply:?}");
            if reply.status >= 400 && method != "HEAD" {
                assert!(reply.body.starts_with(br#"{"error":"#), "{sent} got {reply:?}");
                reply.error();
            }
            self.offsets.extend(reply.header("stream-next-offset").map(str::to_owned));
            statuses.push(reply.status);
        }
        statuses
    }

    fn request(&mut self, method: &str) -> Builder {
        let query = [
            ("offset", 80, self.offset()),
            ("live", 40, self.value("sse long-poll")),
            ("cursor", 20, self.value(NUMBERS)),
            ("encoding", 10, self.value("base64")),
            ("limit", 5, self.value(NUMBERS)),
            ("max-bytes", 5, self.value(NUMBERS)),
            ("last", 5, self.value(NUMBERS)),
        ];
        let query = query.into_iter().filter(|(_, percent, _)| self.chance(*percent));
        let query: Vec<_> = query.map(|(name, _, value)| format!("{name}={value}")).collect();
        let target = format!("{}?{}", self.path(), query.join("&"));

        // A fork and a producer each take several headers, which must come together to get anywhere.
        let fork = if self.chance(30) { 1 } else { 0 };
        let producer = if self.chance(15) { 95 } else { 0 };
        let headers = [
            ("content-type", 90 - 70 * fork, self.value(TYPES)),
            ("stream-ttl", 10, self.value(NUMBERS)),
            ("stream-expires-at", 10, self.value(INSTANTS)),
            ("stream-seq", 10, self.value(NUMBERS)),
            ("stream-closed", 8, self.value("true TRUE false")),
            ("stream-durability", 10, self.value("durable ephemeral")),
            ("stream-forked-from", 95 * fork, self.path()),
            ("stream-fork-offset", 40 * fork, self.offset()),
            ("stream-fork-sub-offset", 30 * fork, self.value(NUMBERS)),
            ("producer-id", producer, self.value(NAMES)),
            ("producer-epoch", producer, self.value(NUMBERS)),
            // Not a near miss, which the server would hold for two seconds.
            ("producer-seq", producer, self.value("0 0 0 0 100 9007199254740991")),
            ("if-match", 5, self.offset()),
            ("if-none-match", 5, self.value("* \"x\" W/")),
            ("last-event-id", 5, self.offset()),
            ("origin", 3, self.value("http://localhost null")),
            ("x-forwarded-proto", 3, self.value("https")),
        ];
        let mut request = Builder::new().method(method).uri(target);
        for (name, percent, value) in headers {
            if self.chance(percent) {
                request = request.header(name, self.spoil(value));
            }
            if self.rng.u32(..400) == 0 {
                request = request.header(name, self.pick(DEBRIS));
            }
        }
        request
    }

    fn path(&mut self) -> String {
        let name = self.value(NAMES);
        format!("/v1/stream/{}/{name}", self.seed)
    }

    /// A recent offset, perhaps with one digit changed, or a made-up one.
    fn offset(&mut self) -> String {
        let Some(offset) = self.offsets.iter().rev().nth(self.rng.usize(..8)) else {
            return self.value(OFFSETS);
        };
        let mut offset = offset.clone();
        if self.chance(30) {
            return self.value(OFFSETS);
        }
        if self.chance(30) {
            let at = [0, 14, 15, 15, 15, 17, 32, 49][self.rng.usize(..8)];
            offset.replace_range(at..=at, &self.rng.digit(10).to_string());
        }
        offset
    }

    /// One of `words`, now and then with debris in it.
    fn value(&mut self, words: &str) -> String {
        let mut word = self.pick(words);
        while self.chance(6) {
            word.insert_str(self.rng.usize(..=word.len()), &self.pick(DEBRIS));
        }
        word
    }

    /// Now and then, what only a header can hold: nothing, a great deal, or bytes that are not text.
    fn spoil(&mut self, value: String) -> Vec<u8> {
        match self.rng.u8(..100) {
            0 => Vec::new(),
            1 => value.repeat(3000 / value.len()).into_bytes(),
            2 => [value.as_bytes(), b"\xFF\t\x80\"\\"].concat(),
            3 => format!("{value}é🌊").into_bytes(),
            _ => value.into_bytes(),
        }
    }

    fn pick(&mut self, words: &str) -> String {
        self.rng.choice(words.split_whitespace().collect::<Vec<_>>()).unwrap().to_owned()
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }
}
