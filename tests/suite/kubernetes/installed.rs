//! `helm install`, with Postgres, MinIO, a git host and both real CLIs.

use std::path::Path;

use cairn_tests::git::{GitServer, clean};
use cairn_tests::kubernetes::{NODE_ADDRESS, PolicyEngine, chart, kubectl, load_image, render, run, sandbox_image};
use cairn_tests::model::ScriptedModel;
use cairn_tests::rig::{ANTHROPIC_KEY, OPENAI_KEY, Postgres, TOKEN, binary, docker};
use cairn_tests::s3::{self, Product, RealS3};
use cairn_tests::web::Authority;
use serde_json::{Value, json};

use super::chart::fullest_values;
use super::*;
use crate::harnesses::{CLIS, assert_has};

const APP: &str = "acme/app.git";

/// The tests' Debian stands in for the usual base, which cannot be pulled here.
async fn coordinator_image() -> String {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/coordinator-image.sh");
    let (base, candidate) = (docker::run(&["images", "--quiet", "cairn-base"]).await, "cairn-test:coordinator");
    let mut build = tokio::process::Command::new(script);
    let built = build.arg(binary("cairn")).args([candidate, base.lines().next().unwrap()]).output().await.unwrap();
    assert!(built.status.success(), "{built:?}");
    let tag = format!("{candidate}-{}", docker::run(&["images", "--quiet", candidate]).await);
    docker::run(&["tag", candidate, &tag]).await;
    load_image(&tag).await;
    tag
}

async fn helm(verb: &str, namespace: &str, values: &Value) {
    let chart = chart();
    let arguments =
        [verb, "cairn", chart.to_str().unwrap(), "--namespace", namespace, "--values=-", "--wait", "--timeout=4m"];
    if let Err(complaint) = run("helm", &arguments, &values.to_string()).await {
        panic!("{complaint}\n{:?}", run("kubectl", &["-n", namespace, "logs", "deployment/cairn"], "").await);
    }
}

