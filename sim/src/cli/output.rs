//! Where the commands' results go.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::NamedTempFile;

use crate::shown;

/// Writes to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn warn(file: &Path, warnings: &[String]) {
    for warning in warnings {
        let _ = writeln!(io::stderr(), "warning: {}: {warning}", shown(file));
    }
}

/// A file that appears whole or not at all, and replaces only an earlier one of its own kind.
pub struct Output {
    path: PathBuf,
    file: Target,
}

enum Target {
    Draft(NamedTempFile),
    /// A pipe or a device, which must not be replaced.
    Stream(File),
}

impl Output {
    /// `is_same_kind` is given the start of the file that is in the way.
    pub fn create(path: &Path, kind: &str, is_same_kind: impl Fn(&[u8]) -> bool) -> anyhow::Result<Output> {
        let create = || {
            let existing = fs::metadata(path).ok();
            if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
                return Ok(Output {
                    path: path.into(),
                    file: Target::Stream(File::options().write(true).open(path)?),
                });
            }
            if existing.is_some_and(|existing| existing.len() > 0) {
                let mut start = Vec::new();
                File::open(path)?.take(1 << 20).read_to_end(&mut start)?;
                ensure!(
                    is_same_kind(&start),
                    "it exists, and is not {kind}; remove it, or name another file"
                );
            }
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let directory = path.parent().unwrap_or(&path);
            fs::metadata(directory)?;
            let draft =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(directory)?;
            Ok(Output { path, file: Target::Draft(draft) })
        };
        create().with_context(|| format!("cannot write {}", shown(path)))
    }

    pub fn file(&mut self) -> &mut File {
        match &mut self.file {
            Target::Draft(draft) => draft.as_file_mut(),
            Target::Stream(file) => file,
        }
    }

    pub fn keep(self) -> anyhow::Result<()> {
        let Target::Draft(draft) = self.file else { return Ok(()) };
        draft
            .persist(&self.path)
            .map(drop)
            .map_err(|failed| failed.error)
            .with_context(|| format!("cannot write {}", shown(&self.path)))
    }

    pub fn write(mut self, text: &str) -> anyhow::Result<()> {
        self.file()
            .write_all(text.as_bytes())
            .with_context(|| format!("cannot write {}", shown(&self.path)))?;
        self.keep()
    }
}
