//! Reads ustar, GNU and pax archives from an untrusted stream.

use std::collections::HashMap;
use std::io::{self, Read};

use cairn_shared::Failure;
use cairn_shared::format::Mtime;
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{BLOCK, Member, MemberKind, invalid, normalize, padding, quoted};

/// Enough for the longest path that a checkpoint can hold, twice.
const EXTENSION_BYTES: u64 = 4 << 20;
const SPARSE_RUNS: usize = 1 << 22;
const SYMLINK_BYTES: usize = 4095;

/// As a [`Read`], it gives the data of the last member.
pub struct ArchiveReader<R> {
    source: R,
    unread: u64,
    padding: usize,
}

/// What the headers before a member say of it.
#[derive(Default)]
struct Extensions {
    values: HashMap<&'static str, Vec<u8>>,
    /// Offsets and lengths in turn, as GNU's formats 0.0 and 0.1 give them.
    sparse_map: Vec<u64>,
}

/// An error of the stream itself, or of the archive in it.
pub fn failure(error: io::Error) -> Failure {
    match error.downcast::<Failure>() {
        Ok(failure) => failure,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            invalid("the archive ends too early; send a whole, uncompressed tar archive")
        }
        Err(error) => invalid(format!("the archive is damaged: {error}")),
    }
}

fn damaged(what: &str) -> io::Error {
    io::Error::other(what)
}

impl<R: Read> ArchiveReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, unread: 0, padding: 0 }
    }

    /// `None` at the mark that ends an archive, so that a broken stream never passes for a whole one.
    /// Devices are skipped.
    pub fn next(&mut self) -> Result<Option<Member>, Failure> {
        self.next_member().map_err(failure)
    }

    /// Reads the zeros after the end. Anything else there would be lost without a word.
    pub fn finish(&mut self) -> Result<(), Failure> {
        let mut rest = Vec::new();
        self.source.by_ref().take(EXTENSION_BYTES).read_to_end(&mut rest).map_err(failure)?;
        let is_padding = rest.iter().all(|byte| *byte == 0) && (rest.len() as u64) < EXTENSION_BYTES;
        if is_padding { Ok(()) } else { Err(invalid("there is more after the archive's end; send just one archive")) }
    }

    fn next_member(&mut self) -> io::Result<Option<Member>> {
        let mut extensions = Extensions::default();
        while let Some(header) = self.next_header()? {
            self.expect(header.entry_size()?);
            match header.entry_type().as_byte() {
                b'x' => extensions.add_records(&self.read_extension()?)?,
                flag @ (b'L' | b'K') => {
                    let text = self.read_extension()?.into_iter().take_while(|byte| *byte != 0).collect();
                    extensions.values.insert(if flag == b'L' { "path" } else { "linkpath" }, text);
                }
                // Global headers and volume labels.
                b'g' | b'V' => {}
                b'3' | b'4' => extensions = Extensions::default(),
                _ => return self.member(&header, extensions).map(Some),
            }
        }
        Ok(None)
    }

    fn next_header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        self.source.read_exact(&mut [0; BLOCK][..std::mem::take(&mut self.padding)])?;
        let mut header = Header::new_old();
        self.source.read_exact(header.as_mut_bytes())?;
        if header.as_bytes() == &[0; BLOCK] {
            return Ok(None);
        }
        let mut summed = header.clone();
        summed.set_cksum();
        if header.cksum().ok() != summed.cksum().ok() {
            return Err(damaged("a header has the wrong checksum; if the archive is compressed, decompress it first"));
        }
        Ok(Some(header))
    }

    fn expect(&mut self, length: u64) {
        (self.unread, self.padding) = (length, padding(length).len());
    }

    fn read_extension(&mut self) -> io::Result<Vec<u8>> {
        if self.unread > EXTENSION_BYTES {
            return Err(damaged("an extended header is over 4 MiB"));
        }
        let mut content = Vec::new();
        self.read_to_end(&mut content).map(|_| content)
    }

    fn member(&mut self, header: &Header, mut extensions: Extensions) -> io::Result<Member> {
        if let Some(size) = extensions.number("size")? {
            self.expect(size);
        }
        let values = &mut extensions.values;
        let name = values.remove("GNU.sparse.name").or(values.remove("path")).unwrap_or(header.path_bytes().into());
        let target = values.remove("linkpath").or(header.link_name_bytes().map(Into::into)).unwrap_or_default();
        let mtime = match values.get("mtime") {
            Some(text) => parse_time(text).ok_or_else(|| damaged("a time is not a number"))?,
            // GNU writes a time before 1970 in two's complement.
            None => Mtime { seconds: header.mtime()?.cast_signed(), nanos: 0 },
        };
        let refuse = |why: &str| io::Error::other(invalid(format!("{} in the archive {why}", quoted(&name))));
        let outside = "is not a relative path of names of at most 255 bytes without `..`; archive with `tar -C DIR .`";
        let path = normalize(&name).ok_or_else(|| refuse(outside))?;
        let kind = match header.entry_type().as_byte() {
            b'5' | b'D' => MemberKind::Folder,
            b'0' | 0 if name.ends_with(b"/") => MemberKind::Folder,
            b'0' | 0 | b'7' | b'S' => self.file(header, extensions)?,
            b'1' => MemberKind::HardLink(normalize(&target).ok_or_else(|| refuse("is a hard link to outside it"))?),
            b'2' if (1..=SYMLINK_BYTES).contains(&target.len()) && !target.contains(&0) => MemberKind::Symlink(target),
            b'2' => return Err(refuse("is a symbolic link whose text is empty or too long")),
            b'6' => MemberKind::Fifo,
            _ => return Err(refuse("is of a type that a checkpoint cannot hold; leave it out")),
        };
        if path.is_empty() && kind != MemberKind::Folder {
            return Err(refuse("has no name"));
        }
        Ok(Member { path, mode: header.mode()? & 0o7777, mtime, kind })
    }

    fn file(&mut self, header: &Header, extensions: Extensions) -> io::Result<MemberKind> {
        let (size, map) = if let Some(gnu) = header.as_gnu().filter(|_| header.entry_type().is_gnu_sparse()) {
            (gnu.real_size()?, self.read_gnu_map(&gnu.sparse, gnu.is_extended())?)
        } else if let Some(size) = extensions.number("GNU.sparse.realsize")? {
            (size, self.read_pax_map()?)
        } else if let Some(size) = extensions.number("GNU.sparse.size")? {
            (size, extensions.sparse_map)
        } else {
            (self.unread, vec![0, self.unread])
        };
        let runs = map.chunks_exact(2).filter(|run| run[1] > 0).map(|run| run[0]..run[0].saturating_add(run[1]));
        let runs: Vec<_> = runs.collect();
        let is_in_order = runs.is_sorted_by(|a, b| a.end <= b.start) && runs.last().is_none_or(|last| last.end <= size);
        let kind = MemberKind::File { size, runs };
        if is_in_order && i64::try_from(size).is_ok() && kind.data_bytes() == self.unread {
            return Ok(kind);
        }
        Err(damaged("a file's size or its map of holes does not match its data"))
    }

    fn read_gnu_map(&mut self, first: &[GnuSparseHeader], mut has_more: bool) -> io::Result<Vec<u64>> {
        let mut map = Vec::new();
        let mut add = |runs: &[GnuSparseHeader]| {
            runs.iter().filter(|run| !run.is_empty()).try_for_each(|run| {
                push_bounded(&mut map, run.offset()?)?;
                push_bounded(&mut map, run.length()?)
            })
        };
        add(first)?;
        while has_more {
            let mut block = GnuExtSparseHeader::new();
            self.source.read_exact(block.as_mut_bytes())?;
            add(block.sparse())?;
            has_more = block.is_extended();
        }
        Ok(map)
    }

    /// A count and then offsets and lengths, each on a line, in whole blocks before the data.
    fn read_pax_map(&mut self) -> io::Result<Vec<u64>> {
        let (mut count, mut map, mut line) = (None, Vec::new(), Vec::new());
        loop {
            let mut block = [0; BLOCK];
            self.read_exact(&mut block)?;
            for byte in block {
                if byte != b'\n' && line.len() < BLOCK {
                    line.push(byte);
                    continue;
                }
                let number = parse_number(&std::mem::take(&mut line))?;
                match count {
                    None => count = number.checked_mul(2).or(Some(u64::MAX)),
                    Some(_) => push_bounded(&mut map, number)?,
                }
                if count == Some(map.len() as u64) {
                    return Ok(map);
                }
            }
        }
    }
}

