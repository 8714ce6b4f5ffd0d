//! Reads a trace, one record at a time.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use foreread_predictor::Time;
use zstd::stream::read::Decoder;

use super::ids::Ids;
use super::wire::{Decoded, Fields};
use super::{Header, MAGIC, MAX_RECORD_BYTES, MAX_TRACE_BYTES, Record, VERSION};
use crate::units::format_size;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this is not a foreread trace; record one with `foreread mount --trace`, \
         or convert strace output, a CSV or a list with `foreread trace import`"
    )]
    NotATrace,
    #[error("this trace has format version {0}, and this foreread reads up to {VERSION}; upgrade foreread")]
    TooNew(u16),
    #[error("the trace is damaged at record {record} ({cause}); copy or record it again")]
    Damaged { record: u64, cause: String },
    #[error("record {0} is past the limit of {limit} for one record", limit = format_size(MAX_RECORD_BYTES))]
    RecordTooLarge(u64),
    #[error(
        "the trace unpacks to more than the limit of {}; record a shorter run",
        format_size(MAX_TRACE_BYTES)
    )]
    TooLarge,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Yields each record with its time, and with ids that are dense, whatever the trace has. It ends without an error where a trace was [cut off](Reader::cut_off).
pub struct Reader<R: Read> {
    input: BufReader<Decoder<'static, BufReader<R>>>,
    header: Header,
    record: Vec<u8>,
    ids: Ids,
    records: u64,
    bytes: u64,
    micros: u64,
    done: bool,
    cut_off: bool,
}

impl<R: Read> Reader<R> {
    pub fn new(mut input: R) -> Result<Reader<R>, Error> {
        let mut start = Vec::new();
        input.by_ref().take(MAGIC.len() as u64 + 2).read_to_end(&mut start)?;
        let Some(&[low, high]) = start.strip_prefix(MAGIC) else { return Err(Error::NotATrace) };
        let version = u16::from_le_bytes([low, high]);
        if version > VERSION {
            return Err(Error::TooNew(version));
        }
        let mut reader = Reader {
            input: BufReader::with_capacity(1 << 17, Decoder::new(input)?),
            header: Header::default(),
            record: Vec::new(),
            ids: Ids::default(),
            records: 0,
            bytes: 0,
            micros: 0,
            done: false,
            cut_off: false,
        };
        let header = if reader.fill_record()? { reader.fields().header() } else { None };
        reader.header = header.ok_or_else(|| reader.damaged("its header is incomplete"))?;
        Ok(reader)
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Whether the records ran out before the end mark: the recorder crashed, or is still running.
    pub fn cut_off(&self) -> bool {
        self.cut_off
    }

    fn fields(&mut self) -> Fields<'_> {
        Fields { rest: &self.record, ids: &mut self.ids }
    }

    fn damaged(&self, cause: impl ToString) -> Error {
        Error::Damaged { record: self.records, cause: cause.to_string() }
    }

    /// Reads the next record's bytes. False if the input ends first.
    fn fill_record(&mut self) -> Result<bool, Error> {
        self.records += 1;
        self.record.clear();
        let length = match self.length() {
            Ok(length) if length > MAX_RECORD_BYTES => return Err(Error::RecordTooLarge(self.records)),
            Ok(length) => length,
            Err(error) => return self.excuse(error).map(|()| false),
        };
        self.bytes += length + 1;
        if self.bytes > MAX_TRACE_BYTES {
            return Err(Error::TooLarge);
        }
        if let Some(whole) = self.input.buffer().get(..length as usize) {
            self.record.extend_from_slice(whole);
            self.input.consume(length as usize);
        } else if let Err(error) = self.input.by_ref().take(length).read_to_end(&mut self.record) {
            self.excuse(error)?;
        }
        Ok(self.record.len() as u64 == length)
    }

    fn length(&mut self) -> io::Result<u64> {
        let mut length = 0;
        for shift in (0..35).step_by(7) {
            let mut byte = [0];
            self.input.read_exact(&mut byte)?;
            length |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(length);
            }
        }
        Ok(u64::MAX)
    }

    /// Lets a failed read pass if the file ends there, or goes on in zeros, as a power cut leaves it.
    fn excuse(&mut self, error: io::Error) -> Result<(), Error> {
        if error.raw_os_error().is_some() {
            return Err(error.into());
        }
        if error.kind() == ErrorKind::UnexpectedEof {
            return Ok(());
        }
        let mut rest = self.input.get_mut().get_mut().bytes().take(MAX_RECORD_BYTES as usize).peekable();
        if rest.peek().is_some() && rest.all(|byte| matches!(byte, Ok(0))) {
            return Ok(());
        }
        Err(self.damaged(error))
    }

    fn read(&mut self) -> Result<Option<(Time, Record)>, Error> {
        while self.fill_record()? {
            let mut fields = self.fields();
            let (Some(delta), Some(decoded)) = (fields.take::<u64>(), fields.record()) else {
                return Err(self.damaged("a field is missing or out of range"));
            };
            self.micros = self.micros.saturating_add(delta);
            match decoded {
                Decoded::Record(record) => return Ok(Some((Time::from_micros(self.micros), record))),
                Decoded::Unknown => {}
                // Reading on has zstd check the last frame's checksum.
                Decoded::End => {
                    return match self.input.fill_buf() {
                        Ok(_) => Ok(None),
                        Err(error) => self.excuse(error).map(|()| None),
                    };
                }
            }
        }
        self.cut_off = true;
        Ok(None)
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<(Time, Record), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.done {
            return None;
        }
        let item = self.read().transpose();
        self.done = !matches!(item, Some(Ok(_)));
        item
    }
}
