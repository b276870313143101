use std::{convert::Infallible, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// A position in a stream, given by the server. Save it as text and resume from it later.
///
/// It is opaque, but the offsets of one stream sort in the order of its data.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Offset(Arc<str>);

impl Offset {
    /// The offset as the server wrote it.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl From<&str> for Offset {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl From<String> for Offset {
    fn from(text: String) -> Self {
        Self(text.into())
    }
}

impl From<Offset> for String {
    fn from(offset: Offset) -> Self {
        offset.as_str().to_owned()
    }
}

impl FromStr for Offset {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(text.into())
    }
}
