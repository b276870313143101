//! The messages of the State Protocol. No I/O.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

type Object<'a> = BTreeMap<String, &'a RawValue>;

/// The `type` and the `key`.
pub type Entity = (String, String);

pub enum Event {
    /// An insert, update or upsert, which consumers treat alike. `fields` are the value's, if it is an object.
    Write {
        entity: Entity,
        fields: Option<Vec<String>>,
        text: WriteText,
    },
    Delete(Entity),
    Reset,
    /// The start or end of a snapshot, which changes no state.
    Marker,
}

/// A write's JSON, up to the value of its `headers.operation`.
pub struct WriteText(String);

impl WriteText {
    /// The history that `old_value` refers to is about to go. All else keeps its bytes.
    fn new(mut event: Object<'_>, mut headers: Object<'_>) -> Self {
        event.retain(|name, _| name != "old_value" && name != "headers");
        headers.remove("operation");
        Self(format!(r#"{{{}"headers":{{{}"operation":"#, members(event), members(headers)))
    }

    pub fn bytes(&self) -> u64 {
        self.0.len() as u64
    }

    pub fn with_operation(&self, operation: &str) -> String {
        format!(r#"{}"{operation}"}}}}"#, self.0)
    }
}

impl Event {
    /// The error completes "it is not a State Protocol event: ...".
    pub fn parse(message: &str) -> Result<Self, String> {
        let event = object(message).ok_or("it is not an object")?;
        let headers = event.get("headers").and_then(|headers| object(headers.get()));
        let headers = headers.ok_or("it has no \"headers\" object")?;
        if headers.contains_key("control") && !headers.contains_key("operation") {
            return match text(&headers, "control")?.as_str() {
                "reset" => Ok(Self::Reset),
                "snapshot-start" | "snapshot-end" => Ok(Self::Marker),
                _ => Err("its control is not reset, snapshot-start or snapshot-end".to_owned()),
            };
        }
        let operation = text(&headers, "operation")?;
        let entity = (text(&event, "type")?, text(&event, "key")?);
        match operation.as_str() {
            "delete" => Ok(Self::Delete(entity)),
            "insert" | "update" | "upsert" => {
                let value = event.get("value").ok_or("it has no \"value\"")?;
                let fields = object(value.get()).map(|value| value.into_keys().collect());
                Ok(Self::Write { entity, fields, text: WriteText::new(event, headers) })
            }
            _ => Err("its operation is not insert, update, upsert or delete".to_owned()),
        }
    }
}

fn object(json: &str) -> Option<Object<'_>> {
    serde_json::from_str(json).ok()
}

fn text(object: &Object<'_>, name: &str) -> Result<String, String> {
    let text = object.get(name).and_then(|value| serde_json::from_str::<String>(value.get()).ok());
    text.filter(|text| !text.is_empty())
        .ok_or_else(|| format!("its {name:?} is missing, empty or not a string"))
}

/// Each is followed by a comma.
fn members(object: Object<'_>) -> String {
    object.into_iter().map(|(name, value)| format!("{}:{value},", serde_json::Value::String(name))).collect()
}
