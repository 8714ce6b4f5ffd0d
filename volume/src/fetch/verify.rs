//! Decides, when a file's stamps have moved under its readers, whether its bytes have too.
//!
//! A `chmod`, `touch` or `ln` elsewhere moves the same stamps as an overwrite that puts the mtime back. So what the
//! readers were given is read again and compared. If it is all as it was, they have seen nothing but the file as
//! it is now, and may read on.

use std::ops::Range;
use std::time::Duration;

use foreread_fuse_shim::{Attr, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::Resolver;
use crate::cache::Verdict;
use crate::handles::{Reading, SourceFile};
use crate::source::{Actor, Freshness, ReadMode, Traffic};
use crate::version::Version;

/// After its mtime has moved, a file must be left alone this long, or else a writer may be halfway through it.
const QUIET: Duration = Duration::from_millis(500);
const ROUNDS: usize = 6;
/// How many ranges are compared where a new mode, owner or link count explains the new ctime.
const SAMPLE: usize = 64;
/// How many are compared before a wait, so that an overwrite fails at once.
const QUICK_SAMPLE: usize = 4;

type Checksum = (Range<u64>, u64);

fn explains_ctime(before: &Attr, after: &Attr) -> bool {
    let metadata = |attr: &Attr| (attr.mode, attr.uid, attr.gid, attr.nlink);
    before.mode != 0
        && metadata(before) != metadata(after)
        && Version::of(before).has_same_content(&Version::of(after))
}

/// As `verify`, for a caller that holds no gate. A change that the mount itself is making ends with the object
/// restamped, which spares the comparison.
pub fn verify_after_changes(
    resolver: &Resolver,
    actor: &Actor,
    reading: &Reading,
    file: &SourceFile,
) -> Result<Verdict> {
    drop(resolver.handles.descriptors.gates.open(reading.origin.file, false, true));
    verify(resolver, actor, reading, file)
}

pub fn verify(resolver: &Resolver, actor: &Actor, reading: &Reading, file: &SourceFile) -> Result<Verdict> {
    let (object, id) = (&reading.object, reading.origin.file);
    let mut evidence = object.evidence();
    let are_intact = |checksums: &[Checksum], most: usize| -> Result<bool> {
        for (range, sum) in checksums.iter().step_by(checksums.len().div_ceil(most).max(1)) {
            let traffic = Traffic::Read(range.end - range.start);
            if xxh3_64(&resolver.on_file(actor, file, traffic, |source, fd| {
                source.read(fd, range.clone(), ReadMode::Uncached)
            })?) != *sum
            {
                return Ok(false);
            }
        }
        Ok(true)
    };
    let mut rounds = 0..ROUNDS;
    while evidence.verdict == Verdict::Unchanged {
        let attr = resolver.stat_file(actor, file, Freshness::FromServer)?;
        let (version, accepted) = (Version::of(&attr), Version::of(&evidence.accepted));
        if version == accepted {
            break;
        }
        // Chunks of the new version must not be kept under the old one's name.
        resolver.cache.discard(id, object);
        resolver.write(|names| names.invalidate(id));
        let mut checksums = [object.checksums(), evidence.checksums.clone()].concat();
        checksums.sort_unstable_by_key(|(range, _)| (range.start, range.end));
        checksums.dedup();
        let (has_grown, is_explained) =
            (version.size > object.size, explains_ctime(&evidence.accepted, &attr));
        let quiet = if version.mtime == accepted.mtime { Duration::ZERO } else { QUIET };
        let wait = if has_grown {
            Duration::ZERO
        } else {
            quiet.saturating_sub(version.age()).max(version.time_to_settle())
        };
        let most = if !wait.is_zero() {
            QUICK_SAMPLE
        } else if is_explained {
            SAMPLE
        } else {
            usize::MAX
        };
        let can_tell = version.ino == accepted.ino
            && version.size >= object.size
            && (evidence.is_complete || is_explained);
        if !can_tell || rounds.next().is_none() || !are_intact(&checksums, most)? {
            evidence.verdict = Verdict::Changed;
        } else if has_grown {
            evidence.verdict = Verdict::Appended;
        } else if !wait.is_zero() {
            std::thread::sleep(wait);
        } else if Version::of(&resolver.stat_file(actor, file, Freshness::FromServer)?) == version {
            evidence.accepted = attr;
            break;
        }
    }
    Ok(evidence.verdict)
}
