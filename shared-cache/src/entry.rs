//! How one chunk of one version of a file is named and stored in Valkey.
//!
//! An entry's name and its own AES-256-GCM key are both derived from the secret and from what identifies its bytes.
//! So a value that was damaged, cut short, or moved under another name fails to open.

use foreread_fuse_shim::Nanos;
use foreread_host::source_identity::{SourceIdentity, Stamps};
use foreread_proto::valkey_sizing;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::Serialize;

use super::settings::Settings;

/// What the keys of every format begin with.
pub const FAMILY: &str = "foreread:";
/// The number is the format's version. Nodes of different formats share a Valkey without meeting.
pub const PREFIX: &str = "foreread:1:";
/// What a value takes beyond its chunk.
pub const OVERHEAD: usize = NONCE_LEN + MAX_TAG_LEN;

/// A range of one version of a file, of 1 MiB at most. Each range is stored apart, so nodes share only those that
/// they cut alike.
#[derive(Clone, Copy, Serialize)]
pub struct ChunkId<'a> {
    /// Relative to the source.
    pub path: &'a [u8],
    pub size: u64,
    pub mtime: Nanos,
    pub ctime: Nanos,
    pub ino: u64,
    pub offset: u64,
    pub len: u64,
}

/// A chunk is stored as one entry, or as two.
pub type Parts<T> = (T, Option<T>);

pub struct Entries {
    source: SourceIdentity,
    /// `None` without a secret.
    namer: Option<Namer>,
}

struct Namer {
    secret: hmac::Key,
    /// What all nodes call the source, with one slash after it.
    source_name: Vec<u8>,
}

pub struct Entry {
    pub name: String,
    pub len: usize,
    key: LessSafeKey,
}

pub struct Sealed {
    pub name: String,
    pub value: Vec<u8>,
}

impl Entries {
    pub fn new(settings: &Settings, source: SourceIdentity) -> Entries {
        let name = settings.name.as_ref().map_or(source.share_path(), String::as_bytes);
        // No path holds a NUL.
        let instance = source.instance().map(|instance| format!("\0{instance:x}/")).unwrap_or_default();
        let name = [instance.as_bytes(), name].concat();
        let namer = settings.secret.as_ref().map(|secret| Namer::new(&secret.0, &name));
        Entries { source, namer }
    }

    /// `None` if the chunk must not be shared, as its stamps could stand for other bytes on another node.
    pub fn of(&self, chunk: ChunkId) -> Option<Parts<Entry>> {
        let lasting_ino =
            self.source.lasting_ino(Stamps { mtime: chunk.mtime, ctime: chunk.ctime, ino: chunk.ino })?;
        // A stand-in depends on the mount point, which may differ between nodes.
        let ino = if self.source.invents_inode_numbers() { 0 } else { lasting_ino };
        self.namer.as_ref()?.parts(ChunkId { ino, ..chunk })
    }
}

impl Namer {
    fn new(secret: &[u8], source_name: &[u8]) -> Namer {
        // Nodes that mount different directories of one share must agree on the whole path.
        let parts = source_name.split(|&byte| byte == b'/').filter(|part| !part.is_empty());
        let source_name = parts.flat_map(|part| [part, b"/"]).flatten().copied().collect();
        Namer { secret: hmac::Key::new(hmac::HMAC_SHA512, secret), source_name }
    }

    fn parts(&self, chunk: ChunkId) -> Option<Parts<Entry>> {
        let (first_len, rest_len) = valkey_sizing::split(chunk.len);
        let first = self.entry(ChunkId { len: first_len, ..chunk })?;
        if rest_len == 0 {
            return Some((first, None));
        }
        let rest = self.entry(ChunkId { offset: chunk.offset + first_len, len: rest_len, ..chunk })?;
        Some((first, Some(rest)))
    }

    fn entry(&self, chunk: ChunkId) -> Option<Entry> {
        let path = [&self.source_name, chunk.path].concat();
        let derived = hmac::sign(&self.secret, &postcard::to_stdvec(&ChunkId { path: &path, ..chunk }).ok()?);
        let (name, rest) = derived.as_ref().split_first_chunk()?;
        Some(Entry {
            name: format!("{PREFIX}{:032x}", u128::from_be_bytes(*name)),
            len: chunk.len as usize,
            key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, rest.get(..AES_256_GCM.key_len())?).ok()?),
        })
    }
}

