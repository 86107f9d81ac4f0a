//! The `web_fetch` tool, as an MCP client sees it.

use cairn_tests::web::{Reply, Visit, reply, reply_in_pieces};
use serde_json::{Value, json};

use super::*;

const HTML: (&str, &str) = ("content-type", "text/html; charset=utf-8");
const MCP_HEADERS: [(&str, &str); 3] =
    [("host", "127.0.0.1"), ("accept", "application/json, text/event-stream"), ("content-type", "application/json")];
const PAGE: &str = "<!doctype html><title>Guide</title><style>p > a { color: red }</style>\
    <script>if (a < b) document.write('<p>hidden</p>')</script><h2>Caf&eacute; &amp; tea</h2>\
    <p>Read   the\n<a href='../next?x=1'>next <b>page</b></a>.<svg><svg></svg><text>drawn</text></svg>\
    <ul><li><p>one</p><li>two</ul><pre>a\n  b</pre><table><tr><th>k<th>v<tr><td>1<td>2</table>";
/// The content type, the body, and the text that they mean.
const ENCODED: [(&str, &[u8], &str); 9] = [
    ("text/plain; charset=ISO-8859-1", b"caf\xe9", "café"),
    ("text/plain; charset=\"windows-1252\"", b"\x93\x805\x94", "“€5”"),
    ("text/html;charset=Shift_JIS", b"<meta charset=utf-8>\x93\xfa\x96\x7b", "日本"),
    ("text/html", b"<META name=a><META CHARSET='koi8-r'>\xc4\xc1", "да"),
    ("text/html", b"<meta http-equiv=content-type content=\"text/html; charset=gbk\"/>\xd6\xd0", "中"),
    ("text/html", b"<meta charset=utf-16>caf\xc3\xa9", "café"),
    ("text/plain", b"<meta charset=gbk>caf\xc3\xa9", "<meta charset=gbk>café"),
    ("text/plain; charset=latin1", b"\xff\xfeh\0\xe9\0", "hé"),
    ("text/plain; charset=unheard-of", b"caf\xc3\xa9", "café"),
];

fn site(visit: &Visit) -> Reply {
    match visit.target.split_once("?to=").unwrap_or((&visit.target, "")) {
        ("/docs/guide/", _) => reply(200, &[HTML], PAGE),
        ("/go", to) => reply(302, &[("location", to)], ""),
        ("/loop", _) => reply(307, &[("location", "/loop")], ""),
        ("/long", _) => reply(200, &[("content-type", "text/plain")], "é".repeat(30_000) + "<the end>"),
        ("/encoded", case) => {
            let (content_type, body, _) = ENCODED[case.parse::<usize>().unwrap()];
            reply(200, &[("content-type", content_type)], body)
        }
        ("/picture", _) => reply(200, &[("content-type", "image/png")], &b"\x89PNG"[..]),
        ("/deep", _) => reply(200, &[HTML], "<b>".repeat(100_000) + "bottom"),
        ("/endless", _) => reply_in_pieces(futures::stream::repeat_with(|| Ok("x".repeat(65_536).into()))),
        ("/stalled", _) => reply_in_pieces(futures::stream::pending()),
        _ => reply(404, &[HTML], "<h1>Not here</h1>"),
    }
}

async fn start() -> (Sandbox, Arc<FakeNetwork>, WebServer) {
    let server = WebServer::start(site).await;
    let names: &[(_, &[_])] =
        &[("a.docs.org", &[PUBLIC]), ("b.docs.org", &[PUBLIC]), ("inside.docs.org", &["10.0.0.1"])];
    let network = FakeNetwork::new(&server, names);
    let config = "[agents.a]\nharness = 'codex'\nweb_fetch = true\nallow_hosts = ['*.docs.org']";
    (Setup::new(config, &[("OPENAI_API_KEY", "unused")], network.clone()).sandbox(None).unwrap(), network, server)
}

/// Sends a message with the headers that MCP requires. Returns the status and the body.
async fn post(sandbox: &Sandbox, message: impl Into<Bytes>) -> (u16, String) {
    read(sandbox.send("POST /mcp", &MCP_HEADERS, message).await).await
}

async fn call(sandbox: &Sandbox, method: &str, params: Value) -> Value {
    let request = json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params });
    let reply: Value = serde_json::from_str(&post(sandbox, request.to_string()).await.1).unwrap();
    assert_eq!(reply["id"], 7);
    reply
}

async fn fetch_from(sandbox: &Sandbox, url: &str, offset: usize) -> Result<String, String> {
    let params = json!({ "name": "web_fetch", "arguments": { "url": url, "offset": offset } });
    let result = &call(sandbox, "tools/call", params).await["result"];
    let text = result["content"][0]["text"].as_str().unwrap().to_owned();
    if result["isError"] == true { Err(text) } else { Ok(text) }
}

