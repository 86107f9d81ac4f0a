//! The model routes.

use std::sync::atomic::{AtomicUsize, Ordering};

use cairn_shared::Reason;
use cairn_tests::web::{Reply, dead_end, reply, reply_in_pieces};
use tokio_stream::wrappers::ReceiverStream;

use super::*;

const KEY: &str = "sk-canary-0123456789";
const KEYS: &[(&str, &str)] = &[("ANTHROPIC_API_KEY", KEY), ("OPENAI_API_KEY", KEY)];
const MESSAGES: &str = "POST /anthropic/v1/messages?beta=true";

fn setup(agent: &str, url: &str, retry_for: &str, secrets: &[(&str, &str)]) -> Setup {
    let config = format!(
        "models.anthropic = {{ base_url = '{url}', retry_for = '{retry_for}' }}\n\
         models.openai = {{ base_url = '{url}/v1/?version=2', retry_for = '{retry_for}' }}\n[agents.a]\n{agent}"
    );
    Setup::new(&config, secrets, Arc::default())
}

fn claude(server: &WebServer) -> Sandbox {
    setup("harness = 'claude'", &server.url(), "1m", KEYS).sandbox(None).unwrap()
}

/// Answers the nth request with `answer(n)`.
async fn upstream(answer: impl Fn(usize) -> Reply + Send + Sync + 'static) -> WebServer {
    let count = AtomicUsize::new(0);
    WebServer::start(move |_| answer(count.fetch_add(1, Ordering::SeqCst))).await
}

/// An upstream whose one answer is whatever the test sends it.
async fn streaming() -> (WebServer, mpsc::Sender<io::Result<Bytes>>) {
    let (sender, pieces) = mpsc::channel(1);
    let pieces = Mutex::new(Some(ReceiverStream::new(pieces)));
    (upstream(move |_| reply_in_pieces(pieces.lock().unwrap().take().unwrap())).await, sender)
}

fn fatal(sandbox: &Sandbox) -> Failure {
    match sandbox.notices().pop() {
        Some(Notice::Fatal(failure)) => failure,
        other => panic!("expected a fatal notice, got {other:?}"),
    }
}

#[tokio::test]
async fn the_real_credential_replaces_whatever_the_sandbox_sends() {
    let server = upstream(|_| reply(200, &[("request-id", "r1")], "answer")).await;
    let (padded, bearer) = (format!(" {KEY}\n"), format!("Bearer {KEY}"));
    let oauth: &[_] = &[("ANTHROPIC_API_KEY", ""), ("CLAUDE_CODE_OAUTH_TOKEN", KEY)];
    for (harness, secrets, request, target, expected) in [
        (
            "claude",
            &[("ANTHROPIC_API_KEY", &*padded)][..],
            MESSAGES,
            "/v1/messages?beta=true",
            [Some(KEY), None, Some("a,b")],
        ),
        ("claude", oauth, MESSAGES, "/v1/messages?beta=true", [None, Some(&*bearer), Some("a,b,oauth-2025-04-20")]),
        ("codex", KEYS, "POST /openai/responses", "/v1/responses?version=2", [None, Some(&*bearer), Some("a,b")]),
    ] {
        let sandbox = setup(&format!("harness = '{harness}'"), &server.url(), "1m", secrets).sandbox(None).unwrap();
        let own = ["x-api-key", "authorization", "cookie", "host", "openai-organization", "anthropic-workspace-id"]
            .map(|name| (name, "planted"));
        let headers = [&own[..], &[("anthropic-beta", "a,b"), ("anthropic-version", "2023-06-01")]].concat();
        let response = sandbox.send(request, &headers, "question").await;
        assert_eq!([&response.headers()["connection"], &response.headers()["request-id"]], ["close", "r1"]);
        assert_eq!(read(response).await, (200, "answer".to_owned()));

        let visit = server.visits().pop().unwrap();
        assert_eq!((&*visit.target, &visit.body[..]), (target, &b"question"[..]));
        assert_eq!(["x-api-key", "authorization", "anthropic-beta"].map(|name| visit.header(name)), expected);
        assert_eq!(visit.header("anthropic-version"), Some("2023-06-01"));
        assert!(visit.headers.values().all(|value| value != "planted"), "{:?}", visit.headers);
    }
}

