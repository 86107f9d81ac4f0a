//! The proxy, and the guard that keeps it from private addresses.

use cairn_shared::request::Answer;
use cairn_tests::web::{WebServer, reply};
use hyper_util::rt::TokioIo;

use super::*;

async fn start(settings: &str, names: &[(&'static str, &[&str])]) -> (Sandbox, Arc<FakeNetwork>, WebServer) {
    let server = WebServer::start(|visit| reply(200, &[], [b"got ", &visit.body[..]].concat())).await;
    let network = FakeNetwork::new(&server, names);
    let setup = Setup::new(&format!("[agents.a]\nharness = 'shell'\n{settings}"), &[], network.clone());
    (setup.sandbox(None).unwrap(), network, server)
}

/// The status of a `CONNECT`, which a plain request must share.
async fn status(sandbox: &Sandbox, authority: &str) -> u16 {
    let tunnel = sandbox.raw(&format!("CONNECT {authority} HTTP/1.1\r\n\r\n")).await;
    assert_eq!(sandbox.raw(&format!("GET http://{authority}/ HTTP/1.1\r\n\r\n")).await, tunnel, "{authority}");
    tunnel
}

#[tokio::test]
async fn an_allowed_host_is_reached_by_tunnel_and_by_plain_request() {
    let (sandbox, network, server) = start("allow_hosts = ['example.org']", &[("example.org", &[PUBLIC])]).await;

    let granted = sandbox.send("CONNECT example.org:443", &[], "").await;
    let tunnel = TokioIo::new(hyper::upgrade::on(granted).await.unwrap());
    let large = "x".repeat(3 << 20);
    assert!(read(send_over(tunnel, "POST /in", &[], large.clone()).await).await == (200, format!("got {large}")));

    let headers =
        [("host", "internal"), ("proxy-authorization", "x"), ("connection", "x-hop"), ("x-hop", "1"), ("x-end", "2")];
    let plain = sandbox.send("POST http://example.org:8080/a?b=c", &headers, "body").await;
    assert_eq!(plain.headers()["connection"], "close");
    assert_eq!(read(plain).await, (200, "got body".to_owned()));
    let visit = server.visits().pop().unwrap();
    assert_eq!(visit.target, "/a?b=c");
    let seen = ["host", "proxy-authorization", "x-hop", "x-end"].map(|name| visit.header(name));
    assert_eq!(seen, [Some("example.org:8080"), None, None, Some("2")]);
    assert_eq!(network.dialled(), [format!("{PUBLIC}:443"), format!("{PUBLIC}:8080")]);
    assert_eq!(sandbox.notices(), []);
}

#[tokio::test]
async fn only_listed_names_are_even_looked_up() {
    let allowed = ["example.org", "a.wild.org", "b.a.wild.org", "ported.org", "xn--bcher-kva.org"];
    let settings = "allow_hosts = ['Example.org', '*.wild.org', 'ported.org:443', 'bücher.org']";
    let (sandbox, network, _server) = start(settings, &allowed.map(|name| (name, &[PUBLIC][..]))).await;

    for refused in ["a.example.org:443", "notexample.org:443", "example.org.evil.org:443", "wild.org:443"] {
        assert_eq!(status(&sandbox, refused).await, 403, "{refused}");
    }
    for refused in ["notwild.org:443", "ported.org:22", "example.org@evil.org:443", "93.184.216.34:443"] {
        assert_eq!(status(&sandbox, refused).await, 403, "{refused}");
    }
    assert_eq!((network.looked_up(), network.dialled()), (vec![], vec![]));
    for name in allowed.into_iter().chain(["EXAMPLE.ORG."]) {
        assert_eq!(status(&sandbox, &format!("{name}:443")).await, 200, "{name}");
    }
}

#[tokio::test]
async fn private_addresses_are_refused_however_they_are_spelt() {
    let (sandbox, network, _server) = start("allow_hosts = ['*']", &[]).await;
    let spellings = "127.0.0.1 127.9.9.9 127.1 2130706433 0x7f000001 0x7f.1 0177.0.0.1 017700000001 127.0.0.1. 0 0.0.0.0 \
        10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 100.127.255.255 169.254.169.254 0xa9fea9fe \
        168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 239.255.255.250 240.0.0.1 255.255.255.255 [::] [::1] \
        [0:0:0:0:0:0:0:1] [::ffff:127.0.0.1] [::ffff:7f00:1] [::FFFF:10.0.0.1] [::ffff:169.254.169.254] [::127.0.0.1] \
        [::ffff:0:10.0.0.1] [64:ff9b::10.0.0.1] [64:ff9b:1::1] [2002:7f00:1::] [2001::1] [2001:db8::1] [fc00::1] \
        [fd00:ec2::254] [fe80::1] [fec0::1] [ff02::1]";
    for host in spellings.split(' ') {
        assert_eq!(status(&sandbox, &format!("{host}:80")).await, 403, "{host}");
    }
    assert_eq!((network.looked_up(), network.dialled()), (vec![], vec![]));

    // Their neighbours are public.
    for host in ["172.15.255.255", "172.32.0.1", "100.63.255.255", "100.128.0.1", "169.253.0.1", "223.255.255.255"] {
        assert_eq!(status(&sandbox, &format!("{host}:80")).await, 200, "{host}");
    }
    assert_eq!(status(&sandbox, "[2606:4700::1]:80").await, 502);
    assert_eq!(network.dialled().last().unwrap(), "[2606:4700::1]:80");
}

#[tokio::test]
async fn a_name_is_resolved_once_and_every_address_is_checked() {
    let names: &[(_, &[_])] = &[
        ("inside.org", &["10.1.2.3"]),
        ("mixed.org", &[PUBLIC, "::ffff:192.168.0.1"]),
        ("empty.org", &[]),
        ("fickle.org", &[PUBLIC]),
        ("fickle.org", &["127.0.0.1"]),
        ("both.org", &["2606:4700::1", PUBLIC]),
    ];
    let (sandbox, network, _server) = start("allow_hosts = ['*']", names).await;

    assert_eq!(sandbox.ask("GET http://fickle.org/", "").await.0, 200);
    assert_eq!(network.looked_up(), ["fickle.org"]);
    for name in ["fickle.org", "inside.org", "mixed.org", "empty.org", "unknown.org"] {
        assert_eq!(status(&sandbox, &format!("{name}:80")).await, 403, "{name}");
    }
    assert_eq!(network.dialled(), [format!("{PUBLIC}:80")]);
    assert_eq!(sandbox.refusals().pop().unwrap().message, "unknown.org does not resolve");

    // An address without a route does not hide the next one.
    assert_eq!(status(&sandbox, "both.org:80").await, 200);
}

#[tokio::test]
async fn an_operator_can_allow_one_private_host() {
    let names: &[(_, &[_])] =
        &[("mirror.corp", &["10.0.0.5"]), ("alias.corp", &["10.0.0.5"]), ("cloud.corp", &["169.254.169.254"])];
    let settings = "allow_hosts = ['*']\nallow_private_hosts = ['mirror.corp:8080', '192.168.0.9', 'cloud.corp']";
    let (sandbox, _network, _server) = start(settings, names).await;
    for (authority, expected) in [
        ("mirror.corp:8080", 200),
        ("192.168.0.9:5432", 200),
        ("mirror.corp:22", 403),
        ("alias.corp:8080", 403),
        ("10.0.0.5:8080", 403),
        ("cloud.corp:80", 403),
    ] {
        assert_eq!(status(&sandbox, authority).await, expected, "{authority}");
    }
}

#[tokio::test]
async fn a_refusal_names_the_host_and_a_line_that_allows_it() {
    let names: &[(_, &[_])] = &[("pypi.example", &[PUBLIC]), ("old.example", &[PUBLIC]), ("localhost", &["127.0.0.1"])];
    for (settings, authority, line) in [
        ("", "pypi.example:443", r#"allow_hosts = ["pypi.example"]"#),
        ("allow_hosts = ['old.example']", "pypi.example:443", r#"allow_hosts = ["old.example", "pypi.example"]"#),
        ("", "10.0.0.5:8080", r#"allow_private_hosts = ["10.0.0.5:8080"]"#),
        ("", "localhost:3000", r#"allow_private_hosts = ["localhost:3000"]"#),
    ] {
        let (sandbox, _network, _server) = start(settings, names).await;
        let (code, text) = sandbox.ask(&format!("GET http://{authority}/"), "").await;
        assert!(code == 403 && text.contains(line), "{text}");
        assert_eq!(status(&sandbox, authority).await, 403);
        let [refusal] = &sandbox.refusals()[..] else { panic!("three attempts should make one event") };
        assert_eq!((format!("{}:{}", refusal.host, refusal.port), &*refusal.remedy), (authority.to_owned(), line));

        let (mended, _network, _server) = start(line, names).await;
        assert_eq!(status(&mended, authority).await, 200);
    }
}

#[tokio::test]
async fn a_sandbox_cannot_flood_its_run_or_send_a_huge_head() {
    let (sandbox, _network, _server) = start("", &[]).await;
    for number in 0..300 {
        assert_eq!(sandbox.raw(&format!("CONNECT host{number}.example:443 HTTP/1.1\r\n\r\n")).await, 403);
    }
    let notices = sandbox.notices();
    assert!(matches!(&notices[100..], [Notice::Status(text)] if text.contains("no more will be listed")));

    assert_eq!(sandbox.raw(&format!("GET / HTTP/1.1\r\nx: {}\r\n\r\n", "x".repeat(1 << 20))).await, 431);
    assert_eq!(sandbox.raw("\x16\x03\x01 this is not HTTP\r\n\r\n").await, 400);
    assert_eq!(sandbox.raw("GET ftp://example.org/ HTTP/1.1\r\n\r\n").await, 400);
    assert_eq!(sandbox.raw("CONNECT a$b'c:443 HTTP/1.1\r\n\r\n").await, 400);
}

#[test]
fn a_bad_entry_is_named_at_start_up() {
    for (public, private, key) in [
        ("https://example.org", "a", "allow_hosts"),
        ("example.org/path", "a", "allow_hosts"),
        ("*example.org", "a", "allow_hosts"),
        ("a.*.org", "a", "allow_hosts"),
        ("example.org:99999", "a", "allow_hosts"),
        ("", "a", "allow_hosts"),
        ("*", "*", "allow_private_hosts"),
        ("*:443", "*.corp", "allow_private_hosts"),
        ("::1", "10.0.0.0/8", "allow_private_hosts"),
    ] {
        let hosts = format!("allow_hosts = ['{public}']\nallow_private_hosts = ['{private}']");
        let config = format!("data_dir = '/unused'\n[agents.shell]\n{hosts}");
        let message = Config::parse(&config, Path::new("/")).unwrap_err().message;
        let culprit = if key == "allow_hosts" { public } else { private };
        assert!(
            message.contains(&format!("agents.shell.{key} ")) && message.contains(&format!("{culprit:?}")),
            "{message}"
        );
    }
}

#[tokio::test]
async fn a_person_can_allow_a_public_host_and_never_a_private_one() {
    let names: &[(_, &[_])] = &[("wanted.org", &[PUBLIC]), ("unwanted.org", &[PUBLIC]), ("inside.org", &["10.1.2.3"])];
    let (sandbox, network, _server) = start("ask_hosts = true", names).await;
    let (mut questions, asked) = (sandbox.route.host_questions(), Arc::new(Mutex::new(Vec::new())));
    let noted = asked.clone();
    tokio::spawn(async move {
        while let Some(question) = questions.recv().await {
            noted.lock().unwrap().push(question.host.clone());
            let answer = if question.host == "unwanted.org" { Answer::Deny(String::new()) } else { Answer::Allow };
            question.reply.send(answer).unwrap();
        }
    });
    for private in ["10.0.0.1", "169.254.169.254", "[::1]", "localhost", "db", "metadata.google.internal"] {
        assert_eq!(status(&sandbox, &format!("{private}:80")).await, 403, "{private}");
    }
    assert!(asked.lock().unwrap().is_empty());
    assert_eq!(status(&sandbox, "unwanted.org:443").await, 403);
    assert!(network.looked_up().is_empty());
    assert_eq!(status(&sandbox, "inside.org:443").await, 403);
    assert!(network.dialled().is_empty());
    assert_eq!(status(&sandbox, "wanted.org:443").await, 200);
}
