//! The binaries under test, their image, and the tools beside them.

use std::env;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tokio::process::Command;
use tokio::sync::OnceCell;

use crate::files::files;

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
    let found = env::split_paths(&path)
        .chain(installed)
        .chain(postgres)
        .chain(["/usr/sbin".into()])
        .map(|it| it.join(name))
        .find(|it| it.is_file());
    found.unwrap_or_else(|| panic!("{name} is not installed; run scripts/install-test-tools.sh"))
}

/// The sandbox image with the supervisor under test, built on first use unless `CAIRN_TEST_IMAGE` names it.
pub async fn image() -> &'static str {
    static IMAGE: OnceCell<String> = OnceCell::const_new();
    IMAGE
        .get_or_init(async || match env::var("CAIRN_TEST_IMAGE") {
            Ok(tag) => tag,
            Err(_) => build_image(&binary("cairn")).await,
        })
        .await
}

/// Returns the tag of the image of this `cairn` and the supervisor beside it. The tag is a hash of the supervisor and
/// the recipe, so an image from an earlier test run is used again.
pub async fn build_image(cairn: &Path) -> String {
    let mut inputs = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../images"));
    inputs.sort();
    inputs.push(cairn.with_file_name("cairn-supervisor"));
    let hash = inputs.iter().fold(Sha256::new(), |hash, path| hash.chain_update(std::fs::read(path).unwrap()));
    let tag = format!("cairn-test:{}", hex::encode(&hash.finalize()[..8]));
    if super::docker::run(&["images", "--quiet", &tag]).await.is_empty() {
        let built = Command::new(cairn).args(["image", "build", "--tag", &tag]).output().await.unwrap();
        assert!(built.status.success(), "cannot build the image: {}", String::from_utf8_lossy(&built.stderr));
    }
    tag
}
