//! What only the long chaos run has: pods, a forge, and people who use Cairn's own clients, from clients/chaos.py.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_tests::gitea::Gitea;
use cairn_tests::kubernetes::{Namespace, node_folder, sandbox_image};
use cairn_tests::relay::Relay;
use cairn_tests::rig::v1::*;
use cairn_tests::rig::{Client, Rig, Setup, TOKEN, eventually, until};
use futures::future::join_all;
use tokio::time::sleep;

use super::Scene;
use crate::clients::{Script, gitea_with_branches, python};

/// The functions of chaos.py, each of which is also an owner. The spender makes owners, and so is the administrator.
const OWNERS: [&str; 4] = ["bot", "reviewer", "assistant", "developer"];
/// Each request for the spender's model costs a dollar. The owners who must not reach a cap get one of their own.
const SPENDING: &str = "prices.gpt-6-sol = { input = 10000, output = 0 }\nspending.per_owner.usd = 3";

pub struct Surroundings {
    namespace: Namespace,
    gitea: Gitea,
}

/// The people of chaos.py, at work.
#[derive(Default)]
pub struct Outsiders {
    scripts: Vec<(&'static str, Script)>,
    _balancer: Option<Relay>,
}

impl Surroundings {
    pub async fn start() -> Self {
        let (namespace, gitea) = tokio::join!(Namespace::enforced(), gitea_with_branches());
        Self { namespace, gitea }
    }

    /// Adds the agents `pod` and `forge`.
    pub async fn add_to(&self, setup: Setup) -> Setup {
        let (namespace, image, url) = (&self.namespace.name, sandbox_image().await, self.gitea.url());
        let config = format!(
            "kubernetes = {{ namespace = '{namespace}', context = 'test', direct = true }}
             agents.forge = {{ harness = 'codex', repository = {{ url = '{url}', token_env = 'READ', write_token_env = 'WRITE' }} }}
             [agents.pod]\nharness = 'shell'\nkeep_checkpoints = 5\nask_hosts = true
             provider = 'kubernetes'\nimage = '{image}'\npod.cpu_request = 0.01"
        );
        let kubeconfig = node_folder().join("kubeconfig");
        let caps = OWNERS
            .iter()
            .chain(&["admin"])
            .map(|owner| format!("spending.owners.{owner} = {{ usd = 1000, period = 'day' }}\n"));
        setup.config(&config).config(SPENDING).config(&caps.collect::<String>()).envs([
            ("KUBECONFIG", kubeconfig.to_str().unwrap()),
            ("READ", &self.gitea.read_token),
            ("WRITE", &self.gitea.write_token),
        ])
    }

    /// Returns once all of them have signed in.
    pub async fn invite(&self, rig: &Rig, admin: &Client, replicas: Arc<Mutex<Vec<SocketAddr>>>) -> Outsiders {
        let balancer = Relay::among(replicas).await;
        let api = format!("{}/api/v1/repos/acme/app", self.gitea.origin);
        let forge = [&*self.gitea.url_with_token(), &api, &self.gitea.write_token];
        let start = async |name: &'static str| {
            let token = if OWNERS.contains(&name) { admin.token_for(name).await } else { TOKEN.to_owned() };
            let mut python = python(rig);
            python.env("CAIRN_SERVER", format!("http://{}", balancer.address)).env("CAIRN_TOKEN", token);
            let arguments = if name == "developer" { &forge[..] } else { &[] };
            let mut script = Script::start_in(python, rig, &format!("chaos.{name}"), arguments);
            script.on_cue("ready", async {}).await;
            (name, script)
        };
        let scripts = join_all(OWNERS.into_iter().chain(["spender"]).map(start)).await;
        Outsiders { scripts, _balancer: Some(balancer) }
    }

    /// Half of the pods get the notice that a drain gives, and half get none.
    pub async fn remove_pod(&self, pick: usize) {
        let some = async || Some(self.namespace.pods("cairn.role=sandbox").await).filter(|all| !all.is_empty());
        let pods = eventually("a pod", some).await;
        let (pod, how) = (&pods[pick % pods.len()], if pick < 500 { "--wait=false" } else { "--force" });
        self.namespace.kubectl(&format!("delete pod {pod} --ignore-not-found {how}")).await;
    }

    /// Each of the three replicas may keep a listener and a witness.
    pub async fn check_no_pod_is_left(&self) {
        self.namespace.until_none("cairn.role=sandbox").await;
        until("the dead replicas' pods to go", async || self.namespace.pods("cairn.role").await.len() <= 6).await;
    }
}

impl Outsiders {
    /// Lets each finish its session once the faults are over. Returns what they did.
    pub async fn work(&mut self, scene: &Scene) -> Vec<String> {
        let attend = async |(name, mut script): (&str, Script)| {
            while !scene.is_over.get() && script.is_running() {
                sleep(Duration::from_millis(200)).await;
            }
            format!("{name}: {}", script.finish().await.expect("a summary"))
        };
        join_all(self.scripts.drain(..).map(attend)).await
    }

    /// A call that was repeated without an id leaves a second session, whose run may still wait for an answer.
    pub async fn remove_strays(admin: &Client) {
        for owner in OWNERS.map(|owner| admin.naming(owner)) {
            for run in owner.search(RunFilter::default(), 1000).await.unwrap() {
                owner.cancel(&run).await;
            }
            let request = ListSessionsRequest { page_size: 1000, ..Default::default() };
            for Session { name, .. } in owner.sessions().list_sessions(request).await.unwrap().into_inner().sessions {
                owner.remove(&name).await;
            }
        }
    }
}