#[tokio::test]
#[ignore = "needs the test node: make test-kubernetes"]
async fn two_replicas_run_the_daily_loop_and_a_rolling_upgrade_fails_no_turn() {
    let (authority, home) = (Authority::generate(), tempfile::tempdir().unwrap());
    let (postgres, minio, model, git) = tokio::join!(
        Postgres::start(),
        RealS3::start(Product::Minio),
        ScriptedModel::start(),
        GitServer::start(Some("git-token"), Some(&authority))
    );
    let (minio, from_pod) = (minio.unwrap(), |url: &str| url.replace("127.0.0.1", NODE_ADDRESS));
    git.create(APP).await;
    git.commit(APP, "trunk", "README", "first\n").await;

    let own = Namespace { name: format!("own-{:08x}", rand::random::<u32>()), engine: None };
    kubectl(&format!("create namespace {}", own.name)).await;
    kubectl(&format!("label namespace {} pod-security.kubernetes.io/enforce=restricted", own.name)).await;
    let keys = [
        ("CAIRN_TOKEN", TOKEN),
        ("ANTHROPIC_API_KEY", ANTHROPIC_KEY),
        ("OPENAI_API_KEY", OPENAI_KEY),
        ("GIT_TOKEN", "git-token"),
    ];
    let literals: String =
        keys.iter().chain(&s3::environment()).map(|(name, value)| format!(" --from-literal={name}={value}")).collect();
    own.kubectl(&format!("create secret generic keys{literals}")).await;
    own.kubectl(&format!("create configmap ca --from-file=ca.pem={}", authority.file().display())).await;
    let (url, repository) = (from_pod(&model.url()), from_pod(&git.url(APP)));
    let agent = |name| {
        format!(
            "[agents.{name}]\nask = ['Write']\nrepository = {{ url = '{repository}', token_env = 'GIT_TOKEN', write_token_env = 'GIT_TOKEN' }}\n"
        )
    };
    let mut values = json!({
        "image": coordinator_image().await,
        "sandboxes": { "image": sandbox_image().await },
        "database": from_pod(&postgres.url()),
        "store": { "url": minio.bucket.url(), "endpoint": from_pod(&minio.bucket.endpoint) },
        "secretName": "keys",
        "caConfigMapName": "ca",
        "drainSeconds": 2,
        "resources": { "requests": { "cpu": "50m" } },
        "config": format!("models.anthropic.base_url = '{url}'\nmodels.openai.base_url = '{url}/v1'\n{}", CLIS.map(agent).concat()),
    });
    helm("install", &own.name, &values).await;
    let name = format!("{}-cairn-sandboxes", own.name);
    let sandboxes = Namespace { engine: Some(PolicyEngine::start(&name).await), name };
    let replicas = own.pods("app.kubernetes.io/name=cairn").await;
    assert_eq!(replicas.len(), 2);
    assert_has(&own.kubectl("exec deployment/cairn -- cairn doctor").await, "whose pods are reached directly");

    let service = own.kubectl("get service cairn --output=jsonpath={.spec.clusterIP}").await;
    let sh = async |script: &str| {
        let path = format!("{}:{}", binary("cairn").parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = clean("timeout", home.path());
        shell.envs([("PATH", &*path), ("CAIRN_SERVER", &format!("http://{service}:7411")), ("CAIRN_TOKEN", TOKEN)]);
        let output = shell.env("HOME", home.path()).args(["240", "bash", "-exc", script]).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    assert_has(&sh("curl -sf $CAIRN_SERVER").await, "<title>Cairn");
    sh(&format!(
        "git clone -q {} app; git -C app remote set-url origin {repository}; echo draft >app/draft",
        git.folder(APP).display()
    ))
    .await;

    // Each CLI has a turn in the middle of a model's response, and another that waits for an approval.
    for agent in CLIS {
        sh(&format!(
            "cd app; cairn run --here -d -a {agent} -s {agent} --id {agent} $'RUN: echo ran >>README\\nSAY: Said in two halves, once.\\nHOLD: {agent}'
             cairn run -d -a {agent} -s {agent}-asks --id {agent}-asks 'WRITE: approved yes'"
        ))
        .await;
    }
    futures::future::join_all(CLIS.map(|agent| model.held(agent))).await;
    sh("until [ $(cairn requests --json | wc -l) = 2 ]; do sleep 0.5; done").await;
    let pods = sandboxes.pods("cairn.role=sandbox").await;
    assert_eq!(pods.len(), 4);
    values["env"] = json!({ "CAIRN_LOG": "info" });
    helm("upgrade", &own.name, &values).await;
    own.kubectl(&format!("wait --for=delete --timeout=2m pod/{}", replicas.join(" pod/"))).await;
    CLIS.iter().for_each(|agent| model.release(agent));
    sh("for request in $(cairn requests --json | jq -r .name); do cairn answer $request allow; done").await;
    for agent in CLIS {
        assert_has(&sh(&format!("cairn watch {agent}-asks; cairn cat {agent}-asks approved")).await, "\nyes\n");
        assert_eq!(
            sh(&format!("cairn watch {agent} >&2; cairn show {agent} --json | jq -r .answer")).await,
            "Said in two halves, once.\n"
        );
    }
    assert_eq!(sandboxes.pods("cairn.role=sandbox").await, pods);

    for agent in CLIS {
        let rest = format!(
            "cd app; git checkout -q README; cairn run -s {agent} 'RUN: echo {agent} >>README' >&2; cairn changes {agent} --summary
             cairn exec {agent} -- cat draft; cairn apply {agent} >&2; cat README; cairn publish {agent} >&2"
        );
        assert_eq!(sh(&rest).await, format!("M README\ndraft\nfirst\nran\n{agent}\n"));
        assert_eq!(git.git(APP, &["show", &format!("cairn/{agent}:README")]).await, format!("first\nran\n{agent}"));
    }
    sh("cairn check --read-data").await;

    // The API server also accepts all that this installation has left out.
    let mut fullest = fullest_values();
    fullest["sandboxes"]["namespace"] = json!(sandboxes.name);
    let rendered = render(&fullest, &["--namespace", &own.name]).await.unwrap();
    run("kubectl", &["apply", "--dry-run=server", "--filename=-"], &rendered).await.unwrap();
    run("helm", &["uninstall", "cairn", "--namespace", &own.name], "").await.unwrap();
    sandboxes.until_none("cairn.role").await;
}
