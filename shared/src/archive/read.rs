//! Reads V7, ustar, GNU and pax archives from an untrusted stream. Where programs differ, it does as GNU tar does.

use std::io;

use tokio::io::{AsyncBufRead, AsyncReadExt};

use super::header::{self, Header};
use super::pax::{Records, SparseMap, parse_number};
use super::{BLOCK, Member, MemberKind, damaged, failure, invalid, normalize, padding, quoted};
use crate::Failure;
use crate::format::Mtime;

/// The largest extended header. It fits a path and a link's target, each as long as a checkpoint allows.
const EXTENSION_BYTES: u64 = 4 << 20;
const SYMLINK_BYTES: usize = 4095;

pub struct ArchiveReader<R> {
    source: R,
    /// How many bytes of the last header's data have not been read.
    unread: u64,
    /// How many zeros follow that data, to fill its last block.
    padding: usize,
    /// The time that a global header gives to the members after it.
    global_mtime: Option<Mtime>,
}

/// The values from the extended headers before a member, which override those in the member's own header.
#[derive(Default)]
struct Extensions {
    records: Records,
    long_name: Option<Vec<u8>>,
    long_link_name: Option<Vec<u8>>,
}

impl<R: AsyncBufRead + Unpin> ArchiveReader<R> {
    pub fn new(source: R) -> Self {
        Self { source, unread: 0, padding: 0, global_mtime: None }
    }

    /// The next member, or `None` at the end-of-archive marker. A stream that ends without the marker is an error, so
    /// a truncated archive never passes for a whole one.
    pub async fn next(&mut self) -> Result<Option<Member>, Failure> {
        self.next_member().await.map_err(failure)
    }

    /// Fills `buffer` from the last member's data.
    pub async fn read_data(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.unread = self.unread.checked_sub(buffer.len() as u64).ok_or(io::ErrorKind::UnexpectedEof)?;
        self.source.read_exact(buffer).await.map(drop)
    }

    /// Reads the padding after the end marker. It fails on anything else there, which would otherwise be silently lost.
    pub async fn finish(&mut self) -> Result<(), Failure> {
        let mut rest = Vec::new();
        (&mut self.source).take(EXTENSION_BYTES).read_to_end(&mut rest).await.map_err(failure)?;
        let is_padding = rest.iter().all(|byte| *byte == 0) && (rest.len() as u64) < EXTENSION_BYTES;
        if is_padding { Ok(()) } else { Err(invalid("there is more after the archive's end; send just one archive")) }
    }

    async fn next_member(&mut self) -> io::Result<Option<Member>> {
        let mut extensions = Extensions::default();
        while let Some(header) = self.next_header().await? {
            match header.kind() {
                b'x' | b'X' => extensions.records.add(&self.read_extension(&header).await?)?,
                b'g' => {
                    let mut global = Records::default();
                    global.add(&self.read_extension(&header).await?)?;
                    self.global_mtime = global.mtime()?;
                    if global.values.keys().any(|key| *key != "mtime") {
                        return Err(damaged("a global header gives every member the same name or size"));
                    }
                }
                b'L' => extensions.long_name = Some(header::text(&self.read_extension(&header).await?).to_vec()),
                b'K' => extensions.long_link_name = Some(header::text(&self.read_extension(&header).await?).to_vec()),
                // A volume's label.
                b'V' => {
                    self.expect_data(header.size()?);
                    extensions = Extensions::default();
                }
                _ => return self.member(&header, extensions).await.map(Some),
            }
        }
        Ok(None)
    }

    async fn next_header(&mut self) -> io::Result<Option<Header>> {
        let skipped = std::mem::take(&mut self.unread).saturating_add(std::mem::take(&mut self.padding) as u64);
        tokio::io::copy_buf(&mut (&mut self.source).take(skipped), &mut tokio::io::sink()).await?;
        let mut header = Header([0; BLOCK]);
        self.source.read_exact(&mut header.0).await?;
        match header.is_end() {
            true => Ok(None),
            false if header.has_right_checksum() => Ok(Some(header)),
            false => Err(damaged("a header has the wrong checksum")),
        }
    }

    /// Notes that `length` bytes of data, and their padding, come before the next header.
    fn expect_data(&mut self, length: u64) {
        (self.unread, self.padding) = (length, padding(length).len());
    }

