//! Other people's infrastructure: container engines, poolers, grants, private authorities and proxies.

use std::fs;
use std::net::SocketAddr;

use cairn_tests::agentcore::Emulator;
use cairn_tests::git::GitServer;
use cairn_tests::relay::{PROXIED_HOST, Relay};
use cairn_tests::rig::{Rig, Setup, image};
use cairn_tests::s3::{self, Product, RealS3};
use cairn_tests::web::{Authority, WebServer, reply};
use serde_json::json;
use sqlx::Executor;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpStream, UnixListener};

use crate::harnesses::{assert_has, assert_lacks};

fn address_of(url: &str) -> SocketAddr {
    url.rsplit('/').next().unwrap().parse().unwrap()
}

/// All that the command prints.
async fn printed(command: &mut tokio::process::Command) -> String {
    let output = command.output().await.unwrap();
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

#[tokio::test]
async fn the_server_and_image_build_find_the_daemon_by_one_rule() {
    let rig = Rig::start().await;
    let [of_context, of_variable, configured] =
        ["context", "variable", "configured"].map(|name| rig.folder().join(name).display().to_string());
    for arguments in
        [&["create", "rootless", "--docker", &format!("host=unix://{of_context}")][..], &["use", "rootless"]]
    {
        let mut command = rig.command_of("docker".as_ref(), &[&["context"], arguments].concat());
        assert!(command.output().await.unwrap().status.success());
    }
    let file = rig.folder().join("other.toml");
    for (variable, setting, socket) in [
        (None, String::new(), &of_context),
        (Some(&of_variable), String::new(), &of_variable),
        (Some(&of_variable), format!("docker.host = 'unix://{configured}'"), &configured),
    ] {
        fs::write(&file, setting).unwrap();
        for arguments in [&["doctor"][..], &["image", "build"]] {
            let mut command = rig.command(arguments);
            command.env("CAIRN_CONFIG", &file).envs(variable.map(|path| ("DOCKER_HOST", format!("unix://{path}"))));
            assert_has(&printed(&mut command).await, socket);
        }
    }
    rig.finish().await;
}

/// Neither engine can run here, so a stand-in describes itself as each does.
#[tokio::test]
async fn an_engine_that_cannot_confine_a_sandbox_is_named_with_the_cause() {
    let rootless = json!({ "ServerVersion": "26.1.5", "SecurityOptions": ["name=rootless"], "CpuCfsQuota": false });
    let snap = json!({ "ServerVersion": "28.1.1", "DockerRootDir": "/var/snap/docker/common/var-lib-docker" });
    for (info, reason, words) in [
        (rootless, "sandbox_insecure", ["rootless Docker 26.1.5 has no cpu controller", "Delegate=cpu"]),
        (snap, "provider_refused", ["Snap's Docker 28.1.1", "no-new-privileges"]),
    ] {
        let created = std::sync::Mutex::new(json!({}));
        let engine = WebServer::start(move |visit| {
            let (path, mut created) = (visit.target.split('?').next().unwrap(), created.lock().unwrap());
            let (status, answer) = match path.rsplit('/').next().unwrap() {
                "version" => (200, json!({ "ApiVersion": "1.45" })),
                "info" => (200, info.clone()),
                "create" => {
                    *created = serde_json::from_slice(&visit.body).unwrap();
                    (201, json!({ "Id": "a", "Warnings": [] }))
                }
                "start" => (500, json!({ "message": "exec /usr/local/bin/cairn-supervisor: operation not permitted" })),
                "json" if path.contains("/images/") => (200, json!({ "Id": "sha256:a" })),
                "json" if path.contains("/cairn-") => (
                    200,
                    json!({ "Config": *created, "HostConfig": created["HostConfig"], "State": { "Status": "created" } }),
                ),
                _ => (404, json!({ "message": "absent" })),
            };
            reply(status, &[], answer.to_string())
        });
        let (engine, folder) = (engine.await, tempfile::tempdir().unwrap());
        let (socket, address) = (folder.path().join("socket"), engine.address);
        let listener = UnixListener::bind(&socket).unwrap();
        let _relay = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                tokio::spawn(
                    async move { copy_bidirectional(&mut client, &mut TcpStream::connect(address).await?).await },
                );
            }
        }));
        let rig = Setup::default().config(&format!("docker.host = 'unix://{}'", socket.display())).start().await;
        let turn = rig.turn("shell", "s", "true").await;
        let report = printed(&mut rig.command(&["doctor", "--config", rig.config_file.to_str().unwrap()])).await;
        words
            .iter()
            .for_each(|words| [turn.failed(reason), &report].into_iter().for_each(|text| assert_has(text, words)));
        rig.finish().await;
    }
}

#[tokio::test]
async fn pgbouncer_works_in_session_mode_and_is_refused_by_name_in_transaction_mode() {
    let mut rig = Setup::postgres().start().await;
    let postgres = rig.postgres.as_ref().unwrap();
    let (session, transaction) = (postgres.pooler("session").await, postgres.pooler("transaction").await);
    let refusal =
        rig.try_replica(&rig.setup.clone().config(&format!("database = '{}'", transaction.url))).await.err().unwrap();
    assert!(refusal.contains("pool_mode to session") && refusal.contains("config_invalid"), "{refusal}");
    rig.restart_with(|setup| setup.config(&format!("database = '{}'", session.url))).await;
    rig.shell("s", "echo pooled >file").await;
    assert_eq!(rig.add_replica().await.shell("s", "cat file").await, "pooled");
    rig.finish().await;
}

