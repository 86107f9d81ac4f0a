//! The binaries under test, their image, and the tools beside them.

use std::env;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tokio::process::Command;
use tokio::sync::OnceCell;

/// `cairn` or `cairn-supervisor`, from `CAIRN_TEST_BINARIES` or else from the build that made this program.
pub fn binary(name: &str) -> PathBuf {
    let built =
        || env::current_exe().unwrap().ancestors().skip(1).find(|folder| !folder.ends_with("deps")).unwrap().to_owned();
    let path = env::var_os("CAIRN_TEST_BINARIES").map_or_else(built, PathBuf::from).join(name);
    assert!(path.exists(), "{} is missing; run the tests with `make test`", path.display());
    path
}

/// A program from PATH, or from where scripts/install-test-tools.sh or Debian puts it.
pub fn tool(name: &str) -> PathBuf {
    let path = env::var_os("PATH").unwrap_or_default();
    let installed = env::home_dir().map(|home| home.join(".cache/cairn/tools/bin"));
    let postgres =
        std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|it| it.path().join("bin"));
    let found =
        env::split_paths(&path).chain(installed).chain(postgres).map(|it| it.join(name)).find(|it| it.is_file());
    found.unwrap_or_else(|| panic!("{name} is not installed; run scripts/install-test-tools.sh"))
}

/// The sandbox image with the supervisor under test, built on first use.
pub async fn image() -> &'static str {
    static IMAGE: OnceCell<String> = OnceCell::const_new();
    IMAGE.get_or_init(async || build_image(&binary("cairn")).await).await
}

/// Builds the image of this `cairn` and the supervisor beside it, and returns its tag.
pub async fn build_image(cairn: &Path) -> String {
    let supervisor = Sha256::digest(std::fs::read(cairn.with_file_name("cairn-supervisor")).unwrap());
    let tag = format!("cairn-test:{}", hex::encode(&supervisor[..8]));
    let built = Command::new(cairn).args(["image", "build", "--tag", &tag]).output().await.unwrap();
    assert!(built.status.success(), "cannot build the image: {}", String::from_utf8_lossy(&built.stderr));
    tag
}
