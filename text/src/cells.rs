//! What people write around a name or a number.

/// What may part a file's name from the rest of its line, besides a space.
const NAME_ENDS: &[u8] = b"#?,;|";

/// What a column of paths is called, as [`header_key`] gives it, the clearest first.
pub const PATH_HEADERS: &[&str] = &["path", "filepath", "file", "filename", "name"];

/// A column's header in lower case, and without spaces or signs.
pub fn header_key(cell: &[u8]) -> String {
    let text = String::from_utf8_lossy(cell).replace('µ', "u");
    text.chars().filter(|c| c.is_alphanumeric()).collect::<String>().to_lowercase()
}

pub fn is_path_header(cell: &[u8]) -> bool {
    PATH_HEADERS.contains(&header_key(cell).as_str())
}

/// Without the spaces around it, no-break ones included.
pub fn trim(mut text: &[u8]) -> &[u8] {
    const NO_BREAK_SPACE: &[u8] = "\u{a0}".as_bytes();
    loop {
        text = text.trim_ascii();
        match text.strip_prefix(NO_BREAK_SPACE).or(text.strip_suffix(NO_BREAK_SPACE)) {
            Some(shorter) => text = shorter,
            None => return text,
        }
    }
}

/// Without the spaces and the quotes around it.
pub fn unquote(text: &[u8]) -> &[u8] {
    match trim(text) {
        [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner,
        text => text,
    }
}

/// Whether the line is surely a comment. A name may begin with `#`, but hardly with a space after it.
pub fn is_comment(line: &[u8]) -> bool {
    matches!(trim(line), [b'#'] | [b'#', b' ', ..])
}

/// `42` for `42.0` or `42,00`, as pandas and spreadsheets save a whole number in a column with gaps.
pub fn without_zero_fraction(cell: &[u8]) -> &[u8] {
    let (digits, rest) = cell.split_at(cell.iter().take_while(|byte| byte.is_ascii_digit()).count());
    match rest {
        // Three zeros are more likely a thousand.
        [b'.' | b',', b'0'] | [b'.' | b',', b'0', b'0'] if !digits.is_empty() => digits,
        _ => cell,
    }
}

/// Whether the text ends in a dot and a word, as most files' names do.
pub fn has_extension(text: &[u8]) -> bool {
    let extension = text.iter().rposition(|&byte| byte == b'.').map_or(&[][..], |dot| &text[dot + 1..]);
    extension.iter().all(u8::is_ascii_alphanumeric) && extension.iter().any(u8::is_ascii_alphabetic)
}

/// The shortest start of the text that `is_name` accepts, as in `my cat.jpg 3` or `cat.jpg#0`, or else all of it.
pub fn leading_name(text: &[u8], is_name: impl Fn(&[u8]) -> bool) -> &[u8] {
    let ends = (1..text.len()).filter(|&at| text[at].is_ascii_whitespace() || NAME_ENDS.contains(&text[at]));
    // No path is longer, and without a bound a line of spaces would take quadratic time.
    let mut starts = ends.take_while(|&end| end < 4096).map(|end| &text[..end]);
    starts.find(|start| is_name(start)).unwrap_or(text)
}

/// `a.jpg` for `a.jpg#0`, which numbers its captions, or for the end of a URL, `a.jpg?size=2`.
pub fn without_fragment(cell: &[u8], is_name: impl Fn(&[u8]) -> bool) -> &[u8] {
    let has_fragment = memchr::memchr2(b'#', b'?', cell).is_some() && !is_name(cell);
    if has_fragment { leading_name(cell, is_name) } else { cell }
}

/// A line may be a name with spaces in it, or a name with labels before or after it. These are the parts that
/// may be the name, the likeliest first: the leading name, that without its first word, and the first words.
pub fn line_readings(line: &[u8], is_name: impl Fn(&[u8]) -> bool) -> impl Iterator<Item = &[u8]> {
    let line = trim(line);
    let name = leading_name(line, is_name);
    let after_label = name.iter().position(u8::is_ascii_whitespace).map_or(name, |at| &name[at..]);
    let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    [name, after_label].into_iter().chain(words.take(3)).map(unquote)
}
