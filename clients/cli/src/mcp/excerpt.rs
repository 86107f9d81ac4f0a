//! Cuts what a tool returns to a size that a model can use. Both CLIs would cut more than this, at a place of their own.

pub const MAX_BYTES: usize = 20_000;

/// The part of a long text that begins at an offset.
pub struct Window {
    offset: u64,
    to_skip: u64,
    kept: Vec<u8>,
    has_more: bool,
}

/// The start and the end of a long text.
#[derive(Default)]
pub struct Ends {
    start: Vec<u8>,
    end: Vec<u8>,
    left_out: usize,
}

impl Window {
    /// For a text that is given from its start.
    pub fn at(offset: u64) -> Self {
        Self { offset, to_skip: offset, kept: Vec::new(), has_more: false }
    }

    /// For a text that is given from the offset on.
    pub fn already_at(offset: u64) -> Self {
        Self { to_skip: 0, ..Self::at(offset) }
    }

    /// Returns whether it has room for more.
    pub fn add(&mut self, bytes: &[u8]) -> bool {
        let skipped = bytes.len().min(self.to_skip.try_into().unwrap_or(usize::MAX));
        self.to_skip -= skipped as u64;
        let (rest, room) = (&bytes[skipped..], MAX_BYTES - self.kept.len());
        self.kept.extend(rest.iter().take(room));
        self.has_more |= rest.len() > room;
        !self.has_more
    }

    pub fn finish(mut self) -> String {
        if !self.has_more {
            return String::from_utf8_lossy(&self.kept).into_owned();
        }
        // At the end of a line if there is one, or else of a character.
        let cut_character = self.kept.utf8_chunks().last().map_or(0, |last| last.invalid().len());
        let line_end = self.kept.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
        self.kept.truncate(line_end.unwrap_or(self.kept.len() - cut_character));
        let next = self.offset + self.kept.len() as u64;
        format!("{}\n[There is more. Call again with offset {next}.]", String::from_utf8_lossy(&self.kept))
    }
}

impl Ends {
    pub fn of(text: &str) -> String {
        let mut ends = Self::default();
        ends.add(text.as_bytes());
        ends.finish()
    }

    /// The end gets the larger share, since that is where a command's verdict is.
    pub fn add(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(MAX_BYTES / 4 - self.start.len()));
        self.start.extend(first);
        self.end.extend(rest);
        self.left_out += self.end.drain(..self.end.len().saturating_sub(MAX_BYTES / 4 * 3)).len();
    }

    pub fn finish(self) -> String {
        let gap =
            if self.left_out == 0 { String::new() } else { format!("\n[{} bytes are left out]\n", self.left_out) };
        String::from_utf8_lossy(&[&self.start, gap.as_bytes(), &self.end].concat()).into_owned()
    }
}
