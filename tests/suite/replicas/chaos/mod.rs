//! Three replicas and many sessions under seeded faults. `people` uses the sessions, and holds each to a simple model.
//! The seed fixes the faults and their order, though not the timing. Hostile clients and schemas run beside them all along.

mod books;
mod faults;
mod people;
mod surroundings;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_tests::git::GitServer;
use cairn_tests::hostile::{branching_schema, deep_schema, silent_connections, stalled_import};
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Setup, eventually, setting, until};
use cairn_tests::web::{WebServer, reply};
use futures::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout};

use self::faults::{FAULTS, Fault, inject};
use self::people::Person;
use self::surroundings::{Outsiders, Surroundings};
use crate::interactive::with_approvals;

const SESSIONS: usize = 8;
/// How many more the long run has.
const SESSIONS_IN_PODS: usize = 2;
const LEASE: Duration = Duration::from_secs(2);
const APP: &str = "acme/app.git";
const CONFIG: &str = "lease = '2s'\ngc_delay = '0s'\ngc_interval = '3s'\ndocker.layer_threshold = '512KiB'
    spending.per_owner = { usd = 1000, period = 'day' }
    agents.shell = { keep_checkpoints = 5, ask_hosts = true }
    [agents.prepared]\nharness = 'shell'\nkeep_checkpoints = 5\nask_hosts = true\nspare = 1\nservices = ['echo']
    setup = 'head -c 1M /dev/urandom >dependencies'";

/// What the clients and the faults share.
struct Scene {
    replicas: RefCell<Vec<Client>>,
    addresses: Arc<Mutex<Vec<SocketAddr>>>,
    unfinished: RefCell<BTreeMap<usize, Run>>,
    completed: Cell<u64>,
    /// Kills and freezes so far, which other replicas cannot tell from crashes.
    crashes: Cell<u64>,
    recoveries: Cell<usize>,
    hostile_round_began: Cell<Instant>,
    is_over: Cell<bool>,
    git: GitServer,
    guest_token: String,
    surroundings: Option<Surroundings>,
}

#[tokio::test]
async fn sessions_hold_exactly_their_completed_runs() {
    run(None).await;
}

#[tokio::test]
#[ignore = "needs the test node: make chaos"]
async fn so_they_do_in_pods_and_through_every_client() {
    run(Some(Surroundings::start().await)).await;
}