impl Entry {
    /// `None` if `bytes` are shorter than the chunk.
    pub fn seal_each((first, rest): &Parts<Entry>, bytes: &[u8]) -> Option<Parts<Sealed>> {
        let sealed = |entry: &Entry, bytes: &[u8]| {
            Some(Sealed { name: entry.name.clone(), value: entry.seal(bytes)? })
        };
        let (first_bytes, rest_bytes) = bytes.split_at_checked(first.len)?;
        let rest = match rest {
            Some(rest) => Some(sealed(rest, rest_bytes.get(..rest.len)?)?),
            None => None,
        };
        Some((sealed(first, first_bytes)?, rest))
    }

    /// The ciphertext, its tag, and then the nonce.
    fn seal(&self, chunk: &[u8]) -> Option<Vec<u8>> {
        let (mut value, mut nonce) = (Vec::with_capacity(chunk.len() + OVERHEAD), [0; NONCE_LEN]);
        SystemRandom::new().fill(&mut nonce).ok()?;
        value.extend_from_slice(chunk);
        self.key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut value)
            .ok()?;
        value.extend(nonce);
        Some(value)
    }

    pub fn open(&self, mut value: Vec<u8>) -> Option<Vec<u8>> {
        let (sealed, nonce) = value.split_last_chunk_mut()?;
        let len =
            self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?.len();
        value.truncate(len);
        (len == self.len).then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    const CHUNK: ChunkId =
        ChunkId { path: b"cats/1.jpg", size: 5, mtime: 10, ctime: 11, ino: 7, offset: 0, len: 5 };

    fn entry(secret: &[u8], source: &str, chunk: ChunkId) -> Entry {
        Namer::new(secret, source.as_bytes()).entry(chunk).unwrap()
    }

    #[test]
    fn a_value_opens_only_whole_and_as_the_chunk_that_it_was_sealed_for() {
        let sealed_for = entry(b"", "nas:/data", CHUNK);
        let value = sealed_for.seal(b"hello").unwrap();
        assert_eq!(sealed_for.open(value.clone()).unwrap(), b"hello");
        for at in 0..value.len() {
            let mut flipped = value.clone();
            flipped[at] ^= 1;
            assert_eq!([sealed_for.open(flipped), sealed_for.open(value[..at].into())], [None, None]);
        }
        let mut names = HashSet::from([sealed_for.name]);
        let other_chunks = [
            ChunkId { path: b"cats/2.jpg", ..CHUNK },
            ChunkId { size: 6, ..CHUNK },
            ChunkId { mtime: 11, ..CHUNK },
            ChunkId { ctime: 12, ..CHUNK },
            ChunkId { ino: 8, ..CHUNK },
            ChunkId { offset: 5, ..CHUNK },
        ];
        let others = other_chunks.map(|chunk| entry(b"", "nas:/data", chunk));
        for other in
            others.into_iter().chain([entry(b"key", "nas:/data", CHUNK), entry(b"", "nas2:/data", CHUNK)])
        {
            assert_eq!(other.open(value.clone()), None);
            assert!(names.insert(other.name));
        }
    }

    #[test]
    fn the_parts_of_a_chunk_cover_it_and_the_first_fills_a_size_of_the_allocator() {
        let part = |offset, len| entry(b"", "nas:/data", ChunkId { offset, len, ..CHUNK }).name;
        let parts = |len| {
            let (first, rest) =
                Namer::new(b"", b"nas:/data").parts(ChunkId { offset: 7, len, ..CHUNK }).unwrap();
            (first.name, rest.map(|rest| rest.name))
        };
        assert_eq!(parts(20_000), (part(7, 20_000), None));
        assert_eq!(parts(98_240), (part(7, 98_240), None));
        assert_eq!(parts(110_000), (part(7, (96 << 10) - 64), Some(part(98_247, 11_760))));
        assert_eq!(parts(1 << 20), (part(7, (1 << 20) - 64), Some(part((1 << 20) - 57, 64))));
    }

    #[test]
    fn a_file_has_one_name_from_every_directory_above_it() {
        let from_below = entry(b"", "nas://data/cats/", ChunkId { path: b"1.jpg", ..CHUNK });
        assert_eq!(from_below.name, entry(b"", "nas:/data", CHUNK).name);
    }

    #[test]
    fn an_entry_of_format_1_still_opens() {
        let entry = entry(b"key", "nas:/data", CHUNK);
        assert_eq!(entry.name, "foreread:1:dad51325643a29f8e57f7ede503fdeb0");
        let value = b"\xa4v\xdbr\xd8\xac\xbb\x16\xbf\x06p\xcce\xa6\x91\xb8\xb9\x8aP\x99|v[\xc7\xc1\xa4}\xafjX\xe9\xbd\xdb";
        assert_eq!(entry.open(value.into()).unwrap(), b"hello");
    }
}
