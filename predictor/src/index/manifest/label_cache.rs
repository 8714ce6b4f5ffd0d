//! Ultralytics' label cache, which names exactly the images that passed its checks, in its order.
//!
//! It is a pickle behind a NumPy header. Nothing is unpickled: this steps over each opcode's argument, and
//! keeps the strings that name images.

use std::io::{self, BufReader, Read};

use super::{Budget, Column, refusal};
use crate::index::names::{IMAGES, extension};

pub const MAGIC: &[u8] = b"\x93NUMPY";
const STOP: u8 = b'.';
const MAX_PATH_BYTES: u64 = 4096;

enum Argument {
    Fixed(usize),
    /// Bytes, after their count in this many bytes.
    Counted(usize),
    Text(usize),
    Lines(usize),
}

/// The opcodes of protocols 2 to 5, as Python's `pickletools` documents them.
fn argument(opcode: u8) -> Option<Argument> {
    Some(match opcode {
        b'K' | b'h' | b'q' | 0x80 | 0x82 => Argument::Fixed(1),
        b'M' | 0x83 => Argument::Fixed(2),
        b'J' | b'j' | b'r' | 0x84 => Argument::Fixed(4),
        b'G' | 0x95 => Argument::Fixed(8),
        b'C' | b'U' | 0x8a => Argument::Counted(1),
        b'B' | b'T' | 0x8b => Argument::Counted(4),
        0x8e | 0x96 => Argument::Counted(8),
        0x8c => Argument::Text(1),
        b'X' => Argument::Text(4),
        0x8d => Argument::Text(8),
        b'c' => Argument::Lines(2),
        b'('
        | b')'
        | b'0'..=b'2'
        | b'N'
        | b'R'
        | b']'
        | b'a'
        | b'b'
        | b'd'
        | b'e'
        | b'l'
        | b's'..=b'u'
        | b'}' => Argument::Fixed(0),
        0x81 | 0x85..=0x89 | 0x8f..=0x94 => Argument::Fixed(0),
        _ => return None,
    })
}

fn number(content: &mut impl Read, width: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    content.read_exact(&mut bytes[..width])?;
    Ok(u64::from_le_bytes(bytes))
}

fn skip(content: &mut impl Read, count: u64) -> io::Result<()> {
    io::copy(&mut content.take(count), &mut io::sink()).map(drop)
}

pub fn read(content: impl Read, budget: &Budget) -> io::Result<Vec<Column>> {
    let content = &mut BufReader::new(content);
    skip(content, MAGIC.len() as u64)?;
    let major_version = number(content, 2)? & 0xff;
    let header_bytes = number(content, if major_version == 1 { 2 } else { 4 })?;
    skip(content, header_bytes)?;

    let mut column = Column { label: "checked images".into(), cells: Vec::new() };
    let mut text = Vec::new();
    loop {
        budget.end_row();
        let opcode = number(content, 1)? as u8;
        match argument(opcode) {
            None if opcode == STOP => break,
            None => return Err(refusal("it is not a label cache".into())),
            Some(Argument::Fixed(width)) => drop(number(content, width)?),
            Some(Argument::Counted(width)) => {
                number(content, width).and_then(|count| skip(content, count))?
            }
            Some(Argument::Lines(count)) => {
                for _ in 0..count {
                    io::BufRead::skip_until(content, b'\n')?;
                }
            }
            Some(Argument::Text(width)) => {
                let count = number(content, width)?;
                text.clear();
                content.take(count.min(MAX_PATH_BYTES)).read_to_end(&mut text)?;
                skip(content, count.saturating_sub(MAX_PATH_BYTES))?;
                // Its warnings quote paths too, after a colon.
                let is_warning = text.windows(2).any(|pair| pair == b": ");
                if IMAGES.contains(extension(&text)) && !is_warning && !text.contains(&0) {
                    column.push(&text);
                    budget.keep(text.len() + 1);
                }
            }
        }
    }
    Ok(if column.cells.is_empty() { Vec::new() } else { vec![column] })
}
