//! From a file's bytes to its text.

use std::borrow::Cow;
use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Drops a byte order mark, and turns UTF-16, which has one, into UTF-8. All else passes as it is.
pub fn decode(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// As [`decode`], for a file that may be compressed with gzip.
pub fn open<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match peek(input, GZIP_MAGIC.len() as u64)? {
        (magic, input) if magic == GZIP_MAGIC => Box::new(decode(MultiGzDecoder::new(input))),
        (_, input) => Box::new(decode(input)),
    })
}

/// The first `count` bytes, and a reader that still gives all of the input.
pub fn peek(mut input: impl Read, count: u64) -> io::Result<(Vec<u8>, impl Read)> {
    let mut head = Vec::new();
    input.by_ref().take(count).read_to_end(&mut head)?;
    Ok((head.clone(), Cursor::new(head).chain(input)))
}

/// A name that is not UTF-8, as it reads if Excel saved it. It may just as well be a file's raw name, so
/// only a lookup can tell which is meant.
pub fn from_windows_1252(name: &[u8]) -> Option<Cow<'_, str>> {
    str::from_utf8(name).is_err().then(|| encoding_rs::WINDOWS_1252.decode_without_bom_handling(name).0)
}
