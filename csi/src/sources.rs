//! The paths that the administrator has allowed, and where each is mounted.

use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use serde::Deserialize;
use tonic::Status;

/// As much as a ConfigMap holds.
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sources {
    #[serde(rename = "source")]
    all: Vec<Source>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Source {
    /// What pods call it. The plugin never opens this path.
    path: PathBuf,
    /// The foreread mount that shows it.
    mount: PathBuf,
    /// Those whose pods may use it. `None` stands for all.
    namespaces: Option<Vec<String>>,
}

/// A directory of a foreread mount.
#[derive(Debug, PartialEq)]
pub struct Place {
    pub mount: PathBuf,
    /// Relative to `mount`, and without `..`.
    pub below: PathBuf,
}

impl Sources {
    pub fn read(file: &Path) -> anyhow::Result<Sources> {
        let read = || {
            let mut text = String::new();
            File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)?;
            ensure!(text.len() as u64 <= MAX_FILE_BYTES, "it is larger than 1 MiB");
            Sources::parse(&text)
        };
        read().with_context(|| format!("cannot use {file:?}; give --sources a file of [[source]] tables"))
    }

    fn parse(text: &str) -> anyhow::Result<Sources> {
        let sources: Sources = toml::from_str(text)?;
        for (index, Source { path, mount, .. }) in sources.all.iter().enumerate() {
            for given in [path, mount] {
                ensure!(is_plain(given), "write {given:?} as an absolute path without `..`");
            }
            // The outer one would show the inner one's files to namespaces that the inner one keeps out.
            for Source { path: other, .. } in &sources.all[..index] {
                let overlaps = path.starts_with(other) || other.starts_with(path);
                ensure!(!overlaps, "{path:?} and {other:?} overlap; keep only one of them");
            }
        }
        Ok(sources)
    }

    /// Where `path` is, if a pod of this namespace may have it.
    pub(crate) fn locate(&self, path: &Path, namespace: Option<&str>) -> Result<Place, Status> {
        if !is_plain(path) {
            return Err(Status::invalid_argument(format!("write {path:?} as an absolute path without `..`")));
        }
        let allowed = || self.all.iter().filter(|source| source.admits(namespace));
        let place = allowed().find_map(|source| {
            Some(Place { mount: source.mount.clone(), below: path.strip_prefix(&source.path).ok()?.into() })
        });
        place.ok_or_else(|| {
            let paths: Vec<_> = allowed().map(|source| &source.path).collect();
            Status::permission_denied(format!(
                "{path:?} is not allowed; name a directory in one of {paths:?}, or have it added to the \
                 sources of this namespace"
            ))
        })
    }
}

impl Source {
    fn admits(&self, namespace: Option<&str>) -> bool {
        self.namespaces.as_ref().is_none_or(|names| names.iter().any(|name| Some(&**name) == namespace))
    }
}

pub fn is_plain(path: &Path) -> bool {
    path.is_absolute()
        && path.components().all(|part| part != Component::ParentDir)
        && !path.as_os_str().as_encoded_bytes().contains(&0)
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    const TWO: &str = "[[source]]\npath = '/nas/data/'\nmount = '/a'\n\
                       [[source]]\npath = '/nas/team'\nmount = '/b'\nnamespaces = ['vision']";

    fn locate(path: &str, namespace: Option<&str>) -> Result<PathBuf, Code> {
        let place = Sources::parse(TWO).unwrap().locate(path.as_ref(), namespace);
        place.map(|place| place.mount.join(place.below)).map_err(|status| status.code())
    }

    #[test]
    fn a_path_matches_by_whole_names() {
        assert_eq!(locate("/nas/data", None), Ok("/a".into()));
        assert_eq!(locate("//nas/./data//coco/", None), Ok("/a/coco".into()));
        for outside in ["/nas/data2", "/nas/data2/coco", "/nas", "/", "/a"] {
            assert_eq!(locate(outside, None), Err(Code::PermissionDenied), "{outside}");
        }
        for odd in ["", "nas/data", "/nas/data/..", "/nas/data/../data", "/nas/data/a\0b"] {
            assert_eq!(locate(odd, None), Err(Code::InvalidArgument), "{odd}");
        }
    }

    #[test]
    fn a_source_is_kept_to_its_namespaces() {
        assert_eq!(locate("/nas/team/x", Some("vision")), Ok("/b/x".into()));
        assert_eq!(locate("/nas/team/x", Some("speech")), Err(Code::PermissionDenied));
        assert_eq!(locate("/nas/team/x", None), Err(Code::PermissionDenied));
        let refusal = Sources::parse(TWO).unwrap().locate("/etc".as_ref(), Some("speech")).unwrap_err();
        assert!(refusal.message().contains("/nas/data") && !refusal.message().contains("team"));
    }

    #[test]
    fn a_doubtful_file_is_refused() {
        let cases = [
            (String::new(), "missing field `source`"),
            (TWO.replace("namespaces", "namespace"), "unknown field `namespace`"),
            (TWO.replace("/nas/team", "/nas/data/team"), "overlap"),
            (TWO.replace("/nas/team", "/nas"), "overlap"),
            (TWO.replace("'/b'", "'b'"), "absolute"),
        ];
        for (text, complaint) in cases {
            let error = Sources::parse(&text).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
