//! A real terminal, in a tmux server of the test's own.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::rig::{Replica, TOKEN, binary, tool, until};

/// It runs bash, where `cairn` talks to a replica. Dropping it ends all that runs in it.
pub struct Terminal {
    home: TempDir,
}

impl Terminal {
    pub async fn open(replica: &Replica) -> Self {
        let terminal = Self { home: TempDir::with_prefix("cairn-terminal-").unwrap() };
        let path = format!("{}:/usr/bin:/bin", binary("cairn").parent().unwrap().display());
        let variables = [("CAIRN_SERVER", &*replica.url()), ("CAIRN_TOKEN", TOKEN), ("PATH", &path), ("PS1", "home$ ")];
        let mut start = terminal.command(&["new-session", "-d", "-x", "100", "-y", "40", "bash --norc --noprofile"]);
        assert!(start.envs(variables).status().unwrap().success());
        terminal.until("home$").await;
        terminal
    }

    pub fn home(&self) -> PathBuf {
        self.home.path().to_owned()
    }

    /// Types a line, and presses Enter.
    pub fn enter(&self, line: &str) {
        self.tmux(&["send-keys", "-l", "--", line]);
        self.press("Enter");
    }

    /// A key as tmux names it, such as `C-c`.
    pub fn press(&self, key: &str) {
        self.tmux(&["send-keys", key]);
    }

    pub fn paste(&self, text: &str) {
        self.tmux(&["set-buffer", "--", text]);
        self.tmux(&["paste-buffer", "-p"]);
    }

    pub fn resize(&self, columns: u16, rows: u16) {
        self.tmux(&["resize-window", "-x", &columns.to_string(), "-y", &rows.to_string()]);
    }

    /// What is on the screen, and all that has scrolled off it.
    pub fn text(&self) -> String {
        self.tmux(&["capture-pane", "-p", "-J", "-S", "-"])
    }

    pub async fn until(&self, wanted: &str) {
        self.until_times(wanted, 1).await;
    }

    pub async fn until_times(&self, wanted: &str, times: usize) {
        until(wanted, async || self.text().matches(wanted).count() >= times).await;
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "tmux {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(tool("tmux"));
        command
            .env_clear()
            .envs([("LANG", "C.UTF-8"), ("SHELL", "/bin/sh")])
            .env("HOME", self.home())
            .current_dir(self.home());
        command.args(["-f", "/dev/null", "-S"]).arg(self.home().join("tmux")).args(arguments);
        command
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the terminal ---\n{}", self.text().trim_end());
        }
        let _ = self.command(&["kill-server"]).output();
    }
}
