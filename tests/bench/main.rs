//! The benchmark: release binaries on Docker, Postgres and a local store, driven through the public API.
//!
//! Its arguments name the groups of cases to run; with none it runs them all. docs/performance.md has the method.

mod alone;
mod captures;
mod cases;
mod checkout;
mod console;
mod interaction;
mod overview;
mod peers;
mod pods;
mod project;
mod report;
mod samples;
mod sizing;
mod starts;
mod team;

use std::path::PathBuf;

use project::Version::{Released, Today};
use samples::Results;

/// Agno comes between the groups that are compared with it, since a machine's speed drifts.
const GROUPS: &str = "empty usual agno starts starts-large stored captures bulk forks nothing first-turns \
                      s3 large insert clis load interaction waiting checkout team metering console tools";
/// These need the test node, so they run only when they are named.
const NODE_GROUPS: [&str; 2] = ["pods", "sizing"];

/// Where prepare.sh put a workspace or a peer.
fn prepared(name: &str) -> PathBuf {
    std::env::home_dir().expect("a home folder").join(".cache/cairn/bench").join(name)
}

#[tokio::main]
async fn main() {
    let asked: Vec<String> = std::env::args().skip(1).collect();
    let all: Vec<_> = GROUPS.split(' ').chain(NODE_GROUPS).collect();
    assert!(asked.iter().all(|name| all.contains(&&**name)), "the groups are: {}", all.join(" "));
    let is_asked =
        |group: &&str| asked.iter().any(|it| it == group) || asked.is_empty() && !NODE_GROUPS.contains(group);
    let (mut results, folder) = (Results::default(), cairn_tests::rig::binary("cairn").with_file_name("bench"));
    std::fs::create_dir_all(&folder).unwrap();
    for group in all.into_iter().filter(is_asked) {
        eprintln!("measuring: {group}");
        match group {
            "empty" => cases::empty(&mut results).await,
            "usual" => cases::workspace(&mut results, &cases::USUAL).await,
            "large" => cases::workspace(&mut results, &cases::LARGE).await,
            "insert" => cases::insertion(&mut results).await,
            "s3" => cases::cold_from_s3(&mut results).await,
            "clis" => cases::real_clis(&mut results).await,
            "starts" => starts::each(&mut results, &cases::USUAL).await,
            "starts-large" => starts::each(&mut results, &cases::LARGE).await,
            "stored" => starts::stored(&mut results).await,
            "first-turns" => starts::first_turns(&mut results).await,
            "captures" => captures::after_work(&mut results).await,
            "bulk" => captures::in_bulk(&mut results).await,
            "forks" | "nothing" | "load" => {
                for version in [Released, Today] {
                    match group {
                        "forks" => starts::forks(&mut results, version).await,
                        "nothing" => starts::from_nothing(&mut results, version).await,
                        _ => cases::load(&mut results, version).await,
                    }
                }
            }
            "interaction" => interaction::latencies(&mut results).await,
            "waiting" => interaction::waiting(&mut results).await,
            "checkout" => checkout::round_trips(&mut results).await,
            "team" => team::full_database(&mut results).await,
            "metering" => team::metering(&mut results).await,
            "console" => console::pages(&mut results).await,
            "pods" => pods::beside_docker(&mut results).await,
            "sizing" => sizing::many_sessions(&mut results).await,
            "tools" => peers::tools(&mut results).await,
            _ => peers::agno(&mut results).await,
        }
        // After each group, so that a later failure loses nothing.
        std::fs::write(folder.join("results.md"), report::tables(&results)).unwrap();
        std::fs::write(folder.join("performance.svg"), overview::chart(&results)).unwrap();
    }
    println!("{}", report::tables(&results));
    eprintln!("the tables and the chart are in {}", folder.display());
}
