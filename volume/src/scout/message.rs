//! What a scout sends. `python/foreread/_scout/channel.py` writes it, and `docs/scout.md` gives the layout.

use foreread_predictor::{Ending, Forecast};

const MESSAGE_BYTES: u32 = 16_000;
/// `_IOW('F', 0x72, char[16000])`, as x86 and Arm spell it.
pub const REQUEST: u32 = 1 << 30 | MESSAGE_BYTES << 16 | (b'F' as u32) << 8 | 0x72;
const VERSION: u8 = 1;

/// The forecast, as yet without files, and their paths. `None` if the bytes are not a message.
pub fn decode(bytes: &[u8]) -> Option<(Forecast, Vec<&[u8]>)> {
    let (&[VERSION, end, resumed, _], rest) = bytes.split_first_chunk()? else { return None };
    let (id, rest) = rest.split_first_chunk()?;
    let (spread, rest) = rest.split_first_chunk()?;
    let (length, rest) = rest.split_first_chunk()?;
    let mut forecast = Forecast::new(u64::from_le_bytes(*id));
    (forecast.spread, forecast.length) = (u32::from_le_bytes(*spread), u32::from_le_bytes(*length));
    forecast.is_resumed = resumed != 0;
    forecast.end = match end {
        0 => None,
        1 => Some(Ending::Complete),
        2 => Some(Ending::Abandoned),
        3 => Some(Ending::Wrong),
        4 => Some(Ending::Crashed),
        5 => Some(Ending::Hung),
        6 => Some(Ending::Unsupported),
        7 => Some(Ending::NoRoom),
        8 => Some(Ending::Unsafe),
        _ => return None,
    };
    Some((forecast, rest.split(|&byte| byte == 0).take_while(|path| !path.is_empty()).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: &[u8] = b"\x01\x01\x01\0\x07\0\0\0\0\0\0\0\x30\0\0\0\0\x01\0\0a/\xff.jpg\0b\0\0stale";

    #[test]
    fn version_1_is_read() {
        let (forecast, paths) = decode(MESSAGE).unwrap();
        assert_eq!((forecast.id, forecast.spread, forecast.length), (7, 48, 256));
        assert_eq!((forecast.is_resumed, forecast.end), (true, Some(Ending::Complete)));
        assert_eq!(paths, [&b"a/\xff.jpg"[..], b"b"]);
    }

    #[test]
    fn a_cut_header_and_a_newer_version_are_refused() {
        assert!((0..20).all(|len| decode(&MESSAGE[..len]).is_none()));
        assert!(decode(&[b"\x02", &MESSAGE[1..]].concat()).is_none());
        assert!(decode(&[b"\x01\x63", &MESSAGE[2..]].concat()).is_none());
    }
}
