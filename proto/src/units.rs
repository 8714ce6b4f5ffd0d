//! Sizes, rates and durations, as people type and read them.
//!
//! `G` and `GB` are powers of 1000 and `Gi` and `GiB` powers of 1024, in any case. The parsers fit clap's
//! `value_parser`.

use std::time::Duration;

use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{text}\" is not {expected}")]
pub struct UnitError {
    text: String,
    expected: &'static str,
}

fn refuse(text: &str, expected: &'static str) -> UnitError {
    UnitError { text: printable(text.as_bytes()), expected }
}

fn bytes_in(text: &str) -> Option<u64> {
    let text = text.trim().replace(['\u{a0}', '\u{202f}'], " ");
    let zero = if text.starts_with('.') { "0" } else { "" };
    let is_number = text.trim_start_matches('.').starts_with(|c: char| c.is_ascii_digit());
    parse_size::parse_size(format!("{zero}{text}")).ok().filter(|_| is_number)
}

/// Bytes: `200G`, `200GB`, `200 GiB`, `1.5t`, `4096`.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    bytes_in(text).ok_or_else(|| refuse(text, "a size; write it like 200GiB, 1.5TB or 512M"))
}

/// Bytes a second, above zero: `500MB/s`, `500M`, or in bits `10Gbit/s`, `10Gbps`.
pub fn parse_rate(text: &str) -> Result<u64, UnitError> {
    let typed = text.trim();
    let lower = typed.to_ascii_lowercase();
    let amount = ["/s", "/sec", "ps"].iter().find_map(|per| lower.strip_suffix(per)).unwrap_or(&lower).trim();
    let in_bits = match amount.strip_suffix("bit").or(amount.strip_suffix("bits")) {
        None if lower.ends_with("bps") && !typed[..typed.len() - 2].ends_with('B') => Some(amount),
        bits => bits,
    };
    if in_bits.is_none() && ["Kb", "Mb", "Gb", "Tb"].iter().any(|unit| typed.contains(unit)) {
        return Err(refuse(text, "clear about bits or bytes; write it like 500MB/s or 10Gbit/s"));
    }
    match in_bits {
        Some(bits) => bytes_in(bits).map(|bits| bits / 8),
        None => bytes_in(amount),
    }
    .filter(|&rate| rate > 0)
    .ok_or_else(|| refuse(text, "a rate above zero; write it like 500MB/s or 10Gbit/s"))
}

/// `5ms`, `1.5s`, `2 min`, `1h 30m`. Only 0 needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let typed = text.trim();
    // humantime would take "5M" as five months.
    humantime::parse_duration(&typed.to_lowercase().replace(['µ', 'μ'], "u"))
        .map_err(|_| refuse(text, "a duration; write it with a unit, like 5ms, 60s or 2h"))
}

/// A duration, a bare number of seconds, or `indefinite` (`None`).
pub fn parse_ttl(text: &str) -> Result<Option<Duration>, UnitError> {
    if text.trim().eq_ignore_ascii_case("indefinite") {
        return Ok(None);
    }
    parse_duration(text)
        .or_else(|_| parse_duration(&format!("{}s", text.trim())))
        .map(Some)
        .map_err(|_| refuse(text, "a duration; write it like 60s, 2h or indefinite"))
}

fn three_digits(value: f64, unit: &str) -> String {
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    let digits = format!("{value:.decimals$}");
    let digits = if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits} {unit}")
}

fn scaled(mut value: f64, step: f64, units: [&str; 7]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    three_digits(value, units[unit])
}

/// Rounded for reading: `1.5 GiB`.
pub fn format_size(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"])
}

/// Rounded for reading: `500 MB/s`.
pub fn format_rate(bytes_per_second: u64) -> String {
    scaled(bytes_per_second as f64, 1000.0, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s", "PB/s", "EB/s"])
}

/// Rounded for reading: `5.2 ms`, `48 s`, `1h 5m`.
pub fn format_duration(duration: Duration) -> String {
    let whole = duration.as_secs();
    match duration.as_secs_f64() {
        s if s > 0.0 && s < 1.0 => three_digits(s * 1000.0, "ms"),
        s if s < 120.0 => three_digits(s, "s"),
        s if s < 3600.0 => format!("{}m {}s", whole / 60, whole % 60),
        _ => format!("{}h {}m", whole / 3600, whole / 60 % 60),
    }
}

/// `1,281,167`.
pub fn format_count(count: u64) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", format_count(count / 1000), count % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_taken_as_people_type_them() {
        for (text, bytes) in [
            ("200G", 200_000_000_000),
            ("200GB", 200_000_000_000),
            (" 200 GiB ", 200 << 30),
            ("200\u{a0}gib", 200 << 30),
            ("256Mi", 256 << 20),
            ("1.5t", 1_500_000_000_000),
            (".5k", 500),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "G", ".", "-1G", "1,5G", "10%", "1e30", "lots"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates_tell_bits_from_bytes() {
        for text in ["500MB/s", "500 mb/s", "500M", "500MBps", "4Gbit/s", "4 Gbps", "4gbit"] {
            assert_eq!(parse_rate(text), Ok(500_000_000), "{text}");
        }
        for text in ["4Gb/s", "0", "/s", "500MB/h"] {
            assert!(parse_rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit_but_a_ttl_does_not() {
        assert_eq!(parse_duration("1.5 ms"), Ok(Duration::from_micros(1500)));
        assert_eq!(parse_duration("5M"), Ok(Duration::from_secs(300)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert!(parse_duration("5").is_err());
        assert_eq!(parse_ttl("5"), Ok(Some(Duration::from_secs(5))));
        assert_eq!(parse_ttl("Indefinite"), Ok(None));
        assert!(parse_ttl("soon").is_err());
    }

    #[test]
    fn printed_values_are_short() {
        assert_eq!(format_size(3 << 29), "1.5 GiB");
        assert_eq!(format_size((1 << 20) - 1), "1 MiB");
        assert_eq!(format_size(100), "100 B");
        assert_eq!(format_rate(500_000_000), "500 MB/s");
        assert_eq!(format_duration(Duration::from_micros(5200)), "5.2 ms");
        assert_eq!(format_duration(Duration::from_secs(3900)), "1h 5m");
        assert_eq!(format_count(1_081_067), "1,081,067");
    }
}
