//! What a scout sends. `python/foreread/_scout/channel.py` writes it, and
//! `docs/internals/hint-message.md` gives the layout.

use bytes::Buf;
use foreread_predictor::{Ending, Extent, FileId, Forecast, Read};

const MESSAGE_BYTES: u32 = 16_000;
/// `_IOW('F', 0x72, char[16000])`, as x86 and Arm spell it.
pub const REQUEST: u32 = 1 << 30 | MESSAGE_BYTES << 16 | (b'F' as u32) << 8 | 0x72;

const IS_RESUMED: u8 = 1;
const WAITS: u8 = 2;
const HAS_DONE: u8 = 4;
const IS_URGENT: u8 = 1;

pub struct Message<'a> {
    /// As yet without reads.
    pub forecast: Forecast,
    pub paths: Vec<&'a [u8]>,
    /// Each with the index of its path, which stands in for its file.
    pub reads: Vec<(usize, Read)>,
    /// The sender wants no answer until its urgent ranges have arrived.
    pub waits: bool,
}

/// `None` if the bytes are not a message.
pub fn decode(mut bytes: &[u8]) -> Option<Message<'_>> {
    let [version, end, flags, _] = bytes.try_get_u32_le().ok()?.to_le_bytes();
    let mut forecast = Forecast::new(bytes.try_get_u64_le().ok()?);
    forecast.spread = bytes.try_get_u32_le().ok()?;
    forecast.length = bytes.try_get_u32_le().ok()?;
    forecast.end = if end == 0 { None } else { Some(Ending::from_code(end)?) };
    match version {
        1 => Some(whole_files(Forecast { is_resumed: flags != 0, ..forecast }, bytes)),
        2 => numbered_reads(forecast, flags, bytes),
        _ => None,
    }
}

fn paths(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split(|&byte| byte == 0).take_while(|path| !path.is_empty())
}

/// In version 1, each path is a sample.
fn whole_files(forecast: Forecast, bytes: &[u8]) -> Message<'_> {
    let paths: Vec<_> = paths(bytes).collect();
    let reads = (0..paths.len()).map(|path| (path, Read::whole(FileId::ROOT))).collect();
    Message { forecast, paths, reads, waits: false }
}

fn numbered_reads(mut forecast: Forecast, flags: u8, mut bytes: &[u8]) -> Option<Message<'_>> {
    let done = bytes.try_get_u64_le().ok()?;
    forecast.done = (flags & HAS_DONE != 0).then_some(done);
    forecast.is_resumed = flags & IS_RESUMED != 0;
    let read_count = bytes.try_get_u16_le().ok()?;
    let path_count = bytes.try_get_u16_le().ok()?;
    let reads: Vec<_> = (0..read_count).map(|_| read(&mut bytes)).collect::<Option<_>>()?;
    let paths: Vec<_> = paths(bytes).take(path_count.into()).collect();
    let is_whole =
        paths.len() == usize::from(path_count) && reads.iter().all(|&(path, _)| path < paths.len());
    is_whole.then_some(Message { forecast, paths, reads, waits: flags & WAITS != 0 })
}

fn read(bytes: &mut &[u8]) -> Option<(usize, Read)> {
    let sample = bytes.try_get_u64_le().ok()?;
    let offset = bytes.try_get_u64_le().ok()?;
    let len = bytes.try_get_u32_le().ok()?;
    let path = bytes.try_get_u16_le().ok()?;
    let [flags, _] = bytes.try_get_u16_le().ok()?.to_le_bytes();
    let extent = Extent { file: FileId::ROOT, offset, len: len.into() };
    Some((path.into(), Read { sample: Some(sample), extent, is_urgent: flags & IS_URGENT != 0 }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = b"\x01\x01\x01\0\x07\0\0\0\0\0\0\0\x30\0\0\0\0\x01\0\0a/\xff.jpg\0b\0\0stale";
    const VERSION_2: &[u8] =
        b"\x02\0\x06\0\x07\0\0\0\0\0\0\0\x30\0\0\0\0\x01\0\0\x05\0\0\0\0\0\0\0\x02\0\x02\0\
        \x09\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\x40\x9c\0\0\x01\0\x01\0\
        \x08\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
        a/\xff.jpg\0b\0stale";

    #[test]
    fn version_1_is_read() {
        let Message { forecast, paths, reads, .. } = decode(VERSION_1).unwrap();
        assert_eq!((forecast.id, forecast.spread, forecast.length), (7, 48, 256));
        assert_eq!((forecast.is_resumed, forecast.end), (true, Some(Ending::Complete)));
        assert_eq!(paths, [&b"a/\xff.jpg"[..], b"b"]);
        assert_eq!(reads, [(0, Read::whole(FileId::ROOT)), (1, Read::whole(FileId::ROOT))]);
    }

    #[test]
    fn version_2_is_read() {
        let Message { forecast, paths, reads, waits } = decode(VERSION_2).unwrap();
        assert_eq!(forecast, Forecast { spread: 48, length: 256, done: Some(5), ..Forecast::new(7) });
        assert_eq!(paths, [&b"a/\xff.jpg"[..], b"b"]);
        let extent = Extent { file: FileId::ROOT, offset: 1 << 40, len: 40_000 };
        let range = Read { sample: Some(9), extent, is_urgent: true };
        assert_eq!(reads, [(1, range), (0, Read { sample: Some(8), ..Read::whole(FileId::ROOT) })]);
        assert!(waits);
    }

    #[test]
    fn a_cut_message_and_a_newer_version_are_refused() {
        assert!((0..20).all(|len| decode(&VERSION_1[..len]).is_none()));
        assert!((0..89).all(|len| decode(&VERSION_2[..len]).is_none()));
        assert!(decode(&[b"\x03", &VERSION_2[1..]].concat()).is_none());
        assert!(decode(&[b"\x01\x63", &VERSION_1[2..]].concat()).is_none());
    }

    #[test]
    fn a_message_with_any_byte_changed_names_only_paths_that_it_holds() {
        let mut accepted = 0;
        for clean in [VERSION_1, VERSION_2] {
            for (at, byte) in (0..clean.len()).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte))) {
                let mut bytes = clean.to_vec();
                bytes[at] = byte;
                let Some(message) = decode(&bytes) else { continue };
                assert!(message.reads.len() < bytes.len());
                assert!(message.reads.iter().all(|&(path, _)| !message.paths[path].is_empty()));
                accepted += 1;
            }
        }
        assert!(accepted > 10_000);
    }
}
