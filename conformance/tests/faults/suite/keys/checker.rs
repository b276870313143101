//! Judges the answers to the requests that share an `Idempotency-Key`. It does no I/O.

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    /// A 204, with its offset.
    Stored(String),
    /// The same with `Idempotent-Replayed`.
    Replayed(String),
    /// A 409, with its code.
    Refused(String),
}

impl Answer {
    pub fn offset(&self) -> &str {
        match self {
            Self::Stored(offset) | Self::Replayed(offset) => offset,
            Self::Refused(_) => "",
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Resend {
    SameBody,
    OtherBody,
}

/// The rules that a key's first answers break. All may be replays, since the very first may have been lost.
pub fn check_first(answers: &[Answer]) -> Vec<&'static str> {
    let stored = answers.iter().filter(|answer| matches!(answer, Answer::Stored(_))).count();
    let offsets_differ = answers.windows(2).any(|pair| pair[0].offset() != pair[1].offset());
    let rules = [("two first answers", stored > 1), ("a repeat got another offset", offsets_differ)];
    rules.into_iter().filter_map(|(rule, is_broken)| is_broken.then_some(rule)).collect()
}

/// The rule that is broken by the answer to a request that was sent after the key was acknowledged at `offset`.
pub fn check_later(offset: &str, resend: Resend, answer: &Answer) -> Option<&'static str> {
    match (resend, answer) {
        (Resend::SameBody, Answer::Replayed(replayed)) if replayed == offset => None,
        (Resend::SameBody, Answer::Replayed(_)) => Some("a repeat got another offset"),
        (Resend::SameBody, _) => Some("a repeat was not recognised"),
        (Resend::OtherBody, Answer::Refused(code)) if code == "IDEMPOTENCY_CONFLICT" => None,
        (Resend::OtherBody, _) => Some("another body got no conflict"),
    }
}

#[cfg(test)]
mod tests {
    use super::{Answer::*, Resend::*, *};

    #[test]
    fn requests_at_once_have_one_offset_and_at_most_one_first_answer() {
        assert_eq!(check_first(&[Replayed("a".into()), Stored("a".into())]), [""; 0]);
        assert_eq!(check_first(&[Replayed("a".into()), Replayed("a".into())]), [""; 0]);
        assert_eq!(check_first(&[Stored("a".into()), Stored("a".into())]), ["two first answers"]);
        assert_eq!(check_first(&[Stored("a".into()), Replayed("b".into())]), ["a repeat got another offset"]);
    }

    #[test]
    fn a_repeat_that_does_not_get_the_first_answer_is_found() {
        assert_eq!(check_later("a", SameBody, &Replayed("a".into())), None);
        assert_eq!(check_later("a", SameBody, &Replayed("b".into())), Some("a repeat got another offset"));
        for answer in [Stored("a".into()), Stored("b".into()), Refused("IDEMPOTENCY_CONFLICT".into())] {
            assert_eq!(check_later("a", SameBody, &answer), Some("a repeat was not recognised"));
        }
    }

    #[test]
    fn another_body_that_gets_no_conflict_is_found() {
        assert_eq!(check_later("a", OtherBody, &Refused("IDEMPOTENCY_CONFLICT".into())), None);
        for answer in [Stored("b".into()), Replayed("a".into()), Refused("STREAM_CLOSED".into())] {
            assert_eq!(check_later("a", OtherBody, &answer), Some("another body got no conflict"));
        }
    }
}
