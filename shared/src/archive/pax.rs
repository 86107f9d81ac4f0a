//! The records of pax extended headers, which override the fields of the header that follows.

use std::collections::HashMap;
use std::io;

use super::damaged;
use crate::format::Mtime;

/// The records that are kept. Others are ignored, apart from those of a sparse map.
const KEYS: [&str; 7] =
    ["path", "linkpath", "size", "mtime", "GNU.sparse.name", "GNU.sparse.realsize", "GNU.sparse.size"];
/// The most runs of data in one sparse file, which bounds the memory of its map.
const SPARSE_RUNS: usize = 1 << 22;

#[derive(Default)]
pub struct Records {
    pub values: HashMap<&'static str, Vec<u8>>,
    /// Filled only by GNU's sparse formats 0.0 and 0.1. Format 1.0 puts the map in the file's data.
    pub sparse_map: SparseMap,
}

/// Where a sparse file's data is: the offset of a run of data, then its length, and so on for each run.
#[derive(Default)]
pub struct SparseMap(pub Vec<u64>);

impl Records {
    /// Each record is `LENGTH KEY=VALUE\n`. A value may hold any byte.
    pub fn add(&mut self, mut records: &[u8]) -> io::Result<()> {
        // Some programs fill the header up with NULs.
        while records.first().is_some_and(|byte| *byte != 0) {
            let (key, value, rest) = split_record(records).ok_or_else(|| damaged("a pax record is malformed"))?;
            if matches!(key, b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes") {
                let mut numbers = value.split(|byte| *byte == b',');
                numbers.try_for_each(|number| self.sparse_map.push(parse_number(number)?))?;
            } else if let Some(key) = KEYS.into_iter().find(|known| known.as_bytes() == key && !value.is_empty()) {
                self.values.insert(key, value.to_vec());
            }
            records = rest;
        }
        Ok(())
    }

    pub fn number(&self, key: &str) -> io::Result<Option<u64>> {
        self.values.get(key).map(|text| parse_number(text)).transpose()
    }

    pub fn mtime(&self) -> io::Result<Option<Mtime>> {
        let parse = |text: &Vec<u8>| parse_time(text).ok_or_else(|| damaged("a time is not a number"));
        self.values.get("mtime").map(parse).transpose()
    }
}

impl SparseMap {
    pub fn push(&mut self, number: u64) -> io::Result<()> {
        self.0.push(number);
        if self.0.len() > 2 * SPARSE_RUNS { Err(damaged("a file has over 4 million holes")) } else { Ok(()) }
    }
}

pub fn parse_number(text: &[u8]) -> io::Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| damaged("a size is not a number"))
}

fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = records.split_at_checked(parse_number(&records[..space]).ok()?.try_into().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

fn parse_time(text: &[u8]) -> Option<Mtime> {
    let mut text = str::from_utf8(text).ok()?.to_owned();
    if text.contains('e') {
        // Python's `tarfile` writes a time just after 1970 with an exponent, as in `1e-06`.
        text = format!("{:.9}", text.parse::<f64>().ok()?);
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let (seconds, nanos): (i64, u32) = (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    if whole.starts_with('-') && nanos > 0 {
        return Some(Mtime { seconds: seconds.checked_sub(1)?, nanos: 1_000_000_000 - nanos });
    }
    Some(Mtime { seconds, nanos })
}
