//! What a sandbox can reach. All of it is on loopback, or in a container that the test made.

use std::sync::{Arc, OnceLock};

use cairn_tests::git::GitServer;
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::{Client, Setup, Turn, docker};
use cairn_tests::web::{Authority, WebServer, reply};

/// The test's servers are on the coordinator's loopback, which the sandbox would otherwise take for its own.
const ALWAYS_PROXY: &str = "unset NO_PROXY no_proxy";
const WHEEL: &str = "greeting-1.0-py3-none-any.whl";

/// A Docker network, removed on drop. It must outlive the rig whose containers join it.
struct Network(String);

impl Network {
    async fn create(name: String, options: &[&str]) -> Self {
        docker::run(&[&["network", "create"], options, &[&name]].concat()).await;
        Self(name)
    }

    /// One that leads nowhere but to its other containers.
    async fn internal() -> Self {
        Self::create(format!("cairn-test-{}", uuid::Uuid::new_v4().simple()), &["--internal"]).await
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = std::process::Command::new("docker").args(["network", "rm", &self.0]).output();
    }
}

fn refusals(turn: &Turn) -> Vec<String> {
    let refusal = |kind: &Kind| match kind {
        Kind::HostRefused(refusal) => Some(format!("{}:{}", refusal.host, refusal.port)),
        _ => None,
    };
    turn.kinds().filter_map(refusal).collect()
}

#[tokio::test]
async fn pip_git_and_curl_reach_allowed_hosts_and_no_others() {
    let (authority, wheel) = (Authority::generate(), Arc::new(OnceLock::<Vec<u8>>::new()));
    let built = wheel.clone();
    let index = WebServer::start_with(Some(&authority), move |visit| {
        std::future::ready(match &*visit.target {
            "/simple/greeting/" => {
                reply(200, &[("content-type", "text/html")], format!("<a href='/{WHEEL}'>{WHEEL}</a>"))
            }
            _ => reply(200, &[], built.get().unwrap().clone()),
        })
    });
    let index = index.await;
    let plain = WebServer::start(|visit| reply(200, &[], visit.body.clone())).await;
    let unlisted = WebServer::start(|_| reply(200, &[], "")).await;
    let git = GitServer::start(None, Some(&authority)).await;
    git.create("tool.git").await;
    git.commit("tool.git", "trunk", "readme", "cloned\n").await;
    let settings = format!(
        "[agents.shell]\nallow_private_hosts = ['{}', '{}', '{}']\nenv.AUTHORITY = '''{}'''\n[agents.closed]\nharness = 'shell'",
        index.address, plain.address, git.web.address, authority.pem
    );
    let rig = Setup::default().config(&settings).start().await;

    let pack = format!(
        "mkdir greeting-1.0.dist-info && echo 'print(\"installed\")' > greeting.py && cd *-info && touch RECORD &&
         printf 'Metadata-Version: 2.1\\nName: greeting\\nVersion: 1.0\\n' > METADATA &&
         printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' > WHEEL && cd .. &&
         python3 -m zipfile -c {WHEEL} greeting.py *-info && rm -r greeting.py *-info"
    );
    rig.shell("s", &pack).await;
    wheel.set(rig.read("s", WHEEL).await.unwrap()).unwrap();

    let (index, plain, tool, forbidden) = (index.url(), plain.url(), git.url("tool.git"), unlisted.url());
    let script = format!(
        r#"set -e; {ALWAYS_PROXY}; echo "$AUTHORITY" > /tmp/ca
        python3 $(echo /usr/share/python-wheels/pip-*.whl)/pip --disable-pip-version-check install --quiet \
            --cert /tmp/ca --index-url {index}/simple --target packages greeting
        PYTHONPATH=packages python3 -m greeting
        GIT_SSL_CAINFO=/tmp/ca git clone --quiet {tool} && cat tool/readme
        curl -sS --cacert /tmp/ca {index}/{WHEEL} | cmp - {WHEEL}
        head -c 4M /dev/urandom > /tmp/large && curl -sS --data-binary @/tmp/large {plain} | cmp - /tmp/large
        curl -sS --parallel --parallel-immediate --parallel-max 100 -d x '{plain}/[1-100]' 2>/dev/null | wc -c
        curl -s -o /dev/null -w '%{{http_code}}\n' {forbidden}
        curl -s --noproxy '*' {plain} || echo no way round"#
    );
    let turn = rig.turn("shell", "s", &script).await.completed();
    assert_eq!(turn.text().trim(), "installed\ncloned\n100\n403\nno way round");
    assert_eq!(refusals(&turn), [unlisted.address.to_string()]);

    let refused =
        rig.cli(&["run", "--agent", "closed", &format!("{ALWAYS_PROXY}; curl -s {forbidden} >/dev/null")]).await;
    let printed = String::from_utf8_lossy(&refused.stderr);
    assert!(printed.contains(&format!("allow_private_hosts = [\"{}\"]", unlisted.address)), "{printed}");
    assert!(unlisted.visits().is_empty());
    rig.finish().await;
}

