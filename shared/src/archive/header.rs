//! One 512-byte header, read as GNU tar reads it.

use std::io;
use std::ops::Range;

use super::{BLOCK, damaged};

const NAME: Range<usize> = 0..100;
const MODE: Range<usize> = 100..108;
const SIZE: Range<usize> = 124..136;
const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const LINK_NAME: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
/// The start of a long path. Only ustar headers have it.
const PREFIX: Range<usize> = 345..500;
/// In GNU's old sparse headers. The last byte of a map says whether another block of it follows.
const SPARSE_MAP: Range<usize> = 386..483;
const SPARSE_SIZE: Range<usize> = 483..495;

pub struct Header(pub [u8; BLOCK]);

impl Header {
    pub fn is_end(&self) -> bool {
        self.0 == [0; BLOCK]
    }

    /// Accepts either sum of the bytes, since some old programs added them up as signed.
    pub fn has_right_checksum(&self) -> bool {
        let bytes = || (0..BLOCK).map(|at| if CHECKSUM.contains(&at) { b' ' } else { self.0[at] });
        let sums = [bytes().map(i64::from).sum(), bytes().map(|byte| i64::from(byte.cast_signed())).sum()];
        number(&self.0[CHECKSUM]).is_ok_and(|sum| sums.contains(&sum))
    }

    pub fn kind(&self) -> u8 {
        self.0[TYPE]
    }

    pub fn name(&self) -> Vec<u8> {
        let (prefix, name) = (text(&self.0[PREFIX]), text(&self.0[NAME]));
        if self.0[MAGIC] == *b"ustar\0" && !prefix.is_empty() { [prefix, b"/", name].concat() } else { name.to_vec() }
    }

    pub fn link_name(&self) -> Vec<u8> {
        text(&self.0[LINK_NAME]).to_vec()
    }

    pub fn mode(&self) -> io::Result<u32> {
        u32::try_from(number(&self.0[MODE])? & 0o7777).map_err(io::Error::other)
    }

    pub fn size(&self) -> io::Result<u64> {
        size(&self.0[SIZE])
    }

    pub fn mtime(&self) -> io::Result<i64> {
        number(&self.0[MTIME])
    }

    /// The file's size with its holes, and the part of its sparse map that fits in this header.
    pub fn sparse(&self) -> io::Result<(u64, &[u8])> {
        Ok((size(&self.0[SPARSE_SIZE])?, &self.0[SPARSE_MAP]))
    }
}

/// A text field, which ends at the first NUL.
pub fn text(field: &[u8]) -> &[u8] {
    field.split(|byte| *byte == 0).next().unwrap_or_default()
}

pub fn size(field: &[u8]) -> io::Result<u64> {
    number(field)?.try_into().map_err(|_| damaged("a size is negative"))
}

/// Parses a numeric field. It is octal text, or big-endian two's complement if its first bit is set. Empty means 0.
fn number(field: &[u8]) -> io::Result<i64> {
    let value = match field {
        [first @ (0x80 | 0xff), rest @ ..] => {
            let start: i128 = if *first == 0xff { -1 } else { 0 };
            rest.iter().fold(start, |value, byte| value << 8 | i128::from(*byte)).try_into().ok()
        }
        _ => {
            let field = field.strip_prefix(&[0]).unwrap_or(field).trim_ascii_start();
            let digits = field.split(|byte| *byte == 0 || byte.is_ascii_whitespace()).next().unwrap_or_default();
            let add = |value: i64, digit: &u8| Some(value * 8 + i64::from(char::from(*digit).to_digit(8)?));
            digits.iter().try_fold(0, add)
        }
    };
    value.ok_or_else(|| damaged("a header has a field that is not a number"))
}
