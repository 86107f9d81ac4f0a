//! Pseudo-terminals, for the commands of visits.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use cairn_shared::proto::v1::TerminalSize;
use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{InputModes, OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};

/// Returns the supervisor's end of a new terminal, and the child's.
pub(super) fn open(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    grantpt(&ours).and(unlockpt(&ours))?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let childs = rustix::fs::open(ptsname(&ours, Vec::new())?, flags, Mode::empty())?;
    // Without this, Backspace erases one byte of a character.
    let mut modes = tcgetattr(&childs)?;
    modes.input_modes |= InputModes::IUTF8;
    tcsetattr(&childs, OptionalActions::Now, &modes)?;
    resize(&ours, size)?;
    Ok((ours, childs))
}

pub fn resize(terminal: impl AsFd, TerminalSize { columns, rows }: TerminalSize) -> io::Result<()> {
    let [ws_col, ws_row] = [columns, rows].map(|count| count.try_into().unwrap_or_default());
    Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}