#[tokio::test]
async fn both_harnesses_can_use_web_fetch_once_it_is_turned_on() {
    let (authority, unlisted) = (Authority::generate(), WebServer::start(|_| reply(200, &[], "")).await);
    let elsewhere = unlisted.url();
    let site = WebServer::start_with(Some(&authority), move |visit| {
        std::future::ready(match &*visit.target {
            "/away" => reply(302, &[("location", &elsewhere)], ""),
            _ => reply(200, &[("content-type", "text/html")], "<h1>Tides</h1><p>High at <b>noon</b>"),
        })
    });
    let site = site.await;
    let impostor = WebServer::start_with(Some(&Authority::generate()), async |_| reply(200, &[], "")).await;
    let rig = Setup::default()
        .config("agents.claude.web_fetch = true\nagents.codex.web_fetch = true\nagents.without.harness = 'claude'")
        .every_agent(&format!("allow_private_hosts = ['{}', '{}']", site.address, impostor.address))
        .env("SSL_CERT_FILE", authority.file().to_str().unwrap())
        .start()
        .await;

    rig.turn("without", "without", "hello").await.completed();
    assert!(!rig.model.requests()[0].body.to_string().contains("mcp__cairn__web_fetch"));
    let claude = |url: &str| format!(r#"TOOL: mcp__cairn__web_fetch {{"url": "{url}"}}"#);
    let codex = |url: &str| format!(r#"TOOL: exec "text(await tools.mcp__cairn__web_fetch({{url: '{url}'}}))""#);
    for (agent, call) in [("claude", &claude as &dyn Fn(&str) -> String), ("codex", &codex)] {
        let calls = [site.url(), format!("{}/away", site.url()), impostor.url()].map(|url| call(&url));
        let turn = rig.turn(agent, agent, &calls.join("\n")).await.completed();
        for expected in ["# Tides", "High at noon", "is at a private address", "invalid peer certificate"] {
            assert!(turn.text().contains(expected), "{agent}: {}", turn.text());
        }
        assert_eq!(refusals(&turn), [unlisted.address.to_string()]);
    }
    assert!(unlisted.visits().is_empty() && impostor.visits().is_empty());
    rig.finish().await;
}

/// Whether one of the agent's sandboxes gets an answer from a server in another.
async fn neighbours_meet(client: &Client, agent: &str) -> bool {
    let serve = "address=$(hostname -i); python3 -m http.server 8000 &>/dev/null &
        for _ in $(seq 600); do curl -so /dev/null $address:8000 && echo $address ready && wait; sleep 0.1; done";
    let mut server = client.begin(agent, &format!("{agent}-server"), serve).await;
    let Kind::Text(text) = server.until(|kind| matches!(kind, Kind::Text(_))).await else { unreachable!() };
    let address: std::net::IpAddr = text.delta.split(' ').next().unwrap().parse().unwrap();
    let visit = format!("curl -so /dev/null --connect-timeout 2 {address}:8000; echo $?");
    let status = client.turn(agent, &format!("{agent}-visitor"), &visit).await.completed().text();
    client.cancel(&server.run).await;
    match status.trim() {
        "0" => true,
        "7" | "28" => false,
        other => panic!("curl failed for another reason: {other}"),
    }
}

#[tokio::test]
async fn sandboxes_on_the_isolated_bridge_cannot_reach_each_other() {
    let subnet = format!("10.231.{}.0/28", rand::random::<u8>());
    let name = format!("cairn-isolated-{}", subnet.replace('/', "-"));
    let (impostor, named) = (Network::create(name.clone(), &["--subnet", &subnet]).await, Network::internal().await);
    let _made_by_cairn = Network(name.clone());
    let host = docker::run(&["network", "inspect", "--format", "{{.Id}}", "host"]).await;
    let mut setup = Setup::default().config(&format!("docker.isolated_subnet = '{subnet}'"));
    for (agent, network) in
        [("apart", "isolated"), ("together", &named.0), ("absent", "cairn-test-absent"), ("host", &host)]
    {
        setup = setup.config(&format!("[agents.{agent}]\nharness = 'shell'\nnetwork = '{network}'"));
    }
    let rig = setup.start().await;

    assert!(
        rig.turn("apart", "s", "true").await.failed("sandbox_insecure").contains("lets containers reach each other")
    );
    assert!(rig.turn("host", "s", "true").await.failed("sandbox_insecure").contains("the host's own"));
    assert!(rig.turn("absent", "s", "true").await.failed("provider_refused").contains("docker network create"));
    drop(impostor);

    assert_eq!(tokio::join!(neighbours_meet(&rig, "apart"), neighbours_meet(&rig, "together")), (false, true));
    assert_eq!(
        docker::run(&["network", "inspect", "--format", "{{(index .IPAM.Config 0).Subnet}}", &name]).await,
        subnet
    );
    rig.finish().await;
}

#[tokio::test]
async fn a_direct_model_is_called_with_the_agents_own_credentials() {
    let network = Network::internal().await;
    let mut rig = Setup::default().without_env("ANTHROPIC_API_KEY").start().await;
    rig.model.require_key("the-agents-own");
    // The proxy stands in for the route to Bedrock, and adds nothing to what it carries.
    let (url, address) = (rig.model.url(), rig.model.url().replace("http://", ""));
    let settings = format!(
        "[agents.claude]\ndirect_model = true\nnetwork = '{}'\nallow_private_hosts = ['{address}']\n\
         env_from = ['ANTHROPIC_AUTH_TOKEN']\nenv = {{ ANTHROPIC_BASE_URL = '{url}', NO_PROXY = '', no_proxy = '' }}",
        network.0
    );
    rig.restart_with(|setup| setup.config(&settings).env("ANTHROPIC_AUTH_TOKEN", "the-agents-own")).await;
    assert_eq!(rig.turn("claude", "s", "SAY: direct").await.completed().text(), "direct");
    rig.finish().await;
}