#[tokio::test]
async fn a_missing_grant_is_spelt_out_and_a_held_migration_lock_is_logged() {
    let rig = Setup::postgres().start().await;
    let (postgres, store) = (rig.postgres.as_ref().unwrap(), rig.folder().join("other-store"));
    let mut database = postgres.connect().await;
    let start_afresh = "CREATE ROLE limited LOGIN; GRANT ALL ON DATABASE postgres TO limited; CREATE SCHEMA own;
                        GRANT USAGE ON SCHEMA own TO limited; ALTER ROLE limited SET search_path = own";
    database.execute(start_afresh).await.unwrap();
    let limited = postgres.url().replace("cairn@", "limited@");
    let setup = rig.setup.clone().config(&format!("database = '{limited}'\nstore.url = '{}'", store.display()));
    let refusal = rig.try_replica(&setup).await.err().unwrap();
    assert!(
        refusal.contains("GRANT CREATE, USAGE ON SCHEMA public TO") && refusal.contains("config_invalid"),
        "{refusal}"
    );

    // A migration's lock is on the CRC-32 of the database's name, times this.
    let mut name = flate2::Crc::new();
    name.update(b"postgres");
    database.execute("GRANT CREATE ON SCHEMA own TO limited").await.unwrap();
    sqlx::query("SELECT pg_advisory_lock($1)")
        .bind(0x3d32_ad9e * i64::from(name.sum()))
        .execute(&mut database)
        .await
        .unwrap();
    let release = async {
        rig.until_logged("waiting for a lock", 1).await;
        drop(database);
    };
    let (started, ()) = tokio::join!(rig.try_replica(&setup), release);
    started.unwrap().terminate().await;
    rig.finish_despite_faults();
}

#[tokio::test]
async fn an_added_authority_is_trusted_beside_the_hosts_and_an_unknown_one_fails_at_once() {
    let (public, private, unknown) = (Authority::generate(), Authority::generate(), Authority::generate());
    let (minio, mut rig) = (RealS3::start(Product::Minio).await.unwrap(), Rig::start().await);
    let store = Relay::with_tls(&private, address_of(&minio.bucket.endpoint)).await;
    let model = address_of(&rig.model.url());
    let (trusted, untrusted) = (Relay::with_tls(&public, model).await, Relay::with_tls(&unknown, model).await);
    let git = GitServer::start(None, Some(&unknown)).await;
    let (file, data) = (rig.folder().join("ca.pem"), rig.folder().join("other-data"));
    let config = format!(
        "data_dir = '{}'\nmodels.anthropic.base_url = 'https://{}'\nmodels.openai.base_url = 'https://{}/v1'\nagents.shell.repository.url = '{}'",
        data.display(),
        trusted.address,
        untrusted.address,
        git.url("acme/app")
    );
    let bucket = minio.bucket.toml().replace(&minio.bucket.endpoint, &format!("https://{}", store.address));
    let setup = rig.setup.clone().config(&config).config(&bucket).envs(s3::environment());
    let setup = setup.env("SSL_CERT_FILE", public.file().to_str().unwrap());
    assert_has(&rig.try_replica(&setup).await.err().unwrap(), "add its certificate authority with ca_certificates");
    let setup = setup.config(&format!("ca_certificates = '{}'", file.display()));
    fs::write(&file, "not a certificate").unwrap();
    assert_has(&rig.try_replica(&setup).await.err().unwrap(), "ca.pem: it has none");

    // As an editor on Windows saves it.
    fs::write(&file, format!("\u{feff}{}", private.pem.replace('\n', "\r\n"))).unwrap();
    rig.restart_with(|_| setup).await;
    rig.deployment = rig.logged("deployment").unwrap();
    rig.turn("claude", "claude", "Hello").await.completed();
    for (agent, reason) in [("codex", "model_unavailable"), ("shell", "repository_unreachable")] {
        let turn = rig.turn(agent, agent, "true").await;
        assert_has(turn.failed(reason), "ca_certificates");
        assert_lacks(&turn.statuses().concat(), "trying again");
    }
    rig.finish().await;
}

#[tokio::test]
async fn s3_and_agentcore_are_reached_through_the_hosts_proxy() {
    let (authority, (proxy, heads)) = (Authority::generate(), Relay::proxy().await);
    let (minio, emulator) =
        (RealS3::start(Product::Minio).await.unwrap(), Emulator::start(image().await).await.unwrap());
    let store = Relay::with_tls(&authority, address_of(&minio.bucket.endpoint)).await;
    let runtime = Relay::with_tls(&authority, address_of(&emulator.config().endpoint.unwrap())).await;
    let [store_url, runtime_url] =
        [&store, &runtime].map(|relay| format!("https://{PROXIED_HOST}:{}", relay.address.port()));
    let setup =
        emulator.host(Setup::default()).config(&minio.bucket.toml().replace(&minio.bucket.endpoint, &store_url));
    let setup = setup
        .config(&format!("agentcore.endpoint = '{runtime_url}'\nca_certificates = '{}'", authority.file().display()));
    let rig = setup.env("HTTPS_PROXY", &format!("http://user:secret@{}", proxy.address)).start().await;
    assert_eq!(rig.shell("s", "echo proxied | tee file").await, "proxied");
    let heads = heads.lock().unwrap().clone();
    assert!(!heads.is_empty() && heads.iter().all(|head| head.contains("Basic dXNlcjpzZWNyZXQ=")), "{heads:?}");
    rig.finish().await;
}
