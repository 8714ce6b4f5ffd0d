//! What a file's name says: its extension, its kind, and its place in a natural sort.

/// Extensions, in lower case and parted by spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extensions(pub &'static str);

impl Extensions {
    pub fn position(self, extension: &[u8]) -> Option<usize> {
        self.0.split(' ').position(|known| known.as_bytes().eq_ignore_ascii_case(extension))
    }

    pub fn contains(self, extension: &[u8]) -> bool {
        self.position(extension).is_some()
    }
}

pub const IMAGES: Extensions =
    Extensions("jpg jpeg png webp bmp tif tiff gif ppm pgm jfif avif heic heif jp2 dng mpo pfm jxl exr");
const AUDIO: Extensions = Extensions("wav flac mp3 ogg opus m4a aac sph");
const VIDEO: Extensions = Extensions("mp4 avi mkv mov webm mpg mpeg");
const ARRAYS: Extensions = Extensions("npy npz pt pth pkl h5 hdf5 mat bin safetensors dcm nii gz ply tar");
const CODE: Extensions = Extensions("py pyc so");

/// The extensions that a script which takes this one is likely to take too.
pub fn family(extension: &[u8]) -> Option<Extensions> {
    [IMAGES, AUDIO, VIDEO].into_iter().find(|family| family.contains(extension))
}

/// Whether the text ends like the name of a training sample.
pub fn is_sample_name(text: &[u8]) -> bool {
    let extension = extension(text);
    (2..=11).contains(&extension.len()) && (family(extension).is_some() || ARRAYS.contains(extension))
}

/// Whether it is the name of a module or a shared library, such as `nn.py` or `libz.so.1.3`.
pub fn is_code_name(name: &[u8]) -> bool {
    let suffixes = name.split(|&byte| byte == b'.').skip(1);
    let last_word = suffixes.filter(|suffix| !suffix.iter().all(u8::is_ascii_digit)).last();
    last_word.is_some_and(|word| CODE.contains(word))
}

/// The name up to its last dot, and the rest with that dot.
pub fn split_extension(name: &[u8]) -> (&[u8], &[u8]) {
    name.split_at(name.iter().rposition(|&byte| byte == b'.').unwrap_or(name.len()))
}

/// What follows the last dot.
pub fn extension(name: &[u8]) -> &[u8] {
    split_extension(name).1.get(1..).unwrap_or_default()
}

pub fn trim_zeros(digits: &[u8]) -> &[u8] {
    &digits[digits.iter().take_while(|&&digit| digit == b'0').count()..]
}

/// Appends bytes that sort as timm's key does: text in lower case, and runs of digits by their value.
pub fn push_natural_key(name: &[u8], key: &mut Vec<u8>) {
    for run in name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
        if run[0].is_ascii_digit() {
            // The NUL ends the text before it, which so sorts ahead of any longer text.
            let digits = trim_zeros(run);
            key.extend([0, u8::try_from(digits.len()).unwrap_or(u8::MAX)]);
            key.extend_from_slice(digits);
        } else if !run.is_ascii()
            && let Ok(text) = str::from_utf8(run)
        {
            key.extend_from_slice(text.to_lowercase().as_bytes());
        } else {
            key.extend(run.iter().map(u8::to_ascii_lowercase));
        }
    }
}
