//! The people of the chaos run. Each has one session, and makes every call on any replica, as often as it takes.
//!
//! The model: a session's files and transcript have exactly its completed and recovered runs, in order. A command that
//! needs approval has run only if it was allowed, and a steer is heard once. A visit is kept if it said so, and never
//! twice. A fork and a push have the files that the session had.

use cairn_shared::Failure;
use cairn_tests::rig::v1::event::Kind;
use cairn_tests::rig::v1::publish_service_client::PublishServiceClient;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, eventually, submission, visit_of};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{APP, LEASE, SESSIONS, Scene};
use crate::replicas::reason_of;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Intent {
    Finish,
    Fail,
    FailAndRecover,
    Interrupt,
    DenyHost,
    FinishAndVisit,
    FinishAndFork,
    FinishAsGuest,
    /// The two for an agent with a repository and a service.
    FinishAndPublish,
    CallService,
    /// The two for Codex. Each also has a steer.
    Allow,
    Deny,
}

pub struct Person<'a> {
    scene: &'a Scene,
    number: usize,
    session: String,
    random: StdRng,
    /// The lines that the file `log` must have, and those that the transcript must.
    logged: Vec<String>,
    transcribed: Vec<String>,
    /// The turns that runs made.
    turns: usize,
    /// Each visit, and whether it said that it was kept.
    visits: Vec<(String, bool)>,
    /// What happened, for the summary.
    pub deeds: Vec<String>,
}

impl<'a> Person<'a> {
    pub fn new(scene: &'a Scene, number: usize, seed: u64) -> Self {
        let (session, random) = (format!("s{number}"), StdRng::seed_from_u64(seed ^ (number as u64 + 1) << 32));
        let (logged, transcribed, turns, visits, deeds) = Default::default();
        Self { scene, number, session, random, logged, transcribed, turns, visits, deeds }
    }

