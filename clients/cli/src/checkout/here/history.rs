//! Writes the git folder that goes with a checkout: a shallow copy of its branch, with its index and its ignore rules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use cairn_shared::Failure;

use super::settings::Settings;
use crate::checkout::git::{Git, records, scratch_error};

/// Enough for `git log` and `git blame` to show how the project works.
const RECENT_COMMITS: usize = 50;
/// A push needs every commit that the remote lacks.
const UNPUSHED_COMMITS: usize = 1000;

/// Returns how many commits it has.
pub fn write(git: &Git, settings: &Settings, folder: &Path) -> Result<usize, Failure> {
    // Replacements are not part of the history that a remote knows.
    let git = &git.with("GIT_NO_REPLACE_OBJECTS", "1");
    let mut refs = tips(git, settings)?;
    let commits = commits(git, settings, &refs)?;
    let own_edge = fs::read_to_string(git.common_folder.join("shallow")).unwrap_or_default();
    let own_edge: BTreeSet<_> = own_edge.lines().collect();
    let is_edge = |commit: &str, parents: &[String]| {
        own_edge.contains(commit) || parents.iter().any(|parent| !commits.contains_key(parent))
    };
    let edge: Vec<_> = commits
        .iter()
        .filter(|(commit, parents)| is_edge(commit, parents))
        .map(|(commit, _)| commit.as_str())
        .collect();
    // Builds read their version from tags.
    for line in git.text(&["for-each-ref", "--format=%(refname) %(objectname) %(*objectname)", "refs/tags"])?.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        if let [name, id, ..] = words[..]
            && words.last().is_some_and(|commit| commits.contains_key(*commit))
        {
            refs.insert(name.to_owned(), id.to_owned());
        }
    }

    let head = match &settings.branch {
        Some(branch) => format!("ref: refs/heads/{branch}\n"),
        None => format!("{}\n", settings.head.as_deref().unwrap_or_default()),
    };
    let named: String =
        refs.iter().filter(|(name, _)| *name != "HEAD").map(|(name, id)| format!("{id} {name}\n")).collect();
    let shallow: String = edge.iter().map(|commit| format!("{commit}\n")).collect();
    let files = [
        ("HEAD", head.into()),
        ("config", settings.config().into()),
        ("packed-refs", named.into()),
        ("shallow", shallow.into()),
    ];
    fill(git, folder, files.into_iter().chain([("info/exclude", ignore_rules(git))])).map_err(scratch_error)?;
    let wanted = edge
        .iter()
        .map(|commit| format!("--shallow {commit}"))
        .chain(refs.values().cloned())
        .chain(commits.keys().cloned());
    let wanted: String = wanted.chain(staged_blobs(git, settings)?).map(|line| line + "\n").collect();
    pack(git, settings, folder, &wanted).map(|()| commits.len())
}

/// The branch, and the remote's branches that it follows and that is the default, by their names in the session.
fn tips(git: &Git, settings: &Settings) -> Result<BTreeMap<String, String>, Failure> {
    let own_name = settings.branch.as_ref().map_or("HEAD".to_owned(), |branch| format!("refs/heads/{branch}"));
    let mut refs: BTreeMap<_, _> = settings.head.iter().map(|head| (own_name.clone(), head.clone())).collect();
    let Some(remote) = settings.remote.as_ref().filter(|_| !settings.is_partial()) else { return Ok(refs) };
    let prefix = format!("refs/remotes/{remote}/");
    // Only a clone knows its remote's default branch, so the usual names are tried too.
    let names = ["HEAD", "main", "master"]
        .into_iter()
        .chain(settings.upstream.as_deref())
        .map(|name| format!("{prefix}{name}"));
    let command: Vec<_> = ["for-each-ref", "--format=%(objectname) %(refname) %(symref)"]
        .map(str::to_owned)
        .into_iter()
        .chain(names)
        .collect();
    for line in String::from_utf8_lossy(&git.run(&command)?).lines() {
        if let [id, .., name] = line.split_whitespace().collect::<Vec<_>>()[..] {
            refs.insert(name.replacen(&prefix, "refs/remotes/origin/", 1), id.to_owned());
        }
    }
    Ok(refs)
}

