//! Users' bytes, made safe to show.

use std::fmt::Write;

/// `bytes` on one line, with nothing that a terminal would obey: control characters, marks that reorder
/// text, and bytes that are not UTF-8 are written as escapes.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() || moves_text(c) {
                text.extend(c.escape_default());
            } else {
                text.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Unicode's direction marks, and its line and paragraph separators.
fn moves_text(c: char) -> bool {
    matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn ordinary_names_are_unchanged() {
        assert_eq!(printable("猫/it's \"é\".jpg".as_bytes()), "猫/it's \"é\".jpg");
    }

    #[test]
    fn what_a_terminal_would_obey_is_escaped() {
        assert_eq!(printable(b"a\x1b[2J\n\xff"), r"a\u{1b}[2J\n\xff");
        assert_eq!(printable("\u{9b}\u{202e}".as_bytes()), r"\u{9b}\u{202e}");
    }
}
