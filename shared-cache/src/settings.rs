//! Where the shared cache is, and the secrets that go with it. None of them shows in `Debug` or in an error.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use foreread_host::paths::{as_bytes, shown};
use redis::{Client, ConnectionInfo, TlsCertificates};
use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

pub const KEY_REMEDY: &str = "give every node the same --shared-cache-key FILE, made with `openssl rand -hex 32`, or \
    --shared-cache-no-key to let whoever can reach Valkey read and forge the files";

/// 128 bits, if they are written in hex.
const MIN_KEY_BYTES: usize = 32;
const MAX_KEY_BYTES: u64 = 4 << 10;
/// Five times a distribution's whole bundle.
const MAX_AUTHORITY_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub url: Url,
    /// `None` if there is no key and the user has not declined one. Valkey is then left alone.
    pub secret: Option<Secret>,
    /// Certificates to trust in place of the system's.
    #[serde(with = "as_bytes::optional")]
    pub authority: Option<PathBuf>,
    /// What all nodes call the source. `None`: what its mount does.
    pub name: Option<String>,
}

impl Settings {
    pub fn new(
        url: Url,
        secret: Option<Secret>,
        authority: Option<PathBuf>,
        name: Option<String>,
    ) -> anyhow::Result<Settings> {
        let settings = Settings { url, secret, authority, name };
        settings.client().map(|_| settings)
    }

    /// It has not connected yet.
    pub(super) fn client(&self) -> anyhow::Result<(Client, Option<TlsCertificates>)> {
        let Some(path) = &self.authority else { return Ok((Client::open(self.url.info()?)?, None)) };
        let pem = read_small(path, MAX_AUTHORITY_BYTES, "--shared-cache-ca")?;
        ensure!(
            CertificateDer::from_pem_slice(&pem).is_ok(),
            "{} holds no certificate; give --shared-cache-ca a PEM file",
            shown(path)
        );
        let certificates = TlsCertificates { client_tls: None, root_cert: Some(pem) };
        let client = Client::build_with_tls(self.url.info()?, certificates.clone()).map_err(|error| {
            anyhow!("cannot use {}: {error}; check --shared-cache and --shared-cache-ca", shown(path))
        })?;
        Ok((client, Some(certificates)))
    }
}

fn read_small(path: &Path, limit: u64, flag: &str) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {}: {error}; check {flag}", shown(path)))?;
    ensure!(bytes.len() as u64 <= limit, "{} is over {} KiB; check {flag}", shown(path), limit >> 10);
    Ok(bytes)
}

/// It displays as its host and port alone.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Url(String);

impl Url {
    pub fn parse(text: &str) -> Result<Url, String> {
        let url = Url(if text.contains("://") { text.into() } else { format!("redis://{text}") });
        // After a stray `/`, `?` or `#` in the password, its first part would pass for the port.
        let is_cut =
            |parsed: &str| parsed.rsplit_once('@').is_some_and(|(login, _)| login.contains(['/', '?', '#']));
        match url.info().is_ok() && !url.0.split_once("://").is_some_and(|(_, rest)| is_cut(rest)) {
            true => Ok(url),
            false => Err(
                "write redis://HOST:PORT, or rediss:// for TLS, with :PASSWORD@ before the host if there \
                is one; percent-encode any / ? # or % in it"
                    .into(),
            ),
        }
    }

    fn info(&self) -> anyhow::Result<ConnectionInfo> {
        self.0.parse().map_err(|_| anyhow!("--shared-cache is not a URL; write redis://HOST:PORT"))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.info().map_or(Ok(()), |info| info.addr().fmt(out))
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// A digest of the key file.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Secret(pub(super) Vec<u8>);

impl Secret {
    /// For a user who has declined a key.
    pub const KNOWN_TO_ALL: Secret = Secret(Vec::new());

    pub fn read(path: &Path) -> anyhow::Result<Secret> {
        let bytes = read_small(path, MAX_KEY_BYTES, "--shared-cache-key")?;
        ensure!(
            bytes.len() >= MIN_KEY_BYTES,
            "the key in {} is under {MIN_KEY_BYTES} bytes; make one with `openssl rand -hex 32`",
            shown(path)
        );
        // One node's copy may have gained or lost a line ending on its way.
        let key = bytes.trim_ascii();
        ensure!(!key.is_empty(), "{} is blank; make a key with `openssl rand -hex 32`", shown(path));
        Ok(Secret(digest(&SHA256, key).as_ref().into()))
    }

    pub fn is_private(&self) -> bool {
        !self.0.is_empty()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("Secret")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_shows_only_its_host_and_port() {
        for (typed, shown) in [
            ("redis://cache:7000", "cache:7000"),
            ("REDIS://cache", "cache:6379"),
            ("cache:7000", "cache:7000"),
            ("valkey://me:hunter2@cache:7000/3", "cache:7000"),
            ("rediss://:hun@ter%2F2@cache:7000", "cache:7000"),
        ] {
            let url = Url::parse(typed).unwrap();
            assert_eq!([format!("{url}"), format!("{url:?}")], [shown; 2]);
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_quoted() {
        for typed in
            ["", "http://:hunter2@cache", "redis://:hunter2@cache:port", "redis://me:12?hunter2@cache"]
        {
            assert!(!Url::parse(typed).unwrap_err().contains("hunter2"), "{typed}");
        }
    }
}
