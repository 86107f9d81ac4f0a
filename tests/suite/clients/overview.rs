//! `SearchSessions`, which the console's lists are made of.

use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, GATE, Setup, reason};

/// Every match, read in small pages.
async fn search(client: &Client, text: &str, family_of: &str) -> Vec<SessionOverview> {
    let mut request =
        SearchSessionsRequest { text: text.into(), family_of: family_of.into(), page_size: 2, ..Default::default() };
    let mut found = Vec::new();
    loop {
        let page = client.overview().search_sessions(request.clone()).await.unwrap().into_inner();
        found.extend(page.sessions);
        if page.next_page_token.is_empty() {
            return found;
        }
        request.page_token = page.next_page_token;
    }
}

async fn names(client: &Client, text: &str, family_of: &str) -> String {
    let found = search(client, text, family_of).await.into_iter().map(|it| it.session.unwrap());
    found.map(|it| it.name.replace("sessions", &it.owner)).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn working_sessions_come_first_and_a_search_shows_only_what_the_caller_may_see() {
    for setup in Setup::each_database() {
        let rig = setup.start().await;
        let (ann, bob) = (rig.as_user("ann").await, rig.as_user("bob").await);
        let mut busy = ann.begin("shell", "busy", &format!("echo begun; {GATE}")).await;
        busy.until_text("begun").await;
        let queued = ann.begin("shell", "busy", "true").await;
        ann.shell("old", "echo 100% Mended >file").await;
        ann.shell("old", "cat file; echo twice").await;
        ann.fork("old", "fork_1").await.unwrap();
        for session in ["shared", "private"] {
            bob.shell(session, "true").await;
        }
        bob.fork("shared", "secret-fork").await.unwrap();
        bob.share("shared", "ann", false).await;

        assert_eq!(names(&ann, "", "").await, "ann/busy bob/shared ann/fork_1 ann/old");
        let (runs, changes): (Vec<_>, Vec<_>) =
            search(&ann, "", "").await.into_iter().map(|it| (it.run, it.unpublished_changes)).unzip();
        assert_eq!(changes, [false, false, false, true]);
        assert_eq!(runs[0].as_ref().unwrap().name, busy.run.name);
        assert_eq!((&runs[2], &*runs[3].as_ref().unwrap().answer), (&None, "100% Mended"));
        for (text, expected) in [("BUS", "ann/busy"), ("_", "ann/fork_1"), ("private", ""), ("\\", ""), ("' OR 1", "")]
        {
            assert_eq!(names(&ann, text, "").await, expected, "{text}");
        }
        assert!(names(&ann, "% mended", "").await.ends_with("ann/old"));
        assert_eq!(names(&ann, "", "fork_1").await, "ann/fork_1 ann/old");
        assert_eq!(names(&ann.naming("bob"), "", "shared").await, "bob/shared");

        let refusal = async |request| reason(ann.overview().search_sessions(request).await);
        for text in ["x".repeat(201), "\0".to_owned()] {
            assert_eq!(refusal(SearchSessionsRequest { text, ..Default::default() }).await, "invalid_argument");
        }
        let hidden = SearchSessionsRequest { family_of: "private".into(), ..Default::default() };
        assert_eq!(refusal(hidden).await, "session_not_found");
        ann.cancel(&queued.run).await;
        ann.cancel(&busy.run).await;
        rig.finish().await;
    }
}
