//! The kinds of value that settings take. Each reads the same from a flag, a variable and the config file.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use foreread_proto::units;
use foreread_shared_cache::Url;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A parsed value with the text that it came from, which is how it is handed to the server process.
#[derive(Clone)]
pub struct Typed<T> {
    text: String,
    pub value: T,
}

/// The text may hold a password.
impl<T: fmt::Debug> fmt::Debug for Typed<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.value.fmt(out)
    }
}

pub trait Value: Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

impl<T: Value> FromStr for Typed<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Typed { text: text.to_owned(), value: T::parse(text.trim())? })
    }
}

impl<T> Serialize for Typed<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.text.serialize(to)
    }
}

impl<'de, T: Value> Deserialize<'de> for Typed<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a number, or text in quotes")]
        enum Scalar {
            Text(String),
            Whole(i64),
            Fraction(f64),
        }
        let text = match Scalar::deserialize(from)? {
            Scalar::Text(text) => text,
            Scalar::Whole(number) => number.to_string(),
            Scalar::Fraction(number) => number.to_string(),
        };
        text.parse().map_err(de::Error::custom)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl Value for Size {
    fn parse(text: &str) -> Result<Size, String> {
        units::parse_size(text).map(Size).map_err(|error| error.to_string())
    }
}

/// `None`: indefinite.
#[derive(Clone, Copy, Debug)]
pub struct Ttl(pub Option<Duration>);

impl Value for Ttl {
    fn parse(text: &str) -> Result<Ttl, String> {
        units::parse_ttl(text).map(Ttl).map_err(|error| error.to_string())
    }
}

/// Bytes a second. `None`: unlimited.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidth(pub Option<u64>);

impl Value for Bandwidth {
    fn parse(text: &str) -> Result<Bandwidth, String> {
        if is_unlimited(text) {
            return Ok(Bandwidth(None));
        }
        match units::parse_rate(text).map_err(|error| error.to_string())? {
            // A bare `500` may well mean megabytes, and would bring the mount to a halt.
            0..1000 => Err("that is under 1 kB/s; add a unit, as in 500MB/s, or say unlimited".into()),
            rate => Ok(Bandwidth(Some(rate))),
        }
    }
}

/// Operations a second. `None`: unlimited.
#[derive(Clone, Copy, Debug)]
pub struct Frequency(pub Option<u64>);

impl Value for Frequency {
    fn parse(text: &str) -> Result<Frequency, String> {
        if is_unlimited(text) {
            return Ok(Frequency(None));
        }
        let count = text.strip_suffix("/s").unwrap_or(text).trim_end();
        Count::parse(count).map(|count| Frequency(Some(count.0.into())))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Count(pub u32);

impl Value for Count {
    fn parse(text: &str) -> Result<Count, String> {
        let count = text.replace('_', "").parse().ok().filter(|&count| count > 0);
        count.map(Count).ok_or_else(|| format!("write a whole number from 1 to {}, such as 5000", u32::MAX))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Address(pub SocketAddr);

impl Value for Address {
    fn parse(text: &str) -> Result<Address, String> {
        let on = |host: Ipv4Addr, port: &str| Some(SocketAddr::from((host, port.parse().ok()?)));
        let address = match text.rsplit_once(':') {
            None => on(Ipv4Addr::LOCALHOST, text),
            Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
            Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
            Some(_) => text.parse().ok(),
        };
        address.map(Address).ok_or_else(|| "write an IP address and a port, such as 127.0.0.1:9567".into())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Uid(pub u32);

impl Value for Uid {
    fn parse(text: &str) -> Result<Uid, String> {
        let by_name = || Some(nix::unistd::User::from_name(text).ok()??.uid.as_raw());
        let uid = text.parse().ok().or_else(by_name);
        uid.map(Uid).ok_or_else(|| "this machine knows no such user; write the numeric uid".into())
    }
}

impl Value for Url {
    fn parse(text: &str) -> Result<Url, String> {
        Url::parse(text)
    }
}

fn is_unlimited(text: &str) -> bool {
    text == "0" || text.eq_ignore_ascii_case("unlimited")
}
