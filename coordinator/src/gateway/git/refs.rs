//! The part of git's wire protocol that is needed to find a branch's commit, and to read a push's commands. See gitprotocol-http(5).

use std::collections::HashMap;
use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::model::repository::is_object_id;

const BRANCH_PREFIX: &str = "refs/heads/";
const MAX_OTHER_BRANCHES: usize = 10;

pub enum Search {
    /// `branch` is empty only if the remote's `HEAD` is detached.
    Found { branch: String, commit: String },
    /// `others` has the first few branches that do exist, for the error message.
    Missing { others: Vec<String> },
}

#[derive(Default)]
pub struct Branches {
    pub default: Option<String>,
    pub commits: HashMap<String, String>,
}

/// One line of a server's list of refs.
struct Advertised<'a> {
    commit: &'a str,
    name: &'a str,
    /// The branch that `HEAD` names. Only the first line says.
    default_branch: Option<&'a str>,
}

impl<'a> Advertised<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (reference, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        let (commit, name) = reference.split_once(' ').filter(|(id, _)| is_object_id(id))?;
        let default_branch =
            capabilities.split(' ').find_map(|word| word.strip_prefix("symref=HEAD:")?.strip_prefix(BRANCH_PREFIX));
        Some(Self { commit, name, default_branch })
    }
}

async fn skip_heading(advertisement: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    if read_packet(advertisement).await?.as_deref() != Some("# service=git-upload-pack") {
        return Err(io::ErrorKind::InvalidData.into());
    }
    read_packet(advertisement).await.map(drop)
}

pub async fn list_branches(advertisement: &mut (impl AsyncRead + Unpin), wanted: &[&str]) -> io::Result<Branches> {
    skip_heading(advertisement).await?;
    let mut branches = Branches::default();
    while let Some(line) = read_packet(advertisement).await? {
        let Some(Advertised { commit, name, default_branch }) = Advertised::parse(&line) else { continue };
        branches.default = branches.default.or(default_branch.map(str::to_owned));
        if let Some(branch) = name.strip_prefix(BRANCH_PREFIX).filter(|branch| wanted.contains(branch)) {
            branches.commits.insert(branch.to_owned(), commit.to_ascii_lowercase());
        }
    }
    Ok(branches)
}

/// Searches a server's list of refs for the branch `wanted`, or for the default branch if that is empty.
pub async fn find_branch(advertisement: &mut (impl AsyncRead + Unpin), wanted: &str) -> io::Result<Search> {
    skip_heading(advertisement).await?;
    let (mut head, mut others) = (None, Vec::new());
    while let Some(line) = read_packet(advertisement).await? {
        let Some(Advertised { commit, name, default_branch }) = Advertised::parse(&line) else { continue };
        let found = |branch: &str| Ok(Search::Found { branch: branch.to_owned(), commit: commit.to_ascii_lowercase() });
        if name == "HEAD" && wanted.is_empty() {
            match default_branch {
                Some(branch) => return found(branch),
                None => head = Some(commit.to_owned()),
            }
        } else if let Some(branch) = name.strip_prefix(BRANCH_PREFIX) {
            if branch == wanted || head.as_deref() == Some(commit) {
                return found(branch);
            }
            if others.len() < MAX_OTHER_BRANCHES {
                others.push(format!("{:.100}", branch.escape_debug().to_string()));
            }
        }
    }
    Ok(head.map_or(Search::Missing { others }, |commit| Search::Found { branch: String::new(), commit }))
}

/// A protocol v2 request that tests whether a commit exists. It both wants the commit and says that it has it, so the
/// answer is an empty pack or an error.
pub fn empty_fetch(commit: &str) -> String {
    let format = if commit.len() == 64 { packet("object-format=sha256") } else { String::new() };
    let arguments = [format!("want {commit}"), format!("have {commit}"), "done".to_owned()].map(|line| packet(&line));
    format!("{}{format}0001{}0000", packet("command=fetch"), arguments.concat())
}

/// One pkt-line of text.
pub fn packet(line: &str) -> String {
    format!("{:04x}{line}\n", line.len() + 5)
}

pub async fn is_refusal(answer: &mut (impl AsyncRead + Unpin)) -> bool {
    matches!(read_packet(answer).await, Ok(Some(line)) if line.starts_with("ERR "))
}

/// Reads one pkt-line. Returns `None` for a flush packet.
pub async fn read_packet(input: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<String>> {
    let (mut digits, mut length) = ([0; 4], [0; 2]);
    input.read_exact(&mut digits).await?;
    hex::decode_to_slice(digits, &mut length).map_err(|_| io::ErrorKind::InvalidData)?;
    let Some(length) = usize::from(u16::from_be_bytes(length)).checked_sub(digits.len()) else { return Ok(None) };
    let mut line = vec![0; length];
    input.read_exact(&mut line).await?;
    Ok(Some(String::from_utf8_lossy(&line).trim_end_matches('\n').to_owned()))
}

#[cfg(test)]
mod properties {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_advertisement_yields_a_real_commit_or_none(
            lines in prop::collection::vec(
                "([0-9a-f]{40}|\\PC{0,4}) (HEAD|refs/heads/[ab]|\\PC{0,4})(\0symref=HEAD:refs/heads/a)?",
                0..20,
            ),
            tail: Vec<u8>,
            wanted in "[ab]?",
        ) {
            let packets: String = lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect();
            let bytes = [b"001d# service=git-upload-pack0000", packets.as_bytes(), &tail].concat();
            let search = futures::executor::block_on(find_branch(&mut &bytes[..], &wanted));
            if let Ok(Search::Found { branch, commit }) = search {
                prop_assert!(is_object_id(&commit) && (wanted.is_empty() || branch == wanted));
            }
        }
    }
}
