//! Generates the client's stubs from the public `.proto` files, without a system protoc.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

const ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    let folder = format!("{ROOT}/cairn/v1");
    println!("cargo:rerun-if-changed={folder}");
    let mut files =
        fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.path())).collect::<Result<Vec<_>, _>>()?;
    files.sort();
    let descriptor = protox::compile(files, [ROOT])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("cairn.v1.binpb"), descriptor.encode_to_vec())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    tonic_prost_build::configure().build_server(false).btree_map(".").compile_fds_with_config(descriptor, messages)?;
    Ok(())
}
