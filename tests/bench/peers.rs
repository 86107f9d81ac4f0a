//! What Cairn is compared with, on the same machine in the same run.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cairn_tests::rig::{Postgres, docker, image};
use tempfile::TempDir;
use tokio::process::Command;

use crate::cases::{LARGE, USUAL};
use crate::prepared;
use crate::samples::{Results, Unit};

pub async fn shell(script: &str) -> Duration {
    let began = Instant::now();
    let output = Command::new("bash").args(["-o", "pipefail", "-c", script]).output().await.unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    began.elapsed()
}

/// As for Cairn, the workspace is on tmpfs and what is stored goes to disk.
pub async fn tools(results: &mut Results) {
    for workspace in [USUAL, LARGE] {
        let (memory, disk, name) = (TempDir::new_in("/dev/shm").unwrap(), TempDir::new().unwrap(), workspace.name);
        let (memory, disk) = (memory.path().display(), disk.path().display());
        let program = prepared("restic/bin/restic").display().to_string();
        let restic = format!("RESTIC_PASSWORD=bench {program} --quiet --repo {disk}/restic --cache-dir {disk}/cache");
        shell(&format!("cp -a '{}' {memory}/in && mkdir {memory}/out && {restic} init", prepared(name).display()))
            .await;
        for (case, script) in [
            ("du", "du -s .".to_owned()),
            ("tar into zstd", format!("tar -c . | zstd -1 -T2 -q -o {disk}/all.zst && sync {disk}/all.zst")),
            ("zstd into tar", format!("zstd -dc {disk}/all.zst | tar -x -C ../out")),
            ("restic, first backup", format!("{restic} backup .")),
            ("restic, one line changed", format!("{} && {restic} backup .", workspace.edit())),
            ("restic, restore", format!("{restic} restore latest --target ../out")),
        ] {
            results.add_time(&format!("{case}, {name}"), shell(&format!("cd {memory}/in && {script}")).await);
            shell(&format!("rm -rf {memory}/out && mkdir {memory}/out")).await;
        }
    }
}

pub async fn agno(results: &mut Results) {
    let (base, guest) = (format!("BASE={}", image().await), prepared("agno-guest"));
    docker::run(&["build", "--quiet", "--build-arg", &base, "--tag", "cairn-bench-agno", guest.to_str().unwrap()])
        .await;
    let postgres = Postgres::start().await;
    for (name, workspace) in [("empty", None), (USUAL.name, Some(prepared(USUAL.name)))] {
        let output = Command::new("python3")
            .args(["-c", include_str!("agno_turns.py"), "cairn-bench-agno"])
            .arg(postgres.url().replace("postgres://", "postgresql+psycopg://"))
            .args(workspace)
            .env_clear()
            .envs(["PATH", "HOME"].map(|name| (name, std::env::var_os(name).unwrap())))
            .env("PYTHONPATH", prepared("agno-host"))
            .env("AGNO_TELEMETRY", "false")
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "Agno: {}", String::from_utf8_lossy(&output.stderr));
        let printed = String::from_utf8_lossy(&output.stdout);
        let samples: BTreeMap<String, Vec<f64>> = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
        for (case, values) in samples {
            let unit = if case == "bytes" { Unit::Bytes } else { Unit::Seconds };
            values.into_iter().for_each(|value| _ = results.add(&format!("Agno {case}, {name}"), unit, value));
        }
    }
}