impl<R: Read> Read for ArchiveReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let count = self.source.by_ref().take(self.unread).read(buffer)?;
        self.unread -= count as u64;
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
    }
}

impl Extensions {
    const KEYS: [&str; 7] =
        ["path", "linkpath", "size", "mtime", "GNU.sparse.name", "GNU.sparse.realsize", "GNU.sparse.size"];

    /// Each record is `LENGTH KEY=VALUE\n`. A value may hold any byte.
    fn add_records(&mut self, mut records: &[u8]) -> io::Result<()> {
        while !records.is_empty() {
            let (key, value, rest) = split_record(records).ok_or_else(|| damaged("a pax record is malformed"))?;
            if matches!(key, b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes") {
                let mut numbers = value.split(|byte| *byte == b',');
                numbers.try_for_each(|number| push_bounded(&mut self.sparse_map, parse_number(number)?))?;
            } else if let Some(key) = Self::KEYS.into_iter().find(|known| known.as_bytes() == key) {
                self.values.insert(key, value.to_vec());
            }
            records = rest;
        }
        Ok(())
    }

    fn number(&self, key: &str) -> io::Result<Option<u64>> {
        self.values.get(key).map(|text| parse_number(text)).transpose()
    }
}

fn split_record(records: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let space = records.iter().position(|byte| *byte == b' ')?;
    let (record, rest) = records.split_at_checked(parse_number(&records[..space]).ok()?.try_into().ok()?)?;
    let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    Some((&pair[..equals], &pair[equals + 1..], rest))
}

fn push_bounded(map: &mut Vec<u64>, number: u64) -> io::Result<()> {
    map.push(number);
    if map.len() > 2 * SPARSE_RUNS { Err(damaged("a file has over 4 million holes")) } else { Ok(()) }
}

fn parse_number(text: &[u8]) -> io::Result<u64> {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).ok_or_else(|| damaged("a size is not a number"))
}

fn parse_time(text: &[u8]) -> Option<Mtime> {
    let mut text = str::from_utf8(text).ok()?.to_owned();
    if text.contains('e') {
        // Python writes a time just after 1970 so.
        text = format!("{:.9}", text.parse::<f64>().ok()?);
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let (seconds, nanos): (i64, u32) = (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    if whole.starts_with('-') && nanos > 0 {
        return Some(Mtime { seconds: seconds.checked_sub(1)?, nanos: 1_000_000_000 - nanos });
    }
    Some(Mtime { seconds, nanos })
}
