//! Finds the last line of a JSON message that has several.
//!
//! `serde_json` cannot take up a parse where it left off, and parsing anew after each line would be quadratic.
//! So this only tells when to parse. It is the parser that judges the message.

#[derive(Default)]
pub struct Nesting {
    /// How many objects and arrays are open.
    depth: usize,
    /// The last line that was not blank ended with a value or a key.
    after_value: bool,
}

impl Nesting {
    /// Takes the next line. False if that completes the message, or shows that no further line could.
    pub fn goes_on_after(&mut self, line: &str) -> bool {
        let line = line.trim_ascii().as_bytes();
        let (Some(first), Some(last)) = (line.first(), line.last()) else { return self.depth > 0 };
        // Two values with no comma between them. This keeps a line that was cut short from swallowing the rest.
        if self.after_value && !b",:]}".contains(first) {
            return false;
        }
        self.after_value = !b",:[{".contains(last);

        let (mut bytes, mut in_string) = (line.iter(), false);
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' if in_string => _ = bytes.next(),
                _ if in_string => {}
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' if self.depth <= 1 => return false,
                b']' | b'}' => self.depth -= 1,
                _ => {}
            }
        }
        self.depth > 0 && !in_string
    }
}