#[tokio::test]
async fn only_the_inference_paths_of_the_runs_own_harness_are_served() {
    let server = upstream(|_| reply(200, &[], "")).await;
    let inference = [
        MESSAGES,
        "POST /anthropic/v1/messages/count_tokens",
        "POST /openai/responses",
        "POST /openai/responses/compact",
    ];
    let others = [
        "GET /anthropic/v1/messages",
        "POST /anthropic/v1/messages/batches",
        "POST /anthropic/v1/messages/../files",
        "POST /anthropic/v1/messages/%2e%2e/files",
        "POST /anthropic//v1/messages",
        "GET /openai/responses/resp_1",
        "POST /openai/files",
        "POST /mcp",
        "GET /git/info/refs?service=git-upload-pack",
    ];
    for (agent, served) in [
        ("harness = 'claude'", &inference[..2]),
        ("harness = 'codex'", &inference[2..]),
        ("harness = 'shell'", &[]),
        ("harness = 'claude'\ndirect_model = true\nnetwork = 'isolated'", &[]),
    ] {
        let sandbox = setup(agent, &server.url(), "1m", KEYS).sandbox(None).unwrap();
        for request in inference.iter().chain(&others) {
            let expected = if served.contains(request) { 200 } else { 404 };
            assert_eq!(sandbox.ask(request, "").await.0, expected, "{agent}: {request}");
        }
    }
    assert_eq!(server.visits().len(), 4);
}

#[tokio::test]
async fn a_missing_key_names_its_variable() {
    for (harness, variables) in
        [("claude", "ANTHROPIC_API_KEY or CLAUDE_CODE_OAUTH_TOKEN"), ("codex", "OPENAI_API_KEY")]
    {
        let setup = setup(&format!("harness = '{harness}'"), "http://127.0.0.1:1", "1m", &[("OPENAI_API_KEY", " ")]);
        let failure = setup.sandbox(None).err().unwrap();
        assert!(failure.reason == Reason::ModelKeyMissing && failure.message.contains(variables), "{failure}");
    }
    assert!(setup("harness = 'shell'", "http://127.0.0.1:1", "1m", &[]).sandbox(None).is_ok());
}

#[tokio::test]
async fn each_piece_is_passed_on_at_once_and_a_cut_answer_looks_cut() {
    let (server, pieces) = streaming().await;
    let mut answer = claude(&server).send(MESSAGES, &[], "").await.into_body();
    for piece in ["one", "two"] {
        pieces.send(Ok(piece.into())).await.unwrap();
        assert_eq!(soon(answer.frame()).await.unwrap().unwrap().into_data().unwrap(), piece);
    }
    pieces.send(Err(io::ErrorKind::ConnectionReset.into())).await.unwrap();
    assert!(soon(answer.frame()).await.unwrap().is_err());
    assert_eq!(server.visits().len(), 1);
}

#[tokio::test]
async fn dropping_a_sandboxs_connection_closes_the_one_to_the_model() {
    let (server, pieces) = streaming().await;
    let (inside, outside) = tokio::io::duplex(1024);
    let serving = tokio::spawn(claude(&server).route.serve(outside));
    let _answer = send_over(inside, MESSAGES, &[], "").await;
    serving.abort();
    soon(pieces.closed()).await;
}

