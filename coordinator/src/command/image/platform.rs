//! The platforms that both CLIs are published for.

use std::path::Path;
use std::{fmt, fs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Platform {
    #[value(name = "linux/amd64", alias = "amd64")]
    Amd64,
    #[value(name = "linux/arm64", alias = "arm64")]
    Arm64,
}

impl Platform {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// The architecture's name in Docker and Debian.
    pub(super) fn architecture(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// The architecture's name in Python wheels.
    pub(super) fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Docker's `--platform` flag, unless this is the host's platform.
    pub(super) fn flag(self) -> Option<String> {
        (self != Self::HOST).then(|| format!("--platform={self}"))
    }

    /// Checks that the file is a static executable for this platform, and so runs in any image. An error completes a
    /// sentence that begins with the file's path.
    pub(super) fn check_static_program(self, path: &Path) -> Result<(), String> {
        let bytes = fs::read(path).map_err(|error| format!("cannot be read: {error}"))?;
        let elf = Elf::parse(&bytes).ok_or("is not a 64-bit Linux program")?;
        let machine = match self {
            Self::Amd64 => Elf::EM_X86_64,
            Self::Arm64 => Elf::EM_AARCH64,
        };
        match elf {
            Elf { machine: found, .. } if found != machine => Err(format!("is not built for {self}")),
            Elf { has_interpreter: true, .. } => Err("is linked dynamically".to_owned()),
            Elf { .. } => Ok(()),
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "linux/{}", self.architecture())
    }
}

/// Two facts from the headers of a 64-bit, little-endian ELF file.
struct Elf {
    machine: u16,
    has_interpreter: bool,
}

impl Elf {
    const EM_X86_64: u16 = 62;
    const EM_AARCH64: u16 = 183;
    const PT_INTERP: u32 = 3;
    const PROGRAM_HEADER_BYTES: usize = 56;

    fn parse(bytes: &[u8]) -> Option<Self> {
        bytes.strip_prefix(b"\x7fELF\x02\x01")?;
        let machine = u16::from_le_bytes(*bytes.get(18..)?.first_chunk()?);
        let table = usize::try_from(u64::from_le_bytes(*bytes.get(32..)?.first_chunk()?)).ok()?;
        let count = u16::from_le_bytes(*bytes.get(56..)?.first_chunk()?);
        let mut headers = bytes.get(table..)?.chunks_exact(Self::PROGRAM_HEADER_BYTES).take(count.into());
        Some(Self {
            machine,
            has_interpreter: headers.any(|header| header.starts_with(&Self::PT_INTERP.to_le_bytes())),
        })
    }
}
