//! Which files of a walk a loader takes.

use crate::index::names::{self, Extensions};

/// All that any filter asks about a file. A tree has few distinct traits, so filters work on those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Traits<'a> {
    pub extension: &'a [u8],
    /// Directories between the root and the file.
    pub depth: usize,
    /// Its name, or that of a directory above it, starts with a dot.
    pub hidden: bool,
    /// A directory above it starts with two underscores.
    pub private: bool,
    /// It, or a directory above it, is a NAS's or a desktop's own.
    pub litter: bool,
    pub empty: bool,
}

impl<'a> Traits<'a> {
    /// The traits that a directory with these passes on to its subdirectory.
    pub fn below(self, name: &[u8]) -> Self {
        let is_litter = matches!(name.first(), Some(b'@' | b'#' | b'$')) || name == b"__MACOSX";
        Traits {
            depth: self.depth + 1,
            hidden: self.hidden || name.starts_with(b"."),
            private: self.private || name.starts_with(b"__"),
            litter: self.litter || is_litter,
            ..self
        }
    }

    pub fn of_file(self, name: &'a [u8], size: Option<u64>) -> Self {
        Traits {
            extension: names::extension(name),
            hidden: self.hidden || name.starts_with(b"."),
            litter: self.litter || name == b"Thumbs.db" || name == b"desktop.ini",
            empty: size == Some(0),
            ..self
        }
    }
}

const TORCHVISION: Extensions = Extensions("jpg jpeg png ppm bmp pgm tif tiff webp");
const ULTRALYTICS: Extensions = Extensions("avif bmp dng heic heif jp2 jpeg jpg mpo pfm png tif tiff webp");
const TIMM: Extensions = Extensions("png jpg jpeg");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    ImageFolder,
    Ultralytics,
    HuggingFace,
    Timm,
    Script { takes: Takes, skips: Skips },
}

/// The extensions that a script takes, judged by those that it opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takes {
    /// All images, all audio or all video.
    Family,
    Same,
    SameInAnyCase,
    Everything,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skips {
    /// As `glob` does.
    Hidden,
    /// As `listdir`, `walk` and `pathlib` do.
    Nothing,
    /// Hidden files, litter, and files at depths where nothing was opened.
    Clutter,
}

impl Filter {
    pub fn takes(self, file: &Traits, samples: &[Traits]) -> bool {
        let extension = file.extension;
        match self {
            Filter::ImageFolder => file.depth > 0 && TORCHVISION.contains(extension),
            // Its label scan drops what it cannot decode, and an empty file is the one such case in sight.
            Filter::Ultralytics => !file.hidden && !file.empty && ULTRALYTICS.contains(extension),
            Filter::HuggingFace => !file.hidden && !file.private && names::IMAGES.contains(extension),
            Filter::Timm => TIMM.contains(extension),
            Filter::Script { takes, skips } => {
                let is_like = |sample: &Traits| match (takes, names::family(sample.extension)) {
                    (Takes::Everything, _) => true,
                    (Takes::Same, _) => sample.extension == extension,
                    (Takes::Family, Some(family)) => family.contains(extension),
                    _ => sample.extension.eq_ignore_ascii_case(extension),
                };
                let is_skipped = match skips {
                    Skips::Nothing => false,
                    Skips::Hidden => file.hidden,
                    Skips::Clutter => {
                        file.hidden || file.litter || samples.iter().all(|sample| sample.depth != file.depth)
                    }
                };
                !is_skipped && samples.iter().any(is_like)
            }
        }
    }
}
