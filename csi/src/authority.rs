//! Repairs the `:authority` of each request.
//!
//! When the kubelet registers a plugin, it sends the socket's path as the authority. That is no valid one, so
//! tonic's HTTP/2 library resets the request before any service sees it, and has no setting to allow it.

use std::io::{self, ErrorKind};

use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;

const PREFACE_BYTES: usize = 24;
/// HTTP/2's defaults, which the server keeps.
const MAX_FRAME_BYTES: usize = 16_384;
const MAX_TABLE_BYTES: usize = 4096;

const HEADERS: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// Carries one connection between the client and the server, until either ends it.
pub async fn relay(mut client: UnixStream, server: DuplexStream) -> io::Result<()> {
    let ((from_client, mut to_client), (mut from_server, to_server)) =
        (client.split(), tokio::io::split(server));
    tokio::select! {
        ended = pass_requests(from_client, to_server) => ended,
        ended = tokio::io::copy(&mut from_server, &mut to_client) => ended.map(drop),
    }
}

async fn pass_requests(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut preface = [0; PREFACE_BYTES];
    from.read_exact(&mut preface).await?;
    to.write_all(&preface).await?;
    let (mut decoder, mut encoder) = (Decoder::new(), Encoder::new());
    decoder.set_max_allowed_table_size(MAX_TABLE_BYTES);
    loop {
        let [length @ .., kind] = from.read_u32().await?.to_be_bytes();
        let (flags, stream) = (from.read_u8().await?, from.read_u32().await?);
        let length = length.into_iter().fold(0, |sum, byte| sum << 8 | usize::from(byte));
        if length > MAX_FRAME_BYTES {
            return Err(invalid("a frame is too large"));
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        if kind == HEADERS {
            // gRPC's clients neither pad nor split headers as short as these.
            if flags & !END_STREAM != END_HEADERS {
                return Err(invalid("headers are padded, split or given a priority"));
            }
            payload = repair(&payload, &mut decoder, &mut encoder)?;
        }
        to.write_u32((payload.len() as u32) << 8 | u32::from(kind)).await?;
        to.write_u8(flags).await?;
        to.write_u32(stream).await?;
        to.write_all(&payload).await?;
    }
}

/// Compression ties each block of headers to those before it, so all are decoded and encoded anew.
fn repair(block: &[u8], decoder: &mut Decoder, encoder: &mut Encoder) -> io::Result<Vec<u8>> {
    let (mut headers, mut bytes) = (Vec::new(), 0);
    let decoded = decoder.decode_with_cb(block, |name, value| {
        bytes += name.len() + value.len();
        if bytes <= MAX_FRAME_BYTES {
            let value = if *name == *b":authority" { b"localhost".to_vec() } else { value.into_owned() };
            headers.push((name.into_owned(), value));
        }
    });
    if decoded.is_err() || bytes > MAX_FRAME_BYTES {
        return Err(invalid("headers are damaged or too large"));
    }
    Ok(encoder.encode(headers.iter().map(|(name, value)| (&name[..], &value[..]))))
}

fn invalid(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, cause)
}
