//! The last release's real binaries and image, before and beside today's. `make test-upgrade` builds them.

mod mixed;
mod restart;
mod rolling;
mod team;

use std::path::PathBuf;

use cairn_tests::rig::{Setup, binary, build_image};
use tokio::sync::OnceCell;

fn released_cairn() -> PathBuf {
    PathBuf::from(std::env::var_os("CAIRN_TEST_RELEASE").expect("run this with `make test-upgrade`")).join("cairn")
}

async fn with_released_image(setup: Setup) -> Setup {
    static IMAGE: OnceCell<String> = OnceCell::const_new();
    let image = IMAGE.get_or_init(async || build_image(&released_cairn()).await).await;
    setup.every_agent(&format!("image = '{image}'"))
}

/// The release's server with its own image.
async fn released(setup: Setup) -> Setup {
    with_released_image(setup).await.program(released_cairn())
}

/// Only the binary changes, as in the first step of an upgrade.
fn upgraded(setup: Setup) -> Setup {
    setup.program(binary("cairn"))
}