/// The commits to take, each with its parents.
fn commits(
    git: &Git,
    settings: &Settings,
    tips: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, Vec<String>>, Failure> {
    // A partial clone would have to download the files of older commits.
    let recent = format!("--max-count={}", if settings.is_partial() { 1 } else { RECENT_COMMITS });
    let mut listed = String::new();
    for tip in tips.values().collect::<BTreeSet<_>>() {
        listed += &(git.text(&["rev-list", "--parents", &recent, tip, "--"])? + "\n");
    }
    if let (Some(head), Some(remote)) = (&settings.head, &settings.remote) {
        let (most, pushed) = (format!("--max-count={UNPUSHED_COMMITS}"), format!("--remotes={remote}"));
        listed += &git.text(&["rev-list", "--parents", "--boundary", &most, head, "--not", &pushed, "--"])?;
    }
    let read = |line: &str| {
        let mut ids = line.trim_start_matches('-').split_whitespace().map(str::to_owned);
        Some((ids.next()?, ids.collect()))
    };
    Ok(listed.lines().filter_map(read).collect())
}

/// The blobs that only the index has. Git's own option for this would add those of every other worktree.
fn staged_blobs(git: &Git, settings: &Settings) -> Result<Vec<String>, Failure> {
    let committed = git.committed_tree(settings.head.as_deref())?;
    let staged =
        git.run(&["diff-index", "--cached", "-z", "--no-renames", "--ita-invisible-in-index", &committed, "--"])?;
    let unmerged = git.run(&["ls-files", "-z", "--unmerged"])?;
    let blob = |line: &[u8], mode: usize, id: usize| {
        let words: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let is_blob = matches!(*words.get(mode)?, b"100644" | b"100755" | b"120000");
        words.get(id).filter(|_| is_blob).map(|id| String::from_utf8_lossy(id).into_owned())
    };
    let staged = records(&staged).step_by(2).filter_map(|line| blob(line, 1, 3));
    Ok(staged.chain(records(&unmerged).filter_map(|line| blob(line, 0, 1))).collect())
}

/// The user's own rules and the repository's private ones, so that the session ignores what they do.
fn ignore_rules(git: &Git) -> Vec<u8> {
    let usual = || {
        Some(
            env::var_os("XDG_CONFIG_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(env::home_dir()?.join(".config")))?
                .join("git/ignore"),
        )
    };
    let own = git
        .text(&["config", "--path", "--get", "core.excludesFile"])
        .ok()
        .map(|path| git.root.join(path))
        .or_else(usual);
    let files = own.into_iter().chain([git.common_folder.join("info/exclude")]);
    files.filter_map(|file| fs::read(file).ok()).collect::<Vec<_>>().join(&b'\n')
}

fn fill(git: &Git, folder: &Path, files: impl Iterator<Item = (&'static str, Vec<u8>)>) -> io::Result<()> {
    for inner in ["objects/pack", "objects/info", "refs/heads", "refs/tags", "info"] {
        fs::create_dir_all(folder.join(inner))?;
    }
    for (name, content) in files.filter(|(_, content)| !content.is_empty()) {
        fs::write(folder.join(name), content)?;
    }
    let shared_indexes = fs::read_dir(&git.folder)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let own = shared_indexes
        .filter(|name| name.starts_with("sharedindex."))
        .chain(["index", "info/sparse-checkout"].map(str::to_owned));
    for (source, name) in
        own.map(|name| (&git.folder, name)).chain([(&git.common_folder, "info/attributes".to_owned())])
    {
        if source.join(&name).is_file() {
            fs::copy(source.join(&name), folder.join(&name))?;
        }
    }
    Ok(())
}

/// It looks for no new deltas and compresses lightly, since a person is waiting.
fn pack(git: &Git, settings: &Settings, folder: &Path, wanted: &str) -> Result<(), Failure> {
    // Git writes the pack in its object folder first, and could not move it from there to another file system.
    let objects = git
        .with("GIT_OBJECT_DIRECTORY", folder.join("objects"))
        .with("GIT_ALTERNATE_OBJECT_DIRECTORIES", quoted_path(&git.common_folder.join("objects")));
    let missing = if settings.is_partial() { "--missing=allow-any" } else { "--missing=error" };
    let base = folder.join("objects/pack/pack");
    let options = [
        "pack-objects",
        "--quiet",
        "--revs",
        "--window=0",
        "--compression=1",
        "--delta-base-offset",
        "--no-use-bitmap-index",
        missing,
    ];
    objects.feed(&[&options.map(Path::new)[..], &[&base]].concat(), wanted.as_bytes()).map(drop)
}

/// A colon would otherwise separate two paths.
fn quoted_path(path: &Path) -> String {
    let escape =
        |byte: &u8| if byte.is_ascii_alphanumeric() { char::from(*byte).to_string() } else { format!("\\{byte:03o}") };
    format!("\"{}\"", path.as_os_str().as_encoded_bytes().iter().map(escape).collect::<String>())
}
