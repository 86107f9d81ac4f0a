//! The faults of the chaos run.

use cairn_tests::git::clean;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Replica, Rig, TOKEN, docker, eventually, until};
use rand::RngExt;
use rand::rngs::StdRng;
use rustix::process::Signal;
use tokio::time::sleep;

use super::{LEASE, Scene};

/// Those that need no Kubernetes.
pub const FAULTS: [Fault; 8] = {
    use Fault::*;
    [Kill, Terminate, Freeze, RemoveContainer, Cancel, RestartDatabase, Reload, Rebuild]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Terminate,
    Freeze,
    RemoveContainer,
    RemovePod,
    Cancel,
    RestartDatabase,
    /// These two are ordinary for an administrator, and replace what running turns rely on.
    Reload,
    Rebuild,
}

pub async fn inject(fault: Fault, rig: &mut Rig, replicas: &mut [Replica], scene: &Scene, random: &mut StdRng) {
    assert!(replicas.iter_mut().all(Replica::is_running), "a replica died by itself");
    let (victim, pick) = (random.random_range(0..replicas.len()), random.random_range(0..1000));
    if matches!(fault, Fault::Kill | Fault::Freeze) {
        scene.crashes.update(|count| count + 1);
    }
    match fault {
        Fault::Kill => replicas[victim].kill().await,
        Fault::Terminate => replicas[victim].terminate().await,
        Fault::Freeze => {
            replicas[victim].signal(Signal::STOP);
            sleep(LEASE * 3 / 2).await;
            replicas[victim].signal(Signal::CONT);
        }
        Fault::RemoveContainer => {
            let containers =
                eventually("a container", async || Some(rig.containers().await).filter(|all| !all.is_empty())).await;
            // Docker itself can deadlock on a pause that lands during a removal, so none may begin.
            replicas.iter().for_each(|replica| replica.signal(Signal::STOP));
            docker::remove(&containers[pick % containers.len()]).await;
            replicas.iter().for_each(|replica| replica.signal(Signal::CONT));
        }
        Fault::RemovePod => scene.surroundings.as_ref().unwrap().remove_pod(pick).await,
        Fault::Cancel => {
            let nth = || scene.unfinished.borrow().values().cycle().nth(pick).map(|run| run.name.clone());
            let name = eventually("a run", async || nth()).await;
            let cancel =
                async || replicas[victim].runs().cancel_run(CancelRunRequest { name: name.clone() }).await.is_ok();
            until("the cancel", cancel).await;
        }
        Fault::RestartDatabase => {
            let postgres = rig.postgres.as_mut().unwrap();
            postgres.stop();
            postgres.resume().await;
        }
        Fault::Reload => {
            rig.setup = rig.setup.clone().config(&format!("agents.shell.env.RELOADED = '{pick}'"));
            for replica in &*replicas {
                replica.rewrite_config(&rig.setup);
                replica.signal(Signal::HUP);
            }
        }
        Fault::Rebuild => {
            // As JSON, which is how the console asks.
            let url = format!("{}/cairn.v1.EnvironmentService/BuildEnvironment", replicas[victim].url());
            let mut curl = clean("curl", rig.folder());
            curl.args(["--silent", "--fail", "--oauth2-bearer", TOKEN, "--json", r#"{"name": "prepared"}"#, &url]);
            until("the build to be queued", async || curl.output().await.unwrap().status.success()).await;
        }
    }
    if matches!(fault, Fault::Kill | Fault::Terminate) {
        replicas[victim] = rig.add_replica().await;
        scene.replicas.borrow_mut()[victim] = Client::clone(&replicas[victim]);
        scene.addresses.lock().unwrap()[victim] = replicas[victim].address;
    }
}
