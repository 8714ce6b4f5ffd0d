//! Writes a trace as it happens.

use std::io::{self, Write};

use foreread_predictor::Time;
use zstd::bulk::Compressor;
use zstd::zstd_safe::CParameter;

use super::{Header, MAGIC, MAX_RECORD_BYTES, Record, VERSION, wire};

/// A frame ends at this size even without a flush, which bounds the writer's memory.
const FRAME_BYTES: usize = 1 << 20;

/// Buffers by itself, so `out` need not. A trace that is not [finished](Writer::finish) reads as cut off.
pub struct Writer<W: Write> {
    out: W,
    compressor: Compressor<'static>,
    frame: Vec<u8>,
    record: Vec<u8>,
    last_micros: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(mut out: W, header: &Header) -> io::Result<Writer<W>> {
        out.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let mut compressor = Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
        compressor.set_parameter(CParameter::ChecksumFlag(true))?;
        let mut writer = Writer { out, compressor, frame: Vec::new(), record: Vec::new(), last_micros: 0 };
        wire::put_header(&mut writer.record, header);
        writer.end_record();
        writer.flush()?;
        Ok(writer)
    }

    /// Times are kept to the microsecond. One earlier than the last is taken as equal to it.
    pub fn write(&mut self, at: Time, record: &Record) -> io::Result<()> {
        let delta = wire::micros(at).saturating_sub(self.last_micros);
        wire::put(&mut self.record, delta);
        wire::put_record(&mut self.record, record);
        if self.record.len() as u64 > MAX_RECORD_BYTES {
            self.record = Vec::new();
            return self.write(at, &Record::Dropped(1));
        }
        self.last_micros += delta;
        self.end_record();
        if self.frame.len() >= FRAME_BYTES { self.flush() } else { Ok(()) }
    }

    fn end_record(&mut self) {
        wire::put(&mut self.frame, self.record.len() as u64);
        self.frame.append(&mut self.record);
    }

    /// Makes all that was written readable. It does no I/O if there is nothing new.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.frame.is_empty() {
            return Ok(());
        }
        let compressed = self.compressor.compress(&self.frame)?;
        self.frame.clear();
        self.frame.shrink_to(2 * FRAME_BYTES);
        self.record.shrink_to(FRAME_BYTES);
        self.out.write_all(&compressed)?;
        self.out.flush()
    }

    pub fn finish(mut self) -> io::Result<W> {
        wire::put(&mut self.record, 0u64);
        wire::put_end(&mut self.record);
        self.end_record();
        self.flush()?;
        Ok(self.out)
    }
}
