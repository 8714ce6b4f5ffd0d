//! The gRPC API of a running mount, generated from `api/foreread/v1/control.proto`.

// `Indices::len` is generated for a field, the dataset's length, and says nothing of emptiness.
#![allow(clippy::len_without_is_empty)]

tonic::include_proto!("foreread.v1");

/// The encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// What gRPC libraries accept unless told otherwise.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The most paths or indices in one request. It is past ImageNet-21k's 14 million files.
pub const MAX_ITEMS: usize = 1 << 25;

/// The most bytes of paths in one request, which the server holds in memory while it works.
pub const MAX_PATH_BYTES: usize = 1 << 30;