#[tokio::test]
async fn passing_errors_are_retried_on_one_pooled_connection() {
    let server = upstream(|number| match number {
        0 => reply(429, &[("retry-after", "1")], r#"{"error":{"message":"slow down"}}"#),
        1 => reply(529, &[], "overloaded"),
        _ => reply(200, &[], "at last"),
    })
    .await;
    let sandbox = claude(&server);
    let started = std::time::Instant::now();
    assert_eq!(sandbox.ask(MESSAGES, "question").await, (200, "at last".to_owned()));
    assert!(started.elapsed() > Duration::from_secs(1));
    let [Notice::Status(first), Notice::Status(second)] = &sandbox.notices()[..] else { panic!("expected two") };
    assert!(first.ends_with("answered 429 (slow down); trying again in 1.0s"), "{first}");
    assert!(second.contains("answered 529"), "{second}");
    let visits: Vec<_> = server.visits().into_iter().map(|visit| (visit.connection, visit.body)).collect();
    assert_eq!(visits, vec![(0, Bytes::from("question")); 3]);
}

#[tokio::test]
async fn an_outage_that_outlasts_retry_for_fails_the_run() {
    let (server, (_socket, nobody)) = (upstream(|_| reply(500, &[], "")).await, dead_end());
    for (url, cause) in [(server.url(), "answered 500"), (format!("http://{nobody}"), "could not be reached")] {
        let sandbox = setup("harness = 'claude'", &url, "600ms", KEYS).sandbox(None).unwrap();
        assert_eq!(sandbox.ask(MESSAGES, "").await.0, 400);
        let notices = sandbox.notices();
        let [Notice::Status(_), .., Notice::Fatal(failure)] = &notices[..] else { panic!("{notices:?}") };
        assert_eq!(failure.reason, Reason::ModelUnavailable);
        assert!(failure.message.contains(cause) && failure.message.contains("models.anthropic.retry_for"), "{failure}");
    }
}

#[tokio::test]
async fn what_no_retry_can_mend_fails_the_run_at_once_and_never_shows_the_key() {
    let elsewhere = upstream(|_| reply(200, &[], "")).await;
    let quoting = format!(r#"{{"error":{{"message":"bad key {KEY}"}}}}"#);
    let no_credit = r#"{"error":{"code":"insufficient_quota"}}"#.to_owned();
    for (status, header, body, reason, advice) in [
        (401, ("x-key", KEY.to_owned()), quoting.clone(), Reason::ModelKeyRejected, "set ANTHROPIC_API_KEY"),
        (403, ("x-key", KEY.to_owned()), quoting.clone(), Reason::ModelKeyRejected, "bad key [redacted]"),
        (307, ("location", elsewhere.url()), quoting.clone(), Reason::ModelError, "models.anthropic.base_url"),
        (429, ("retry-after", "7200".to_owned()), quoting.clone(), Reason::ModelUnavailable, "a wait of 2h"),
        (503, ("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT".to_owned()), quoting, Reason::ModelUnavailable, "years"),
        (429, ("x-key", KEY.to_owned()), no_credit, Reason::ModelUnavailable, "add credit"),
    ] {
        let server = upstream(move |_| reply(status, &[(header.0, &header.1)], body.clone())).await;
        let sandbox = claude(&server);
        let response = sandbox.send(MESSAGES, &[], "").await;
        // The notice is there before the harness has read anything of the error.
        let failure = fatal(&sandbox);
        assert!(failure.reason == reason && failure.message.contains(advice), "{status}: {failure}");
        let seen = format!("{failure} {:?}", response.headers()) + &read(response).await.1;
        assert!(!seen.contains(KEY), "{seen}");
        assert_eq!(server.visits().len(), 1);
    }
    assert!(elsewhere.visits().is_empty());
}

#[tokio::test]
async fn other_errors_are_the_harnesss_to_handle() {
    let server = upstream(|number| reply([400, 501][number], &[("x-key", KEY)], format!("too long for {KEY}"))).await;
    let sandbox = claude(&server);
    let response = sandbox.send(MESSAGES, &[], "").await;
    assert!(!response.headers().contains_key("x-key"));
    assert_eq!(read(response).await, (400, "too long for [redacted]".to_owned()));
    assert_eq!(sandbox.ask("POST /anthropic/v1/messages/count_tokens", "").await.0, 502);
    assert_eq!(sandbox.notices(), []);
}

#[tokio::test]
async fn request_bodies_share_one_bounded_budget() {
    let server = upstream(|_| reply(200, &[], "")).await;
    let setup = setup("harness = 'claude'", &server.url(), "1m", KEYS);
    let (greedy, neighbour) = (setup.sandbox(None).unwrap(), setup.sandbox(None).unwrap());
    let head = |bytes: u64| format!("{MESSAGES} HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: {bytes}\r\n\r\n");
    assert_eq!(greedy.raw(&head((64 << 20) + 1)).await, 413);
    assert_eq!(greedy.raw(&head(1 << 60)).await, 413);

    // The gateway asks for a body only once it has room for it.
    let mut hog = BufReader::new(greedy.connect());
    hog.write_all(head(64 << 20).as_bytes()).await.unwrap();
    assert!(soon(hog.fill_buf()).await.unwrap().starts_with(b"HTTP/1.1 100"));
    let mut waiting = std::pin::pin!(greedy.ask(MESSAGES, "second"));
    tokio::select! {
        biased;
        answer = &mut waiting => panic!("it was served beyond the budget: {answer:?}"),
        _ = async { [neighbour.ask(MESSAGES, "n").await, neighbour.ask(MESSAGES, "n").await] } => {}
    }
    drop(hog);
    assert_eq!(waiting.await.0, 200);
    assert_eq!(server.visits().into_iter().map(|visit| visit.body).collect::<Vec<_>>(), ["n", "n", "second"]);
}

#[tokio::test]
async fn each_server_gets_its_own_key_in_its_own_way() {
    let server = upstream(|_| reply(200, &[], "")).await;
    let (url, v1) = (server.url(), format!("{}/v1", server.url()));
    let own =
        |api, more| format!("agents.a.model_server = 'own'\n[models.own]\napi = '{api}'\nbase_url = '{url}'\n{more}");
    let bearer = [("authorization", Some("Bearer own-key")), ("x-api-key", None)];
    for (harness, config, variable, expected) in [
        ("claude", own("anthropic", "api_key_env = 'OWN'\nauth = 'bearer'"), None, bearer),
        ("claude", own("anthropic", "auth = 'none'"), None, [("authorization", None), ("x-api-key", None)]),
        (
            "codex",
            own("openai", "api_key_env = 'OWN'\nauth = 'api-key'"),
            None,
            [("api-key", Some("own-key")), ("authorization", None)],
        ),
        (
            "claude",
            own(
                "anthropic",
                "api_key_env = 'OWN'\nheaders = { anthropic-workspace-id = 'ours', anthropic-beta = 'b' }",
            ),
            None,
            [("anthropic-workspace-id", Some("ours")), ("anthropic-beta", Some("a,b"))],
        ),
        ("claude", String::new(), Some(("ANTHROPIC_BASE_URL", &*url)), bearer),
        ("codex", "models.openai.api_key_env = 'OWN'".to_owned(), Some(("OPENAI_BASE_URL", &*v1)), bearer),
    ] {
        let keys = [("OWN", "own-key"), ("ANTHROPIC_AUTH_TOKEN", "own-key"), ("OPENAI_API_KEY", KEY)];
        let secrets: Vec<_> = keys.into_iter().chain(variable).collect();
        let setup = Setup::new(&format!("agents.a.harness = '{harness}'\n{config}"), &secrets, Arc::default());
        // Checked before anything is sent, so that a fault here cannot reach the maker.
        assert_eq!(setup.gateway.model_server(setup.access.model_server.as_ref().unwrap()).unwrap().origin(), url);
        let request = if harness == "claude" { MESSAGES } else { "POST /openai/responses" };
        let planted = [("anthropic-workspace-id", "planted"), ("anthropic-beta", "a")];
        assert_eq!(setup.sandbox(None).unwrap().send(request, &planted, "").await.status(), 200);
        let visit = server.visits().pop().unwrap();
        assert_eq!(expected.map(|(name, _)| (name, visit.header(name))), expected, "{config}");
    }
    let for_a_gateway = Setup::new("agents.a.harness = 'claude'", &[("ANTHROPIC_AUTH_TOKEN", KEY)], Arc::default());
    assert!(for_a_gateway.sandbox(None).is_err(), "a gateway's key would go to the maker");
}

#[tokio::test]
async fn a_bill_or_a_missing_right_is_named_at_once() {
    let spent = r#""You have reached your API usage limits","details":{"error_code":"enforced_spend_limit_reached"}"#;
    for (status, error, reason, advice) in [
        (
            400,
            r#""Your credit balance is too low to access the Anthropic API.""#,
            Reason::ModelUnavailable,
            "add credit",
        ),
        (402, r#""There is an issue with your payment""#, Reason::ModelUnavailable, "mend its billing"),
        (429, spent, Reason::ModelUnavailable, "its own limit on spending"),
        (
            400,
            r#""You have reached your specified workspace API usage limits.""#,
            Reason::ModelUnavailable,
            "raise that",
        ),
        (
            429,
            r#""","type":"insufficient_quota","code":"project_spend_limit_exceeded""#,
            Reason::ModelUnavailable,
            "raise that",
        ),
        (
            401,
            r#""Missing scopes: api.responses.write.""#,
            Reason::ModelKeyRejected,
            "api.responses.write.); ANTHROPIC_API_KEY is valid",
        ),
        (
            403,
            r#""Project does not have access to model `dear`""#,
            Reason::ModelKeyRejected,
            "may not use the model dear",
        ),
    ] {
        let server = upstream(move |_| reply(status, &[], format!(r#"{{"error":{{"message":{error}}}}}"#))).await;
        let sandbox = claude(&server);
        sandbox.ask(MESSAGES, r#"{"model":"dear"}"#).await;
        let failure = fatal(&sandbox);
        assert!(failure.reason == reason && failure.message.contains(advice), "{status}: {failure}");
        assert_eq!((server.visits().len(), sandbox.charged().await), (1, vec![None]));
    }
}

#[tokio::test]
async fn a_harness_that_hangs_up_and_asks_again_does_not_restart_retry_for() {
    let server = upstream(|_| reply(503, &[], "")).await;
    let sandbox = setup("harness = 'claude'", &server.url(), "2s", KEYS).sandbox(None).unwrap();
    // Each request is given up at its first retry, long before `retry_for` is over.
    let failure = soon(async {
        loop {
            let (inside, outside) = tokio::io::duplex(1024);
            let serving = tokio::spawn(sandbox.route.clone().serve(outside));
            let asking = tokio::spawn(send_over(inside, MESSAGES, &[], ""));
            let notice = cairn_tests::rig::eventually("a notice", async || sandbox.notices().pop()).await;
            asking.abort();
            serving.abort();
            if let Notice::Fatal(failure) = notice {
                return failure;
            }
        }
    });
    assert_eq!(failure.await.reason, Reason::ModelUnavailable);
}