    async fn read_extension(&mut self, header: &Header) -> io::Result<Vec<u8>> {
        self.expect_data(header.size()?);
        let length = usize::try_from(self.unread).ok().filter(|_| self.unread <= EXTENSION_BYTES);
        let mut content = vec![0; length.ok_or_else(|| damaged("an extended header is over 4 MiB"))?];
        self.read_data(&mut content).await.map(|()| content)
    }

    async fn member(&mut self, header: &Header, extensions: Extensions) -> io::Result<Member> {
        let Extensions { mut records, long_name, long_link_name } = extensions;
        let name = records.values.remove("GNU.sparse.name").or(records.values.remove("path")).or(long_name);
        let name = name.unwrap_or_else(|| header.name());
        let target = records.values.remove("linkpath").or(long_link_name).unwrap_or_else(|| header.link_name());
        let mtime = match records.mtime()?.or(self.global_mtime) {
            Some(mtime) => mtime,
            None => Mtime { seconds: header.mtime()?, nanos: 0 },
        };
        let size = || records.number("size")?.map_or_else(|| header.size(), Ok);

        let refuse = |why: &str| io::Error::other(invalid(format!("{} in the archive {why}", quoted(&name))));
        let outside = "is not a relative path of names of at most 255 bytes without `..`; archive with `tar -C DIR .`";
        let path = normalize(&name).ok_or_else(|| refuse(outside))?;
        // Only files and GNU's listings of folders are followed by data, whatever size the other headers give.
        let kind = match header.kind() {
            b'1' => MemberKind::HardLink(normalize(&target).ok_or_else(|| refuse("is a hard link to outside it"))?),
            b'2' if (1..=SYMLINK_BYTES).contains(&target.len()) && !target.contains(&0) => MemberKind::Symlink(target),
            b'2' => return Err(refuse("is a symbolic link whose text is empty or too long")),
            b'3' | b'4' => MemberKind::Device,
            b'5' => MemberKind::Folder,
            b'0' | 0 | b'7' if name.ends_with(b"/") => MemberKind::Folder,
            b'6' => MemberKind::Fifo,
            b'D' => {
                self.expect_data(size()?);
                MemberKind::Folder
            }
            b'M' => return Err(refuse("continues a file of another volume; make an archive of one volume")),
            // POSIX says to take any unknown type for a file.
            _ => {
                self.expect_data(size()?);
                self.file(header, records).await?
            }
        };
        if path.is_empty() && kind != MemberKind::Folder {
            return Err(refuse("has no name"));
        }
        Ok(Member { path, mode: header.mode()?, mtime, kind })
    }

    async fn file(&mut self, header: &Header, records: Records) -> io::Result<MemberKind> {
        let (size, SparseMap(map)) = if header.kind() == b'S' {
            let (size, start) = header.sparse()?;
            (size, self.read_gnu_map(start).await?)
        } else if let Some(size) = records.number("GNU.sparse.realsize")? {
            (size, self.read_pax_map().await?)
        } else if let Some(size) = records.number("GNU.sparse.size")? {
            (size, records.sparse_map)
        } else {
            (self.unread, SparseMap(vec![0, self.unread]))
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

    /// Reads a sparse map in GNU's old format. `start` is the part in the header. Each part has numbers of 12 bytes,
    /// and then a flag that says whether another block follows.
    async fn read_gnu_map(&mut self, start: &[u8]) -> io::Result<SparseMap> {
        let (mut map, mut part) = (SparseMap::default(), start.to_vec());
        loop {
            let numbers = part.chunks_exact(12);
            let has_more = numbers.remainder().first().is_some_and(|flag| *flag != 0);
            numbers.into_iter().try_for_each(|number| map.push(header::size(number)?))?;
            if !has_more {
                return Ok(map);
            }
            part.resize(BLOCK, 0);
            self.source.read_exact(&mut part).await?;
        }
    }

    /// Reads a sparse map in GNU's format 1.0, which fills whole blocks before the file's data. It has one number on
    /// each line: the count of runs, and then each run's offset and length.
    async fn read_pax_map(&mut self) -> io::Result<SparseMap> {
        let (mut count, mut map, mut line) = (None, SparseMap::default(), Vec::new());
        loop {
            let mut block = [0; BLOCK];
            self.read_data(&mut block).await?;
            for byte in block {
                if byte != b'\n' && line.len() < BLOCK {
                    line.push(byte);
                    continue;
                }
                let number = parse_number(&std::mem::take(&mut line))?;
                match count {
                    None => count = Some(number.saturating_mul(2)),
                    Some(_) => map.push(number)?,
                }
                if count == Some(map.0.len() as u64) {
                    return Ok(map);
                }
            }
        }
    }
}
