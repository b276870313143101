//! Where characters end in text that may be cut anywhere, and need not be valid.

/// The most bytes that a character can have while still unfinished.
pub const MAX_UNFINISHED: usize = 3;

pub fn is_continuation(byte: u8) -> bool {
    byte & 0xC0 == 0x80
}

/// How many bytes at the end of `text` begin a character that later bytes could finish.
pub fn unfinished_len(text: &[u8]) -> usize {
    let end = &text[text.len().saturating_sub(MAX_UNFINISHED)..];
    let Some(lead) = end.iter().rposition(|byte| *byte >= 0xC0) else { return 0 };
    match std::str::from_utf8(&end[lead..]) {
        Err(error) if error.valid_up_to() == 0 && error.error_len().is_none() => end.len() - lead,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing::seeded;

    #[test]
    fn bytes_that_nothing_could_finish_are_not_held() {
        for text in [&b"\xFF"[..], b"a\x82", b"\xE2a", b"\xC3\xA9\xA9", b"\xED\xA0", b""] {
            assert_eq!(unfinished_len(text), 0, "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_cut_moves_back_to_the_nearest_character_boundary(text in "[aé€😀]{1,8}") {
            for cut in 0..=text.len() {
                prop_assert_eq!(cut - unfinished_len(&text.as_bytes()[..cut]), text.floor_char_boundary(cut));
            }
        }
    }
}
