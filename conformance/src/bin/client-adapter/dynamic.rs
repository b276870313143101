//! Headers that change from one request to the next.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use crate::command::ValueType;

enum Source {
    Counter(u64),
    Timestamp,
    Token(String),
}

#[derive(Default)]
pub struct DynamicHeaders {
    sources: BTreeMap<String, Source>,
    /// What the library was last given. It stays empty if the library does not ask.
    pub sent: BTreeMap<String, String>,
}

impl DynamicHeaders {
    pub fn set(&mut self, name: String, value_type: ValueType, token: Option<String>) {
        let source = match value_type {
            ValueType::Counter => Source::Counter(0),
            ValueType::Timestamp => Source::Timestamp,
            ValueType::Token => Source::Token(token.unwrap_or_default()),
        };
        self.sources.insert(name, source);
    }

    pub fn compute(&mut self) -> Vec<(String, String)> {
        for (name, source) in &mut self.sources {
            let value = match source {
                Source::Counter(count) => {
                    *count += 1;
                    count.to_string()
                }
                Source::Timestamp => UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().to_string(),
                Source::Token(token) => token.clone(),
            };
            self.sent.insert(name.clone(), value);
        }
        self.sent.clone().into_iter().collect()
    }
}