    fn agent(&self) -> &'static str {
        match self.number {
            0 => "codex-asks",
            1..=3 => "prepared",
            4..SESSIONS => "shell",
            _ => "pod",
        }
    }

    pub async fn work(mut self) -> Self {
        use self::Intent::*;
        let common = [Finish, Fail, FailAndRecover, Interrupt, DenyHost, FinishAndVisit, FinishAndFork, FinishAsGuest];
        let intents = match self.agent() {
            "codex-asks" => vec![Allow, Deny],
            "prepared" => [&[FinishAndFork, FinishAndPublish, CallService][..], &common].concat(),
            _ => common.to_vec(),
        };
        for round in (0..).take_while(|_| !self.scene.is_over.get()) {
            // Between them, people have every intent in their first two rounds.
            let index = match round {
                0 => self.number.saturating_sub(if self.agent() == "shell" { 4 } else { 1 }),
                1 => self.number,
                _ => self.random.random_range(0..intents.len()),
            };
            let (intent, mark) = (intents[index % intents.len()], format!("mark-{}-{round}-", self.number));
            let crashes_before = self.scene.crashes.get();
            let (run, text) = self.follow(intent, &mark).await;
            self.deeds.push(format!("{intent:?}: {:?} {}", run.state(), reason_of(&run)).trim_end().to_owned());
            let is_explained = match reason_of(&run) {
                "sandbox_evicted" => self.agent() == "pod",
                // A pod starts slowly enough for a fault to meet each of a run's four attempts.
                "sandbox_unreachable" => self.agent() == "pod" && run.attempts >= 4,
                "replica_crashed" => self.agent() == "pod" && self.scene.crashes.get() - crashes_before >= 4,
                reason => ["", "sandbox_lost", "script_failed"].contains(&reason),
            };
            assert!(is_explained, "{run:?}");
            if run.state() == RunState::Completed {
                self.deeds.push(format!("completed by {}", self.agent()));
                match intent {
                    Allow | Deny => assert_eq!(run.answer.matches(&format!("PS: {mark}")).count(), 1, "{}", run.answer),
                    _ => {
                        assert_eq!(
                            (&*text, run.stop_reason() == StopReason::Interrupted),
                            ("ran\n", intent == Interrupt)
                        )
                    }
                }
                self.scene.completed.set(self.scene.completed.get() + 1);
                self.add_turn(&mark, intent != Deny, true);
            }
            if let (FailAndRecover, Some(salvage)) = (intent, &run.salvage) {
                match self.insist(async |client| client.recover(&run).await).await {
                    Ok(_) => {
                        self.add_turn(&mark, true, salvage.has_conversation);
                        self.scene.recoveries.update(|count| count + 1);
                    }
                    // A visit that was given up on can still be kept, by a replica that was frozen.
                    Err(reason) => {
                        assert!(reason == "head_moved" && self.visits.iter().any(|(_, is_kept)| !is_kept), "{reason}")
                    }
                }
            }
            match intent {
                _ if self.turns == 0 => {}
                FinishAndVisit => self.visit(&mark).await,
                FinishAndFork => self.fork(&mark).await,
                FinishAndPublish => self.publish().await,
                _ => {}
            }
        }
        self
    }

    fn add_turn(&mut self, mark: &str, is_logged: bool, is_transcribed: bool) {
        self.logged.extend(is_logged.then(|| mark.to_owned()));
        self.transcribed.extend(is_transcribed.then(|| mark.to_owned()));
        self.turns += 1;
    }

    /// Submits a run and acts on its events. Returns it as it ended, with its text.
    async fn follow(&mut self, intent: Intent, mark: &str) -> (Run, String) {
        let work = format!(
            "echo {mark} >> log; head -c 20000 /dev/urandom > noise; sleep 0.{}",
            self.random.random_range(0..8)
        );
        let until_it_says = |url: &str, text: &str| {
            format!(
                "{work}; for _ in {{1..600}}; do curl -s {url} | grep -qF '{text}' && echo ran && break; sleep 0.1; done"
            )
        };
        let prompt = match intent {
            Intent::Allow | Intent::Deny => format!("RUN: {work}"),
            Intent::Fail | Intent::FailAndRecover => format!("{work}; exit 1"),
            Intent::Interrupt => format!("{work}; echo ran; sleep 600"),
            Intent::DenyHost => until_it_says("http://unlisted.example", "did not allow"),
            Intent::CallService => until_it_says("$CAIRN_SERVICE_ECHO/", "Bearer ****"),
            _ => format!("{work}; echo ran"),
        };
        let is_guests = intent == Intent::FinishAsGuest && self.turns > 0;
        if is_guests {
            let share = Some(Share { guest: "guest".into(), write: true });
            let request = ShareSessionRequest { name: self.session.clone(), share };
            self.insist(async |client| client.sessions().share_session(request.clone()).await).await.unwrap();
        }
        let request = Submission { run_id: mark.to_owned(), ..submission(self.agent(), &self.session, &prompt) };
        let (named, mut cursor, mut text) = (Run { name: mark.to_owned(), ..Run::default() }, 0, String::new());
        let run = eventually(mark, async || {
            let request = StreamRunRequest { submission: Some(request.clone()), after_sequence: cursor };
            let own = self.any_replica();
            let client = if is_guests { own.with_token(&self.scene.guest_token).naming("admin") } else { own };
            let mut stream = timeout(LEASE, client.runs().stream_run(request)).await.ok()?.ok()?.into_inner();
            loop {
                let event = match timeout(LEASE, stream.message()).await.ok()?.ok()??.item? {
                    stream_run_response::Item::Event(event) => event,
                    stream_run_response::Item::Run(run) => {
                        self.scene.unfinished.borrow_mut().insert(self.number, run);
                        continue;
                    }
                };
                assert_eq!(event.sequence, cursor + 1);
                cursor = event.sequence;
                match event.kind? {
                    Kind::Text(piece) => {
                        text += &piece.delta;
                        if intent == Intent::Interrupt {
                            self.insist(async |client| client.interrupt(&named).await).await.unwrap();
                        }
                    }
                    Kind::RequestOpened(request) => self.answer(intent, &named, &request).await,
                    Kind::End(run) => return Some(run),
                    _ => {}
                }
            }
        });
        let run = run.await;
        assert_eq!(run.author == "guest", is_guests);
        (run, text)
    }

    /// Either call is refused if the run has been cancelled or has lost its sandbox. So is a repeat of the answer.
    async fn answer(&self, intent: Intent, run: &Run, request: &Request) {
        if intent != Intent::DenyHost {
            let steered = self.insist(async |client| client.steer(run, &format!("PS: {}", run.name)).await).await;
            assert!(matches!(steered, Ok(_) | Err("steer_too_late")), "{steered:?}");
        }
        let decision = if intent == Intent::Allow { Decision::Allow } else { Decision::Deny };
        let answered = self.insist(async |client| client.answer(request, decision, "").await).await;
        assert!(matches!(answered, Ok(_) | Err("request_resolved")), "{answered:?}");
    }

    /// It is tried once, since a visit cannot be repeated safely.
    async fn visit(&mut self, mark: &str) {
        let visit = async {
            let start = VisitStart { keep: true, ..visit_of(&self.session, &format!("echo {mark} >> visits")) };
            let mut visit = self.any_replica().visit(start).await.ok()?;
            loop {
                if let visit_response::Item::End(end) = visit.next().await.ok()? {
                    return end.checkpoint.filter(|_| end.conflict.is_none());
                }
            }
        };
        let is_kept = timeout(10 * LEASE, visit).await.ok().flatten().is_some();
        self.visits.push((mark.to_owned(), is_kept));
        self.deeds.push(format!("visit {}", if is_kept { "kept" } else { "cut" }));
    }

    /// The fork's files come from its source's layer or from the store, into a new sandbox or a spare.
    async fn fork(&mut self, name: &str) {
        let forked = self.insist(async |client| client.fork(&self.session, name).await).await;
        assert!(matches!(forked, Ok(_) | Err("session_exists")), "{forked:?}");
        let look = async || {
            let mut visit = self.any_replica().visit(visit_of(name, "touch log; cat log")).await.ok()?;
            while !matches!(visit.next().await.ok()?, visit_response::Item::End(_)) {}
            Some(visit.output)
        };
        let seen = eventually("a look at the fork", async || timeout(10 * LEASE, look()).await.ok()?).await;
        assert_eq!(seen.lines().collect::<Vec<_>>(), self.logged, "{name}");
        let request = DeleteSessionRequest { name: name.to_owned() };
        let removed = self.insist(async |client| client.sessions().delete_session(request.clone()).await).await;
        assert!(matches!(removed, Ok(_) | Err("session_not_found")), "{removed:?}");
        self.deeds.push("forked".to_owned());
    }

    /// Nobody else pushes to its branch, so however often a push is cut and repeated, the branch never diverges.
    async fn publish(&mut self) {
        let request = PublishRequest { checkpoint: self.session.clone(), ..PublishRequest::default() };
        let pushed = eventually("a push", async || {
            let mut publishing = PublishServiceClient::new(self.any_replica().transport());
            let pushed = timeout(10 * LEASE, publishing.publish(request.clone())).await.ok()?;
            let failure = pushed.as_ref().err().and_then(Failure::from_status);
            assert!(failure.is_none_or(|failure| failure.reason.name() != "branch_diverged"), "{pushed:?}");
            pushed.ok()
        });
        let file = format!("{}:log", pushed.await.into_inner().commit);
        assert_eq!(self.scene.git.git(APP, &["show", &file]).await, self.logged.join("\n"));
        self.deeds.push("published".to_owned());
    }

    fn any_replica(&self) -> Client {
        self.scene.replicas.borrow()[rand::random_range(0..3)].clone()
    }

    /// Repeats a call until a replica gives a verdict. Returns its reply, or the reason for its refusal.
    async fn insist<T>(&self, call: impl AsyncFn(Client) -> Result<T, Status>) -> Result<T, &'static str> {
        eventually("a verdict", async || match timeout(LEASE, call(self.any_replica())).await.ok()? {
            Ok(reply) => Some(Ok(reply)),
            Err(status) if status.code() == Code::Unavailable => None,
            Err(status) => Some(Err(Failure::from_status(&status)?.reason.name())),
        })
        .await
    }

    /// Looks at the session from a new sandbox, so that only what was committed counts.
    pub async fn verify(&self, client: &Client) {
        let (session, head) = (&self.session, client.session(&self.session).await.head);
        client.stop(session).await;
        if self.turns == 0 {
            return assert!(head.is_empty() || head.ends_with("/0"), "{head}");
        }
        let transcribed =
            "grep -rhaso 'mark-[0-9]*-[0-9]*-' /state/shell/transcripts /state/codex/sessions | uniq | xargs";
        let script = format!("echo .; touch log visits; xargs < log; {transcribed}; xargs < visits; echo .");
        let seen = client.exec(session, &script).await;
        let lines: Vec<Vec<&str>> = seen.lines().map(|line| line.split_whitespace().collect()).collect();
        assert_eq!(lines[1], self.logged, "{session}");
        assert_eq!(lines[2], self.transcribed, "{session}");
        let may_be_kept = self.visits.iter().filter(|(mark, is_kept)| *is_kept || lines[3].contains(&&**mark));
        assert_eq!(lines[3], may_be_kept.map(|(mark, _)| mark).collect::<Vec<_>>(), "{session}");
        assert!(head.ends_with(&format!("/{}", self.turns + lines[3].len())), "{head}");
    }
}