async fn fetch(sandbox: &Sandbox, path: &str) -> Result<String, String> {
    fetch_from(sandbox, &format!("http://a.docs.org{path}"), 0).await
}

#[tokio::test]
async fn it_speaks_mcp() {
    let (sandbox, _network, _server) = start().await;
    let client = json!({ "name": "test", "version": "1" });
    let params = json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
    let hello = call(&sandbox, "initialize", params).await;
    assert_eq!(hello["result"]["protocolVersion"], "2025-06-18");
    assert_eq!(post(&sandbox, r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#).await.0, 202);
    assert_eq!(call(&sandbox, "tools/list", json!({})).await["result"]["tools"][0]["name"], "web_fetch");
    assert_eq!(call(&sandbox, "resources/list", json!({})).await["error"]["code"], -32601);
    assert_eq!(call(&sandbox, "tools/call", json!({ "name": "other" })).await["error"]["code"], -32602);
    assert_eq!(call(&sandbox, "tools/call", json!({ "name": "web_fetch" })).await["result"]["isError"], true);
    assert!(post(&sandbox, "{").await.1.contains("-32700"));
    assert_eq!(sandbox.send("GET /mcp", &MCP_HEADERS, "").await.status(), 405);
}

#[tokio::test]
async fn pages_come_back_as_readable_text() {
    let (sandbox, _network, _server) = start().await;
    assert_eq!(
        fetch(&sandbox, "/go?to=//b.docs.org/docs/guide/").await.unwrap(),
        "http://b.docs.org/docs/guide/ (200 OK)\n\nGuide\n\n## Café & tea\n\n\
         Read the [next page](http://b.docs.org/docs/next?x=1).\n- one\n\n- two\n\na\n  b\n\nk | v\n1 | 2"
    );
    for (case, (_, _, text)) in ENCODED.iter().enumerate() {
        let answer = fetch(&sandbox, &format!("/encoded?to={case}")).await.unwrap();
        assert_eq!(answer.split_once("\n\n").unwrap().1, *text, "case {case}");
    }
    assert!(fetch(&sandbox, "/deep").await.unwrap().ends_with("\n\nbottom"));
    assert!(fetch(&sandbox, "/missing").await.unwrap_err().ends_with("(404 Not Found)\n\n# Not here"));
    assert!(fetch(&sandbox, "/picture").await.unwrap_err().contains("not plain text (image/png)"));
}

#[tokio::test]
async fn every_redirect_passes_the_guard() {
    let (sandbox, network, _server) = start().await;
    let cases = [
        ("http://other.org/", "not among the agent's allowed hosts"),
        ("http://inside.docs.org/", "private address"),
        ("http://0x7f.1/", "private address"),
        ("http://[::ffff:a9fe:a9fe]/", "link-local"),
        ("file:///etc/passwd", "only http:// and https://"),
        ("http://user:password@b.docs.org/", "credentials"),
    ];
    for (url, expected) in cases {
        for outcome in [fetch_from(&sandbox, url, 0).await, fetch(&sandbox, &format!("/go?to={url}")).await] {
            assert!(outcome.as_ref().is_err_and(|text| text.contains(expected)), "{url}: {outcome:?}");
        }
    }
    assert_eq!(network.dialled(), vec![format!("{PUBLIC}:80"); cases.len()]);
    let hosts: Vec<_> = sandbox.refusals().into_iter().map(|refusal| refusal.host).collect();
    assert_eq!(hosts, ["other.org", "inside.docs.org", "127.0.0.1", "[::ffff:a9fe:a9fe]"]);
}

#[tokio::test]
async fn size_and_redirects_are_limited() {
    let (sandbox, _network, _server) = start().await;
    assert!(fetch(&sandbox, "/long").await.unwrap().ends_with("é\n\n[There is more. Call again with offset 30000.]"));
    assert!(fetch_from(&sandbox, "http://a.docs.org/long", 30_000).await.unwrap().ends_with("\n\n<the end>"));
    let last = fetch_from(&sandbox, "http://a.docs.org/endless", (2 << 20) - 3).await.unwrap();
    assert!(last.ends_with("\n\nxxx\n\n[Only the first 2048 KiB were downloaded.]"), "{last}");
    assert_eq!(fetch(&sandbox, "/loop").await.unwrap_err(), "the page redirects more than 5 times");
}

#[tokio::test]
async fn neither_a_silent_site_nor_a_silent_sandbox_is_waited_for_without_end() {
    let (sandbox, _network, _server) = start().await;
    let (mut silent, outside) = tokio::io::duplex(1024);
    silent.write_all(b"POST /mcp HTTP/1.1\r\n").await.unwrap();
    let (outcome, ()) = tokio::join!(fetch(&sandbox, "/stalled"), soon(sandbox.route.clone().serve(outside)));
    assert_eq!(outcome.unwrap_err(), "the page did not arrive within 15 seconds");
}
