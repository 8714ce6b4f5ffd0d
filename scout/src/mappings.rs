//! Reads `/proc/self/maps` and `/proc/self/smaps`.

use crate::sys::memory::Span;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mapping<'a> {
    pub span: Span,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    pub offset: u64,
    /// A path, a name in brackets, or nothing.
    pub name: &'a [u8],
    /// What a fork would share until either side writes it. Only `smaps` gives this.
    pub anonymous_bytes: u64,
    /// It is marked `MADV_DONTFORK`. Only `smaps` gives this.
    pub is_kept_from_forks: bool,
}

pub fn parse(table: &[u8]) -> Vec<Mapping<'_>> {
    let mut mappings: Vec<Mapping> = Vec::new();
    for line in table.split(|&byte| byte == b'\n') {
        // An address is in lower case, and the name of a field begins with a capital.
        if !line.first().is_some_and(u8::is_ascii_uppercase) {
            mappings.extend(parse_heading(line));
        } else if let Some(mapping) = mappings.last_mut() {
            if let Some(rest) = line.strip_prefix(b"Anonymous:") {
                mapping.anonymous_bytes = number(split_word(rest).0, 10).unwrap_or(0) << 10;
            } else if let Some(flags) = line.strip_prefix(b"VmFlags:") {
                mapping.is_kept_from_forks = flags.split(|&byte| byte == b' ').any(|flag| flag == b"dc");
            }
        }
    }
    mappings
}

/// Joins neighbours that are alike. Advice splits a mapping, as when numpy asks for huge pages in an array.
pub fn joined(mut mappings: Vec<Mapping>) -> Vec<Mapping> {
    let traits = |mapping: &Mapping| (mapping.is_writable, mapping.is_shared, mapping.is_kept_from_forks);
    mappings.dedup_by(|next, last| {
        let is_alike =
            last.span.end == next.span.start && last.name == next.name && traits(last) == traits(next);
        if is_alike {
            last.span.end = next.span.end;
            last.anonymous_bytes += next.anonymous_bytes;
        }
        is_alike
    });
    mappings
}

fn parse_heading(line: &[u8]) -> Option<Mapping<'_>> {
    let (span, rest) = split_word(line);
    let (rights, rest) = split_word(rest);
    let (offset, rest) = split_word(rest);
    let (_device, rest) = split_word(rest);
    let (_inode, name) = split_word(rest);
    let mut bounds = span.split(|&byte| byte == b'-').map(|bound| number(bound, 16));
    Some(Mapping {
        span: bounds.next()?? as usize..bounds.next()?? as usize,
        is_writable: rights.contains(&b'w'),
        is_executable: rights.contains(&b'x'),
        is_shared: rights.contains(&b's'),
        offset: number(offset, 16)?,
        name: name.trim_ascii_start(),
        ..Mapping::default()
    })
}

fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    let text = text.trim_ascii_start();
    text.split_at(text.iter().position(|&byte| byte == b' ').unwrap_or(text.len()))
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_spaces_and_bytes() {
        let table = b"1000-3000 r--s 0000a000 00:2f 77      /a mount/\xff.bin\nAnonymous:    0 kB\n\
            a000-b000 rw-p 00000000 00:00 0 \nAnonymous:    4 kB\nVmFlags: rd wr dc \n";
        let [file, heap] = &parse(table)[..] else { panic!("there are two") };
        assert_eq!((file.name, file.offset, file.is_shared), (&b"/a mount/\xff.bin"[..], 0xa000, true));
        assert_eq!((&heap.span, heap.name, heap.anonymous_bytes), (&(0xa000..0xb000), &b""[..], 4096));
        assert!(heap.is_writable && heap.is_kept_from_forks && !file.is_kept_from_forks);
    }
}
