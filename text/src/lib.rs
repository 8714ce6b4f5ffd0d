//! Reads lists and tables as people save them. Manifests, the lists of `warm` and `hint`, imported traces
//! and config files all come through here.
//!
//! Text stays bytes, because file names need not be UTF-8.

mod cells;
mod decode;
mod layout;
mod lines;
pub mod parquet;
mod table;

pub use cells::{
    PATH_HEADERS, has_extension, header_key, is_comment, is_path_header, leading_name, trim, unquote,
    without_fragment, without_zero_fraction,
};
pub use decode::{decode, from_windows_1252, open, peek};
pub use layout::{HEAD_BYTES, IsName, Layout, MAX_ROW_BYTES, Rows};
pub use lines::{Line, LineError, Lines, SpoolError, SpoolLimits, spool};
pub use table::{Dialect, Row, Splitter};
