//! `cairn import`, and the first half of `cairn run --from`.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use cairn_client::v1::import_session_request::Part;
use cairn_client::v1::{ImportHeader, ImportSessionRequest, ImportSessionResponse, Session};
use cairn_client::{Client, required};
use cairn_shared::exclusion::{self, Exclusions};
use cairn_shared::limits::{KIB, LISTED_ITEMS};
use cairn_shared::{Failure, Reason};
use indicatif::ProgressBar;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::pack::Packer;
use super::shown;
use crate::error::{Error, Result};
use crate::output::Output;
use crate::{checkout, text};

const PIECE_BYTES: usize = 512 * KIB;

#[derive(clap::Args)]
pub struct Import {
    /// The agent that will work on it [default: claude]
    #[arg(long, short)]
    agent: Option<String>,
    /// The session to create
    session: String,
    /// A folder, a tar archive (plain, gzip, zstd, xz or bzip2), or - for an archive on stdin
    #[arg(value_name = "DIR|ARCHIVE")]
    source: PathBuf,
    /// Leave out paths that match, as in .gitignore. May be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
}

impl Import {
    pub async fn run(self, client: &Client, output: Output) -> Result {
        let header = ImportHeader {
            session: self.session,
            agent: self.agent.unwrap_or_default(),
            exclude: self.exclude,
            repository: None,
        };
        let session = if self.source == Path::new("-") {
            import_stdin(client, output, header).await?
        } else {
            import_path(client, output, &self.source, header).await?
        };
        output.done(&session, format_args!("imported as {}", text::reference(&session.head)))
    }
}

/// Creates the session that `header` describes, from a folder or an archive.
pub async fn import_path(client: &Client, output: Output, path: &Path, header: ImportHeader) -> Result<Session> {
    exclusion::check_size(&header.exclude)?;
    let exclusions = Exclusions::for_workspace(&header.exclude)?;
    if path.metadata().is_ok_and(|found| !found.is_dir()) {
        let file = File::open(path).map_err(Error::file("read", path))?;
        let length = file.metadata().ok().filter(Metadata::is_file).map(|found| found.len());
        return import_archive(client, output, header, file, length, path.display().to_string()).await;
    }
    let packer = Packer { exclusions, ..Packer::new(path.to_owned()) };
    for warning in checkout::warnings_about_copying(path, &packer.exclusions).await {
        output.warn(&warning);
    }
    let bar = output.progress("importing", packer.measure()?);
    let (imported, left_out) = upload(client, header, bar, move |archive| packer.pack(archive)).await?;
    note_skipped(output, &left_out.special);
    session_of(imported, output)
}

fn session_of(imported: ImportSessionResponse, output: Output) -> Result<Session> {
    if !imported.repository_refusal.is_empty() {
        output.warn(&format!(
            "the conversation came without its repository: {}",
            text::one_line(&imported.repository_refusal)
        ));
    }
    Ok(required(imported.session)?)
}

async fn import_stdin(client: &Client, output: Output, header: ImportHeader) -> Result<Session> {
    if io::stdin().is_terminal() {
        return Err(Error::Misuse("- reads a tar archive from stdin; pipe one in, or name a folder".into()));
    }
    import_archive(client, output, header, io::stdin(), None, "stdin".to_owned()).await
}

async fn import_archive(
    client: &Client,
    output: Output,
    header: ImportHeader,
    mut source: impl Read + Send + 'static,
    length: Option<u64>,
    name: String,
) -> Result<Session> {
    let bar = output.progress("importing", length.unwrap_or(0));
    if length.is_none() {
        bar.unset_length();
    }
    let copy = move |mut archive: BufWriter<Uploader>| {
        let copied = io::copy(&mut source, &mut archive).and_then(|_| archive.flush());
        copied.map_err(|error| Reason::FileError.because(format!("cannot read {name}: {error}")))
    };
    let (imported, ()) = upload(client, header, bar, copy).await?;
    note_skipped(output, &imported.skipped_paths);
    session_of(imported, output)
}

pub fn note_skipped(output: Output, paths: &[Vec<u8>]) {
    for path in paths.iter().take(LISTED_ITEMS) {
        output.note(format_args!("skipped {}: a checkpoint holds no sockets or devices", shown(path)));
    }
}

/// Uploads the archive that `write` produces on a blocking thread. If `write` fails, the archive has no end marker, so
/// the server creates no session.
pub async fn upload<T: Send + 'static>(
    client: &Client,
    header: ImportHeader,
    bar: ProgressBar,
    write: impl FnOnce(BufWriter<Uploader>) -> Result<T, Failure> + Send + 'static,
) -> Result<(ImportSessionResponse, T)> {
    let (sender, pieces) = mpsc::channel(4);
    let uploader = Uploader { sender: sender.clone(), bar };
    let writing = tokio::task::spawn_blocking(move || write(BufWriter::with_capacity(PIECE_BYTES, uploader)));
    let parts = tokio_stream::once(Part::Header(header)).chain(ReceiverStream::new(pieces).map(Part::Data));
    let mut sessions = client.sessions();
    let mut call = std::pin::pin!(sessions.import_session(parts.map(|part| ImportSessionRequest { part: Some(part) })));
    let written = async move {
        let written = writing.await.map_err(Failure::from).flatten();
        (sender.is_closed(), written)
    };
    let mut written = std::pin::pin!(written);
    // If the server refuses the import, the writer fails too, with a broken pipe. Report the server's error then.
    let (reply, written) = tokio::select! {
        reply = &mut call => (reply?, written.await.1?),
        (was_refused, written) = &mut written => match written {
            Err(failure) if !was_refused => return Err(failure.into()),
            written => (call.await?, written?),
        },
    };
    Ok((reply.into_inner(), written))
}

/// Passes the bytes written to it to the import call, and blocks while that call is behind.
pub struct Uploader {
    sender: mpsc::Sender<Vec<u8>>,
    bar: ProgressBar,
}

impl Write for Uploader {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.sender.blocking_send(piece.to_vec()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.bar.inc(piece.len() as u64);
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
