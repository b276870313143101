//! Which events of a State Protocol stream still matter. No I/O.
//!
//! The stock consumers differ: `MaterializedState` replaces a key's value, and `StreamDB` merges its top-level
//! fields into the old one. So a key keeps its latest write, and each earlier one that was the last to set a
//! field. Both then reach the same state as before, whether or not they had applied the history.
//!
//! A snapshot has no control events. `StreamDB` throws on a `reset` that begins a batch, and
//! `MaterializedState` takes a snapshot's markers for a type without a name.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::event::{Entity, Event, WriteText};

struct Write {
    /// Its place among the writes that were read.
    position: u64,
    text: WriteText,
}

/// A write is freed once neither field refers to it.
#[derive(Default)]
struct Writes {
    latest: Option<Arc<Write>>,
    by_field: HashMap<String, Arc<Write>>,
}

#[derive(Default)]
pub struct State {
    entities: HashMap<Entity, Writes>,
    writes: u64,
    bytes: u64,
}

impl State {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Marker => {}
            Event::Reset => *self = Self::default(),
            Event::Delete(entity) => {
                let Writes { latest, by_field } = self.entities.remove(&entity).unwrap_or_default();
                self.bytes -= freed_bytes(by_field.into_values().chain(latest));
            }
            Event::Write { entity, fields, text } => {
                self.bytes += text.bytes();
                self.writes += 1;
                let write = Arc::new(Write { position: self.writes, text });
                let Writes { latest, by_field } = self.entities.entry(entity).or_default();
                self.bytes -= match fields {
                    Some(fields) => freed_bytes(
                        fields.into_iter().filter_map(|name| by_field.insert(name, write.clone())),
                    ),
                    None => freed_bytes(by_field.drain().map(|(_, earlier)| earlier)),
                };
                self.bytes -= freed_bytes(latest.replace(write));
            }
        }
    }

    /// About the size of the snapshot.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The writes that matter, in the stream's order. Each key begins with an insert.
    pub fn snapshot(&self) -> Vec<String> {
        let mut events = BTreeMap::new();
        for Writes { latest, by_field } in self.entities.values() {
            let writes: BTreeMap<_, _> =
                by_field.values().chain(latest).map(|write| (write.position, &write.text)).collect();
            for (index, (position, text)) in writes.into_iter().enumerate() {
                events.insert(position, text.with_operation(if index == 0 { "insert" } else { "update" }));
            }
        }
        events.into_values().collect()
    }
}

fn freed_bytes(released: impl IntoIterator<Item = Arc<Write>>) -> u64 {
    released.into_iter().filter_map(Arc::into_inner).map(|write| write.text.bytes()).sum()
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_map, vec},
        prelude::*,
        sample::select,
    };
    use serde_json::{Map, Value, json};

    use super::*;
    use crate::model::testing::seeded;

    fn state_of(events: &[String]) -> State {
        let mut state = State::default();
        events.iter().for_each(|event| state.apply(Event::parse(event).unwrap()));
        state
    }

    fn materialize(events: &[String], merges: bool) -> BTreeMap<String, Map<String, Value>> {
        let mut rows = BTreeMap::<_, Map<_, _>>::new();
        for event in events {
            let event: Value = serde_json::from_str(event).unwrap();
            let entity = format!("{}{}", event["type"], event["key"]);
            let value = event["value"].as_object().cloned().unwrap_or_default();
            match event["headers"]["operation"].as_str() {
                None => rows.clear(),
                Some("delete") => drop(rows.remove(&entity)),
                Some(_) if merges => rows.entry(entity).or_default().extend(value),
                Some(_) => drop(rows.insert(entity, value)),
            }
        }
        rows
    }

    fn event() -> impl Strategy<Value = String> {
        let operation = select(vec!["insert", "update", "upsert", "update", "delete"]);
        let change = ("[tu]", "[12]", operation, btree_map("[abc]", 0..9u8, 0..3)).prop_map(
            |(kind, key, operation, value)| {
                json!({ "type": kind, "key": key, "value": value, "headers": { "operation": operation } })
            },
        );
        prop_oneof![30 => change, 1 => Just(json!({ "headers": { "control": "reset" } }))]
            .prop_map(|event| event.to_string())
    }

    #[test]
    fn a_value_that_is_no_object_replaces_all_before_it() {
        let write =
            |value| format!(r#"{{"key":"k","type":"t","value":{value},"headers":{{"operation":"insert"}}}}"#);
        assert_eq!(state_of(&[write(r#"{"a":1}"#), write("null")]).snapshot(), [write("null")]);
        assert_eq!(state_of(&[write("[1]"), write("{}")]).snapshot(), [write("{}")]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn new_and_live_consumers_of_either_kind_reach_the_same_state(history in vec(event(), 0..40), merges: bool) {
            let state = state_of(&history);
            let (snapshot, expected) = (state.snapshot(), materialize(&history, merges));
            prop_assert_eq!(&materialize(&snapshot, merges), &expected);
            prop_assert_eq!(&materialize(&[history, snapshot.clone()].concat(), merges), &expected);
            prop_assert!(snapshot.len() <= 4 * expected.len());
            let again = state_of(&snapshot);
            prop_assert_eq!((again.bytes(), again.snapshot()), (state.bytes(), snapshot));
        }
    }
}
