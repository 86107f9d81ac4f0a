//! Sessions that start from a private repository, in sandboxes with no network.

use cairn_tests::git::GitServer;
use cairn_tests::rig::v1::{Attachment, Repository, Submission};
use cairn_tests::rig::{Setup, reason, submission};
use cairn_tests::web::{Authority, dead_end};

const TOKEN: &str = "ghp_repository0123456789";
const APP: &str = "acme/app.git";

fn choosing(agent: &str, session: &str, prompt: &str, [url, branch, commit]: [&str; 3]) -> Submission {
    let repository = Repository { url: url.to_owned(), branch: branch.to_owned(), commit: commit.to_owned() };
    Submission { repository: Some(repository), ..submission(agent, session, prompt) }
}

#[tokio::test]
async fn a_session_keeps_its_pin_and_its_work_whatever_the_remote_does() {
    let authority = Authority::generate();
    let server = GitServer::start(Some(TOKEN), Some(&authority)).await;
    server.create(APP).await;
    server.commit(APP, "trunk", "readme", "first").await;
    let commit = server.commit(APP, "trunk", "readme", "second").await;
    let url = server.url("acme/app");
    let rig = Setup::default()
        .config(&format!("agents.shell.repository.url = '{url}/'\n[agents.plain]\nharness = 'shell'"))
        .envs([("GITHUB_READ_TOKEN", TOKEN), ("SSL_CERT_FILE", authority.file().to_str().unwrap())])
        .start()
        .await;

    let script = "cat readme; echo; git branch --show-current; git rev-list --count HEAD; git status --short
        echo mine > mine && git add mine && git commit -qm 'My work' && echo edited > readme";
    let attachments = vec![Attachment { filename: "notes.txt".to_owned(), content: "notes".into() }];
    let first = rig.take(Submission { attachments, ..submission("shell", "s", script) }).await.completed();
    assert_eq!(first.text().trim(), "second\ntrunk\n1");
    let pin = Some(Repository { url, branch: "trunk".to_owned(), commit: commit.clone() });
    assert_eq!((&first.checkpoint().repository, &rig.session("s").await.repository), (&pin, &pin));
    assert!(rig.cli_ok(&["ls", "s", ".git"]).await.contains("HEAD"));

    let moved = server.commit(APP, "trunk", "readme", "third").await;
    server.set_down(true);
    let look = "git log -1 --format=%s; git rev-parse HEAD~; git status --short";
    let work = format!("My work\n{commit}\n M readme");
    assert_eq!(rig.shell("s", look).await, work);
    rig.stop("s").await;
    assert_eq!(rig.shell("s", look).await, work);
    server.set_down(false);

    let fetched =
        rig.shell("s", "git fetch -q && git rev-parse origin/trunk; git push origin HEAD:mine 2>&1; true").await;
    assert!(fetched.starts_with(&moved) && fetched.contains("cannot push"), "{fetched}");
    assert_eq!(server.git(APP, &["branch", "--format=%(refname:short)"]).await, "trunk");
    for contradiction in [["", "other", ""], ["", "", &moved], [&server.url("acme/other"), "", ""]] {
        assert_eq!(reason(rig.submit(choosing("shell", "s", "true", contradiction)).await), "repository_pinned");
    }

    // The fork has the pin, but its agent was never given the repository, and so has no use of the token.
    rig.cli_ok(&["fork", "s", "copy", "--agent", "plain"]).await;
    let forked = rig.turn("plain", "copy", &format!("{look}; git fetch 2>&1; true")).await.completed();
    assert!(forked.text().starts_with(&work) && forked.text().contains("repository_not_allowed"), "{}", forked.text());
    assert_eq!((&forked.checkpoint().repository, &rig.session("s").await.repository), (&pin, &pin));

    rig.shell("s", "git commit -qam 'More work' && echo new > new").await;
    let difference = rig.cli_ok(&["diff", "s@1", "s"]).await;
    assert!(difference.contains("new") && !difference.contains(".git/"), "{difference}");
    rig.finish().await;
}

