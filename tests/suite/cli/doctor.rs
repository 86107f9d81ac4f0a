//! `cairn doctor`.

use std::fs;

use cairn_tests::rig::image;
use rustix::process::Signal;
use tempfile::TempDir;

use super::{Finished, Launch, cairn};

async fn doctor(home: &TempDir, config: &str, keys: &[&str]) -> Finished {
    fs::write(home.path().join("cairn.toml"), config).unwrap();
    let mut command = cairn(home.path(), &["doctor", "--config", "cairn.toml", "--json"]);
    command.envs(keys.iter().map(|key| (key, "dummy-secret"))).finish().await
}

/// Each finding that is not `ok`, as `check status reason`.
fn troubles(report: &Finished) -> Vec<String> {
    assert!(!report.stdout.contains("dummy-secret"), "{report:#?}");
    let findings = report.json_lines().into_iter().filter(|finding| finding["status"] != "ok");
    findings.map(|it| ["check", "status", "reason"].map(|key| it[key].as_str().unwrap()).join(" ")).collect()
}

#[tokio::test]
async fn doctor_passes_a_sound_installation_and_names_each_fault() {
    let (home, image) = (TempDir::new().unwrap(), image().await);
    let agents = format!("default_agents = false\nagents.claude.image = '{image}'\nagents.codex.image = '{image}'\n");
    let both = ["ANTHROPIC_API_KEY", "OPENAI_API_KEY"];

    let sound = doctor(&home, &agents, &both).await.ok().printed("speaks protocol 1");
    let checks: Vec<_> = sound.json_lines().iter().map(|finding| finding["check"].clone()).collect();
    assert_eq!(checks, ["configuration", "docker", "image", "layers", "database", "store", "keys", "keys"]);
    assert_eq!(troubles(&sound), [""; 0]);

    // Looking does not tie the database to a store. The first start does.
    let elsewhere = format!("{agents}listen = '127.0.0.1:0'\nstore.url = 'elsewhere'");
    let one_key = doctor(&home, &elsewhere, &both[..1]).await.ok().printed("set OPENAI_API_KEY");
    assert_eq!(troubles(&one_key), ["keys warning model_key_missing"]);
    let mut server = cairn(home.path(), &["serve", "--config", "cairn.toml"]).launch();
    server.address().await;
    server.signal(Signal::TERM);
    server.finish().await.ok();

    let faulty = "default_agents = false\ntls = { certificate = 'no.pem', key = 'no.key' }\n\
                  agents.claude = { image = 'cairn-test:absent', env_from = ['NOT_SET'] }";
    let report = doctor(&home, faulty, &[]).await.exited(1).printed("cairn image build").printed("NOT_SET");
    let expected = [
        "configuration failed config_invalid",
        "image failed image_missing",
        "store failed store_mismatch",
        "keys failed model_key_missing",
        "keys failed config_invalid",
    ];
    assert_eq!(troubles(&report), expected);

    let nowhere = home.path().join("nowhere");
    let down = format!(
        "docker.host = 'unix://{0}'\ndatabase = 'postgres://cairn:dummy-secret@localhost/cairn?host={0}'\n\
         store.url = 'cairn.toml/store'",
        nowhere.display()
    );
    let expected = [
        "docker failed provider_unavailable",
        "database failed database_unavailable",
        "store failed store_unavailable",
    ];
    assert_eq!(troubles(&doctor(&home, &down, &both).await.exited(1)), expected);

    let misspelt = doctor(&home, "\nlaese = '1s'", &both).await.exited(1).printed("line 2");
    assert_eq!(troubles(&misspelt), ["configuration failed config_invalid"]);
    let text = cairn(home.path(), &["doctor", "--config", "cairn.toml"]).finish().await.exited(1);
    assert_eq!(text.row("failed")[1], "configuration");
}
