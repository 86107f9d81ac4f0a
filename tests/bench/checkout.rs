//! What is measured of `--here`, `changes`, `apply` and `send`. Each is timed as a whole command.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use cairn_tests::git::clean;
use cairn_tests::rig::Setup;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio_util::io::InspectReader;

use crate::cases::USUAL;
use crate::prepared;
use crate::samples::{Results, Unit};

const IMPORTS: usize = 7;
const EDITS: usize = 15;
const SENDS: usize = 3;
const OTHER_FILE: &str = "sympy/core/add.py";

async fn time(results: &mut Results, name: &str, command: &mut Command) -> Vec<u8> {
    let began = Instant::now();
    let output = command.output().await.unwrap();
    results.add_time(name, began.elapsed());
    assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub async fn round_trips(results: &mut Results) {
    let (rig, folder) = (Setup::postgres().config("lease = '15s'").start().await, tempfile::TempDir::new().unwrap());
    let sh = async |script: &str| {
        assert!(clean("sh", folder.path()).args(["-ec", script]).status().await.unwrap().success())
    };
    let cairn = |arguments: &[&str]| {
        let mut command = rig.command(arguments);
        command.current_dir(folder.path());
        command
    };
    // Packed, as a clone is.
    let source = prepared(USUAL.name);
    sh(&format!(
        "cp -a {}/. .; git init -q; git add -A; git -c gc.auto=0 commit -qm All; git gc -q; sync",
        source.display()
    ))
    .await;
    for _ in 0..IMPORTS {
        for (name, options) in [("--from", &["--from", "."][..]), ("--here", &["--here"])] {
            rig.cli(&["rm", "--yes", "s"]).await;
            time(
                results,
                &format!("{name}, usual"),
                &mut cairn(&[&["run", "-d", "-a", "shell", "-s", "s", "true"], options].concat()),
            )
            .await;
            rig.shell("s", "true").await;
        }
    }

    let edit_both = || format!("{}; sed -i '20s/.*/# {}/' {OTHER_FILE}", USUAL.edit(), rand::random::<u64>());
    for _ in 0..EDITS {
        rig.shell("s", &edit_both()).await;
        let patch = time(results, "changes, two files", &mut cairn(&["changes", "s"])).await;
        std::fs::write(folder.path().join(".git/patch"), patch).unwrap();
        time(results, "git apply, two files", clean("git", folder.path()).args(["apply", ".git/patch"])).await;
        sh("git apply --reverse .git/patch").await;
        time(results, "apply, two files", &mut cairn(&["apply", "s", "--all"])).await;
        sh(&format!("git apply --reverse .git/patch; echo '# mine' >>{OTHER_FILE}")).await;
        time(results, "apply beside an edit to the same file", &mut cairn(&["apply", "s", "--all"])).await;
        sh(&format!("git checkout -q {} {OTHER_FILE}", USUAL.file)).await;
    }

    let (proxy, transferred) = counting_proxy(rig.url().replace("http://", "")).await;
    for _ in 0..SENDS {
        sh(&USUAL.edit()).await;
        time(results, "send, one edit", cairn(&["send", "s"]).env("CAIRN_SERVER", &proxy)).await;
        results.add("transferred by send", Unit::Bytes, transferred.swap(0, Ordering::SeqCst) as f64);
    }
    rig.finish().await;
}

/// Counts the bytes that pass in both directions.
async fn counting_proxy(server: String) -> (String, Arc<AtomicU64>) {
    let (listener, total) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(AtomicU64::new(0)));
    let (address, counted) = (listener.local_addr().unwrap().to_string(), total.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let server = TcpStream::connect(&server).await.unwrap();
            [&client, &server].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
            let count = |bytes: &[u8]| _ = counted.fetch_add(bytes.len() as u64, Ordering::SeqCst);
            let (from_client, to_client) = client.into_split();
            let (from_server, to_server) = server.into_split();
            let mut client = tokio::io::join(InspectReader::new(from_client, count), to_client);
            let mut server = tokio::io::join(InspectReader::new(from_server, count), to_server);
            let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
        }
    });
    (address, total)
}
