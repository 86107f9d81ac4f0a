//! Cairn's per-user folders, as the XDG specification defines them. Each is `None` if there is no home folder.

use std::env;
use std::path::PathBuf;

pub fn default_data_dir() -> Option<PathBuf> {
    xdg_folder("XDG_DATA_HOME", ".local/share")
}

pub fn cache_dir() -> Option<PathBuf> {
    xdg_folder("XDG_CACHE_HOME", ".cache")
}

fn xdg_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let chosen = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(chosen.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("cairn"))
}
