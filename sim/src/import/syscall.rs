//! The grammar of one line of strace's output, whichever of `-f`, `-t`, `-T`, `-y` and `-x` shaped it.

use std::time::Duration;

use memchr::memmem;

pub struct Prefixed<'a> {
    /// 0 where the line has none.
    pub pid: u32,
    pub time: Option<Duration>,
    pub body: Body<'a>,
}

pub enum Body<'a> {
    Whole(&'a [u8]),
    /// The start of a call that another thread's line interrupted.
    Unfinished(&'a [u8]),
    Resumed(&'a [u8]),
    Exit,
    /// A signal, or a word from strace itself.
    Remark,
}

fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// `1700000000.123456` or `12:30:59.123456`.
fn time(text: &[u8]) -> Option<Duration> {
    let mut parts = text.splitn(2, |&byte| byte == b'.');
    let add = |sum: u64, part| sum.checked_mul(60)?.checked_add(number(part)?);
    let whole = parts.next()?.split(|&byte| byte == b':').try_fold(0, add)?;
    let fraction = parts.next().unwrap_or_default().iter().chain(&[b'0'; 9]).take(9);
    Some(Duration::new(whole, number(&fraction.copied().collect::<Vec<_>>())?))
}

fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let (word, rest) = text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()));
    (word, rest.trim_ascii_start())
}

/// What precedes `strace: Process 7 attached`. Without `-o`, strace writes that in the middle of a call, and the
/// rest of the call on the next line.
pub fn before_notice(line: &[u8]) -> Option<&[u8]> {
    let line = line.trim_ascii_end().strip_suffix(b" attached")?;
    let end = line.iter().rposition(|byte| !byte.is_ascii_digit())?;
    line[..end].strip_suffix(b"strace: Process")
}

pub fn split_prefix(line: &[u8]) -> Option<Prefixed<'_>> {
    let line = line.trim_ascii();
    let mut rest = line.strip_prefix(b"[pid").map_or(line, <[u8]>::trim_ascii_start);
    let (word, after) = split_word(rest);
    // With -Y, the command's name follows the pid.
    let digits = word.split(|byte| b"]<".contains(byte)).next()?;
    let pid = number(digits).inspect(|_| rest = after).unwrap_or(0);
    let (word, after) = split_word(rest);
    let time = time(word).inspect(|_| rest = after);
    let body = if let Some(resumed) = rest.strip_prefix(b"<... ") {
        Body::Resumed(&resumed[memchr::memchr(b'>', resumed)? + 1..])
    } else if rest.starts_with(b"+++ exited") || rest.starts_with(b"+++ killed") {
        Body::Exit
    } else if [&b"---"[..], b"+++", b"strace: ", b"[ Process"].iter().any(|mark| rest.starts_with(mark)) {
        Body::Remark
    } else if name_of(rest).is_none() {
        return None;
    } else if let Some(start) = rest.strip_suffix(b"<unfinished ...>") {
        Body::Unfinished(start)
    } else if rest.ends_with(b" ...>") {
        Body::Remark
    } else {
        Body::Whole(rest)
    };
    Some(Prefixed { pid, time, body })
}

pub fn name_of(call: &[u8]) -> Option<&[u8]> {
    let end = call.iter().position(|&byte| !(byte.is_ascii_alphanumeric() || b"_?".contains(&byte)))?;
    (end > 0 && call[end] == b'(').then(|| &call[..end])
}

/// Whether the line is a system call with its result.
pub fn is_one(line: &[u8]) -> bool {
    matches!(split_prefix(line), Some(Prefixed { body: Body::Whole(call), .. }) if Call::parse(call).is_some())
}

pub struct Call<'a> {
    pub arguments: Vec<&'a [u8]>,
    /// All after the equals sign.
    result: &'a [u8],
}

impl<'a> Call<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Call<'a>> {
        let mut start = name_of(text)?.len() + 1;
        let (mut at, mut depth, mut arguments) = (start, 0usize, Vec::new());
        loop {
            match *text.get(at)? {
                b'"' => at += 1 + string_length(&text[at + 1..])?,
                // A descriptor's path, in which strace escapes '>'.
                b'<' if text.get(at + 1) == Some(&b'/') => at += memchr::memchr(b'>', &text[at..])?,
                b'(' | b'[' | b'{' => depth += 1,
                b')' | b']' | b'}' if depth > 0 => depth -= 1,
                byte @ (b',' | b')') if depth == 0 => {
                    arguments.push(text[start..at].trim_ascii());
                    start = at + 1;
                    if byte == b')' {
                        let result = text[start..].trim_ascii_start().strip_prefix(b"=")?.trim_ascii_start();
                        return Some(Call { arguments, result });
                    }
                }
                _ => {}
            }
            at += 1;
        }
    }

    /// `None` if the call failed, or never returned.
    pub fn value(&self) -> Option<u64> {
        descriptor(split_word(self.result).0)
    }

    /// The path of the descriptor that the call returned, with `-y`.
    pub fn result_path(&self) -> Option<Vec<u8>> {
        annotated_path(self.result)
    }

    pub fn found_nothing(&self) -> bool {
        self.result.starts_with(b"-1 ENOENT")
    }

    /// With `-T`.
    pub fn took(&self) -> Duration {
        let last = self.result.rsplit(|&byte| byte == b' ').next().unwrap_or_default();
        last.strip_prefix(b"<").and_then(|last| time(last.strip_suffix(b">")?)).unwrap_or_default()
    }

    /// From the structure that a call of the stat family filled in.
    pub fn file_size(&self) -> Option<u64> {
        let fields = self.arguments.iter().find(|argument| argument.starts_with(b"{"))?;
        let digits = &fields[memmem::find(fields, b"_size=")? + 6..];
        number(digits.split(|byte| !byte.is_ascii_digit()).next()?)
    }
}

/// Up to the closing quote.
fn string_length(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        match *text.get(at)? {
            b'"' => return Some(at),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

/// The number in `3` or `3</data/a.jpg>`.
pub fn descriptor(text: &[u8]) -> Option<u64> {
    number(text.split(|&byte| byte == b'<').next()?)
}

/// The path in `3</data/a.jpg>` or `AT_FDCWD</data>`.
pub fn annotated_path(text: &[u8]) -> Option<Vec<u8>> {
    let inner = text[memchr::memchr(b'<', text)? + 1..].split(|byte| b"<>".contains(byte)).next()?;
    unescape(inner).filter(|path| path.starts_with(b"/"))
}

/// The bytes of a whole quoted string.
pub fn string(text: &[u8]) -> Option<Vec<u8>> {
    unescape(text.strip_prefix(b"\"")?.strip_suffix(b"\"")?)
}

fn unescape(mut text: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len());
    while let Some(at) = memchr::memchr(b'\\', text) {
        bytes.extend_from_slice(&text[..at]);
        let escape = &text[at + 1..];
        let in_radix = |digits, radix| u8::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
        let (byte, length) = match *escape.first()? {
            b'x' => (in_radix(escape.get(1..3)?, 16)?, 3),
            b'0'..=b'7' => {
                let length = escape.iter().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
                (in_radix(&escape[..length], 8)?, length)
            }
            b'n' => (b'\n', 1),
            b't' => (b'\t', 1),
            b'r' => (b'\r', 1),
            b'f' => (0x0c, 1),
            b'v' => (0x0b, 1),
            other => (other, 1),
        };
        bytes.push(byte);
        text = &escape[length..];
    }
    bytes.extend_from_slice(text);
    Some(bytes)
}