async fn run(surroundings: Option<Surroundings>) {
    let kinds: Vec<_> = FAULTS.into_iter().chain(surroundings.as_ref().map(|_| Fault::RemovePod)).collect();
    let sessions = SESSIONS + surroundings.as_ref().map_or(0, |_| SESSIONS_IN_PODS);
    let seed = setting("CAIRN_CHAOS_SEED", 1);
    // By default each kind of fault comes once. `make chaos` adds many more, in random order.
    let (turns, faults) = (setting("CAIRN_CHAOS_TURNS", 30), setting("CAIRN_CHAOS_FAULTS", kinds.len() as u64));
    let git = GitServer::start(Some("git-token"), None).await;
    git.create(APP).await;
    git.commit(APP, "trunk", "README", "first").await;
    let echo = WebServer::start(|visit| reply(200, &[], visit.header("authorization").unwrap().to_owned())).await;
    let servers = format!(
        "services.echo = {{ url = '{}', token_env = 'TOKEN' }}
         agents.prepared.repository = {{ url = '{}', token_env = 'TOKEN', write_token_env = 'TOKEN' }}",
        echo.url(),
        git.url(APP)
    );
    let mut setup = with_approvals(Setup::postgres()).config(CONFIG).config(books::CONFIG).config(&servers);
    if let Some(surroundings) = &surroundings {
        setup = surroundings.add_to(setup).await;
    }
    let mut rig = setup.env("TOKEN", "git-token").start().await;
    rig.cli_ok(&["environment", "build", "prepared"]).await;
    rig.add_schedule("clock", "*/5 * * * * *", "echo fired >>log").await.unwrap();
    let receiver = books::listen(&rig).await;
    let (token, guest_token) = (rig.token_for("hostile").await, rig.token_for("guest").await);
    rig.kill().await;
    let mut replicas = join_all((0..3).map(|_| rig.add_replica())).await;
    let scene = Scene {
        replicas: RefCell::new(replicas.iter().map(|replica| Client::clone(replica)).collect()),
        addresses: Arc::new(Mutex::new(replicas.iter().map(|replica| replica.address).collect())),
        unfinished: RefCell::default(),
        completed: Cell::new(0),
        crashes: Cell::new(0),
        recoveries: Cell::new(0),
        hostile_round_began: Cell::new(Instant::now()),
        is_over: Cell::new(false),
        git,
        guest_token,
        surroundings,
    };
    let mut outsiders = match &scene.surroundings {
        Some(surroundings) => surroundings.invite(&rig, &replicas[0], scene.addresses.clone()).await,
        None => Outsiders::default(),
    };

    let harm = async {
        let (mut random, mut done) = (StdRng::seed_from_u64(seed), BTreeMap::new());
        for number in 0..faults {
            until("progress", async || scene.completed.get() >= turns * number / faults).await;
            // Each takeover begins a costly check anew, so on a busy machine such a turn can end only between faults.
            until("a hostile round", async || scene.hostile_round_began.get().elapsed() < LEASE * 10).await;
            // Each kind comes once before chance takes over.
            let fault = kinds
                .get(usize::try_from(number).unwrap())
                .copied()
                .unwrap_or(kinds[random.random_range(0..kinds.len())]);
            inject(fault, &mut rig, &mut replicas, &scene, &mut random).await;
            *done.entry(fault).or_insert(0) += 1;
        }
        until("the last turns", async || scene.completed.get() >= turns).await;
        scene.is_over.set(true);
        done
    };
    let conversations = join_all((0..sessions).map(|session| Person::new(&scene, session, seed).work()));
    let (done, people, attacks, errands) =
        tokio::join!(harm, conversations, harass(&scene, &token), outsiders.work(&scene));
    assert!(attacks > 0);
    for replica in &mut replicas {
        assert!(replica.is_running());
    }
    let firings = books::check_schedule(&replicas[0]).await;
    books::check_audit(&replicas[0], scene.recoveries.get()).await;
    books::check_webhooks(&replicas[0], &receiver).await;
    let hostile = replicas[0].with_token(&token);
    hostile.remove("hostile").await;

    let mut outcomes = BTreeMap::new();
    for person in people {
        person.verify(&replicas[0]).await;
        person.deeds.into_iter().for_each(|deed| *outcomes.entry(deed).or_insert(0) += 1);
    }
    if let Some(surroundings) = &scene.surroundings {
        Outsiders::remove_strays(&replicas[0]).await;
        surroundings.check_no_pod_is_left().await;
    }
    rig.setup = rig.setup.clone().config("agents.prepared.spare = 0");
    replicas.iter().for_each(|replica| replica.rewrite_config(&rig.setup));
    replicas[0].reload().await.unwrap();
    until("no container to be left", async || rig.containers().await.is_empty()).await;
    let usage = books::check_usage(&replicas[0], &rig.model).await;
    println!("{} model requests were served; recorded: {usage:?}", rig.model.served());
    let (logs, layers) = (rig.logs(), rig.layers().await.len());
    let takeovers = logs.matches("taking over").count();
    assert!(layers > 0, "no layer was made");
    println!("seed {seed}: {outcomes:?}; faults {done:?}");
    println!("{takeovers} turns taken over; {attacks} hostile rounds; {firings} scheduled runs");
    errands.iter().for_each(|errand| println!("{errand}"));
    rig.finish().await;
}

/// Holds silent connections and stalled imports open on one replica after another, for as long as a turn with a costly
/// schema takes. Returns how many such rounds it made.
async fn harass(scene: &Scene, token: &str) -> usize {
    let mut rounds = 0;
    while !scene.is_over.get() {
        scene.hostile_round_began.set(Instant::now());
        let address = scene.addresses.lock().unwrap()[rounds % 3];
        let _connections = silent_connections(address, 300).await;
        let client = Client::new(address, token);
        let _imports: Vec<_> = (0..100).map(|number| stalled_import(&client, &b"x"[..number % 2])).collect();

        let costly = match rounds % 3 {
            0 => deep_schema("hostile", 1500),
            1 => branching_schema("hostile", 9, json!("x")),
            _ => branching_schema("hostile", 20, json!(1)),
        };
        let request = CreateRunRequest { submission: Some(Submission { run_id: format!("round-{rounds}"), ..costly }) };
        let crashes_before = scene.crashes.get();
        let run = eventually("a hostile run to end", async || {
            let client = scene.replicas.borrow()[rand::random_range(0..3)].with_token(token);
            sleep(LEASE / 8).await;
            let run = timeout(LEASE, client.runs().create_run(request.clone())).await.ok()?.ok()?.into_inner().run?;
            run.end_time.is_some().then_some(run)
        });
        let run = run.await;
        match super::reason_of(&run) {
            // These turns are long enough for the test's own faults to hit one four times, and then it gets the blame.
            "replica_crashed" => assert!(scene.crashes.get() - crashes_before >= 4, "{:?}", run.error),
            reason => assert!(["output_invalid", "sandbox_lost"].contains(&reason), "{:?}", run.error),
        }
        rounds += 1;
    }
    rounds
}
