//! Hands the person's terminal to a command in a sandbox.

use std::io;

use cairn_client::v1::{Terminal, TerminalSize, visit_request};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;

use super::{Sender, send};

pub fn describe() -> Terminal {
    Terminal { r#type: std::env::var("TERM").unwrap_or_default(), size: Some(size()) }
}

fn size() -> TerminalSize {
    let (rows, columns) = console::Term::stdout().size();
    TerminalSize { columns: columns.into(), rows: rows.into() }
}

/// While it lives, every key reaches the command as typed, Ctrl-C included, and so does each change of size.
pub struct RawMode {
    before: Termios,
    _resizing: AbortOnDropHandle<()>,
}

impl RawMode {
    pub fn enter(sender: Sender) -> io::Result<Self> {
        let (before, mut resized) = (tcgetattr(io::stdin())?, signal(SignalKind::window_change())?);
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Drain, &raw)?;
        let resizing = tokio::spawn(async move {
            // The first is for a change while the sandbox was starting.
            loop {
                send(&sender, visit_request::Item::Resize(size())).await;
                let Some(()) = resized.recv().await else { return };
            }
        });
        Ok(Self { before, _resizing: AbortOnDropHandle::new(resizing) })
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.before);
    }
}
