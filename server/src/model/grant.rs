//! What a token may do, and the templates that give grants to a token by its claims.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Glob, glob::Part};

/// None implies another, except that an append may also close.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Permission {
    Read,
    Append,
    Close,
    Create,
    Delete,
    Admin,
}

impl Permission {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Append => "append",
            Self::Close => "close",
            Self::Create => "create",
            Self::Delete => "delete",
            Self::Admin => "admin",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grant {
    pub stream: Glob,
    pub allow: Vec<Permission>,
}

/// The claim with this name, if it is text. Dots lead into nested claims, but a name may also hold dots, as a URL does.
pub fn text_claim<'a>(claims: &'a Value, name: &str) -> Option<&'a str> {
    let nested = |(dot, _)| text_claim(claims.get(&name[..dot])?, &name[dot + 1..]);
    match claims.get(name) {
        Some(whole) => whole.as_str(),
        None => name.rmatch_indices('.').find_map(nested),
    }
}

/// A glob in which a segment may be a claim, as in `users/{sub}/**`.
#[derive(Debug, Clone)]
pub struct Template(Vec<Slot>);

#[derive(Debug, Clone)]
enum Slot {
    Fixed(Part),
    Claim(String),
}

impl Template {
    pub fn new(text: &str) -> Result<Self, &'static str> {
        // A claim's name may hold slashes.
        let mut is_in_name = false;
        let ends_segment = |character| {
            is_in_name = character == '{' || (is_in_name && character != '}');
            character == '/' && !is_in_name
        };
        let slot = |segment: &str| match segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
            Some(name) if name.trim().is_empty() => Err("it has no claim's name between { and }"),
            Some(name) if !name.contains(['{', '}']) => Ok(Slot::Claim(name.trim().into())),
            // Two users could otherwise spell the same segment.
            _ if segment.contains(['{', '}']) => Err("a claim fills a whole segment, as in users/{sub}/**"),
            _ => Part::parse(segment).map(Slot::Fixed),
        };
        text.split(ends_segment).map(slot).collect::<Result<_, _>>().map(Self)
    }

    /// `None` if a claim is missing, or could not be one segment of a path.
    pub fn fill(&self, claims: &Value) -> Option<Glob> {
        let part = |slot: &Slot| match slot {
            Slot::Fixed(part) => Some(part.clone()),
            Slot::Claim(name) => text_claim(claims, name)
                .filter(|text| !text.is_empty() && !text.contains(['/', '\0']))
                .map(|text| Part::Literal(text.into())),
        };
        self.0.iter().map(part).collect::<Option<_>>().map(Glob::of)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::testing::seeded;

    fn filled(template: &str, claims: &Value) -> Option<String> {
        Template::new(template).unwrap().fill(claims).map(|glob| glob.to_string())
    }

    #[test]
    fn a_claim_is_found_by_its_whole_name_or_through_dots() {
        let claims =
            json!({ "o": { "id": "a" }, "https://x.example/org": "b", "https://x.example/m": { "id": "c" } });
        assert_eq!(filled("{o.id}/*", &claims).unwrap(), "a/*");
        assert_eq!(filled("t/{https://x.example/org}/{ https://x.example/m.id }", &claims).unwrap(), "t/b/c");
    }

    #[test]
    fn a_claim_that_is_not_one_segment_of_text_grants_nothing() {
        for sub in [json!(""), json!("a/b"), json!("a\0"), json!(7), json!(["a"]), json!({}), json!(null)] {
            assert_eq!(filled("users/{sub}/**", &json!({ "sub": sub })), None, "{sub}");
        }
        assert_eq!(filled("users/{sub}/**", &json!({})), None);
    }

    #[test]
    fn malformed_templates_are_refused() {
        for template in ["u-{sub}", "{a}{b}", "{a}-{b}", "{sub", "sub}", "{}", "/{sub}", "{sub}/", "a*/{sub}"]
        {
            assert!(Template::new(template).is_err(), "{template}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_claim_is_never_a_wildcard(own in "[a*]{1,2}", other in "[a*]{1,2}") {
            let glob = Template::new("u/{sub}/**").unwrap().fill(&json!({ "sub": own })).unwrap();
            prop_assert_eq!(glob.matches(&format!("u/{other}/x")), own == other);
            prop_assert!(!glob.covers(&Glob::new("u/*/x").unwrap()) && !glob.covers(&Glob::new("u/**").unwrap()));
            prop_assert_eq!(glob.prefix(), format!("u/{own}"));
        }
    }
}