#[tokio::test]
async fn a_session_may_choose_its_branch_commit_or_url() {
    let server = GitServer::start(Some(TOKEN), None).await;
    for name in [APP, "acme/lib"] {
        server.create(name).await;
    }
    let old = server.commit(APP, "trunk", "readme", "old").await;
    server.commit(APP, "trunk", "readme", "new").await;
    server.commit(APP, "side/line", "readme", "side").await;
    server.commit("acme/lib", "trunk", "readme", "library").await;
    let (url, others) = (server.url(APP), server.url("acme/*"));
    let repository = format!("{{ url = '{url}', allow_urls = ['{others}'], token_env = 'MINE', depth = 0 }}");
    let rig =
        Setup::default().config(&format!("agents.shell.repository = {repository}")).env("MINE", TOKEN).start().await;

    let look = "echo $(cat readme) $(git rev-list --count HEAD) $(git branch --show-current)";
    for (option, value, expected) in [
        ("--branch", "side/line", "side 3 side/line"),
        ("--commit", &old, "old 1"),
        // This server knows the repository only without `.git`.
        ("--repository", &server.url("acme/lib.git"), "library 1 trunk"),
    ] {
        assert_eq!(rig.cli_ok(&["run", "--agent", "shell", option, value, look]).await.trim(), expected);
    }
    let visits = server.web.visits().len();
    let foreign = choosing("shell", "foreign", "true", [&server.url("acme/../secret"), "", ""]);
    assert_eq!(reason(rig.submit(foreign).await), "repository_not_allowed");
    assert_eq!(server.web.visits().len(), visits);
    rig.finish().await;
}

#[tokio::test]
async fn a_repository_that_cannot_be_had_calls_no_model_and_leaves_no_pin() {
    let (server, picky) = (GitServer::start(Some(TOKEN), None).await, GitServer::start(Some("other"), None).await);
    let (_socket, nobody) = dead_end();
    server.create(APP).await;
    server.commit(APP, "trunk", "readme", "text").await;
    let not_a_commit = server.git(APP, &["rev-parse", "trunk:readme"]).await;
    let (denied, unreachable) = (picky.url(APP), format!("http://{nobody}/app"));
    let repository = format!("{{ url = '{}', allow_urls = ['{denied}', '{unreachable}'] }}", server.url(APP));
    let setup = Setup::default().config(&format!("agents.claude.repository = {repository}"));
    let rig = setup.env("GITHUB_READ_TOKEN", TOKEN).start().await;

    let mut seen = String::new();
    for (choice, reason, advice) in [
        (["", "absent", ""], "branch_not_found", "such as trunk"),
        (["", "", &"1".repeat(40)], "commit_not_found", "has no commit 1111"),
        (["", "", &not_a_commit], "commit_not_found", "has no commit"),
        ([&denied, "", ""], "repository_denied", "set GITHUB_READ_TOKEN"),
        ([&unreachable, "", ""], "repository_unreachable", "cannot reach"),
    ] {
        let turn = rig.take(choosing("claude", "s", "hello", choice)).await;
        assert!(turn.failed(reason).contains(advice), "{:?}", turn.run.error);
        assert_eq!(rig.session("s").await.repository, None);
        seen += &format!("{turn:?}");
    }
    assert!(rig.model.requests().is_empty());
    seen += &rig.logs();
    assert!(!seen.contains(TOKEN) && !seen.contains(&GitServer::credentials(TOKEN)));

    assert!(rig.turn("claude", "s", "RUN: cat readme").await.completed().text().contains("text"));
    rig.finish().await;
}

#[tokio::test]
async fn a_sandbox_has_what_programs_expect_and_its_own_no_proxy_keeps_loopback() {
    let server = GitServer::start(None, None).await;
    server.create(APP).await;
    server.commit(APP, "trunk", "readme", "text").await;
    let settings = format!("repository.url = '{}'\nenv.NO_PROXY = '.corp.example'", server.url(APP));
    let rig = Setup::default().every_agent(&settings).start().await;
    let look = r#"set -e; git fetch -q; echo $no_proxy; id -un; wc -c </etc/machine-id; TZ=Asia/Tokyo date -d @0 +%H
        python3 -c 'import socket as s; print(s.gethostbyname(s.gethostname()), s.getservbyname("https"))'
        command -v pdftoppm pdfinfo git-lfs less patch unzip xz file | wc -l
        echo $NODE_USE_ENV_PROXY ${YARN_HTTPS_PROXY%:*} ${JAVA_TOOL_OPTIONS%% *}"#;
    let expected = "127.0.0.1,localhost,::1,sandbox,.corp.example\nagent\n33\n09\n127.0.0.1 443\n8\n1 http://127.0.0.1 -Dhttp.proxyHost=127.0.0.1";
    assert_eq!(rig.shell("s", look).await, expected);

    let page = r"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]>>endobj\ntrailer<</Root 1 0 R>>";
    let read =
        format!("RUN: printf %b '{page}' >a.pdf\nTOOL: Read {{\"file_path\": \"/workspace/a.pdf\", \"pages\": \"1\"}}");
    let turn = rig.turn("claude", "pdf", &read).await.completed();
    assert!(!crate::harnesses::tool_results(&turn)[1].is_error, "{turn:?}");
    rig.finish().await;
}
