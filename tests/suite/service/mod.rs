//! The server as its operators and strangers meet it.

mod access;
mod architecture;
mod links;
mod manual;
mod operations;

use std::path::{Path, PathBuf};

use cairn_tests::files::files;

/// The root of the repository.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files_of_type(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let is_ours = |path: &PathBuf| path.iter().all(|part| part != "node_modules");
    files(folder)
        .into_iter()
        .filter(is_ours)
        .filter(|path| path.extension().is_some_and(|its| its == extension))
        .collect()
}

/// The identifiers, keywords and numbers in some source code.
fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}
