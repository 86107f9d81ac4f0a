//! A stand-in for Kubernetes' API server. Each pod runs as soon as it is made, at a loopback address of its own.

use std::net::Ipv4Addr;

use bytes::Bytes;
use cairn_tests::web::{WebServer, reply, reply_in_pieces};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::sync::watch;

pub async fn serve() -> WebServer {
    // A resource version counts these events.
    let events = watch::Sender::new(Vec::<Bytes>::new());
    WebServer::start(move |visit| {
        let query: Vec<_> = url::form_urlencoded::parse(visit.target.as_bytes()).collect();
        let version = query.iter().find(|(name, _)| name == "resourceVersion").map(|(_, it)| it.parse().unwrap());
        if let Some(version) = version {
            let next = async |(mut events, seen): (watch::Receiver<Vec<Bytes>>, usize)| {
                let event = events.wait_for(|all| all.len() > seen).await.ok()?[seen].clone();
                Some((Ok(event), (events, seen + 1)))
            };
            let timeout = tokio::time::sleep(std::time::Duration::from_secs(60));
            return reply_in_pieces(stream::unfold((events.subscribe(), version), next).take_until(timeout));
        }
        if visit.method == "GET" {
            assert!(events.borrow().is_empty(), "only the first listing is simulated, not {}", visit.target);
            return reply(200, &[], json!({ "metadata": { "resourceVersion": "0" }, "items": [] }).to_string());
        }
        let mut pod: Value = serde_json::from_slice(&visit.body).unwrap();
        assert_eq!(pod["kind"], "Pod", "{} {} is not simulated", visit.method, visit.target);
        events.send_modify(|events| {
            let number = u32::try_from(events.len()).unwrap() + 1;
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + number);
            pod["metadata"]["resourceVersion"] = json!(number.to_string());
            pod["status"] = json!({ "podIP": address, "containerStatuses": [{ "state": { "running": {} } }] });
            events.push(format!("{}\n", json!({ "type": "ADDED", "object": pod })).into());
        });
        reply(201, &[], pod.to_string())
    })
    .await
}

pub fn kubeconfig(api: &WebServer) -> NamedTempFile {
    let (file, server) = (NamedTempFile::new().unwrap(), api.url());
    let config = json!({
        "clusters": [{ "name": "none", "cluster": { "server": server } }],
        "users": [{ "name": "none", "user": { "token": "dummy" } }],
        "contexts": [{ "name": "none", "context": { "cluster": "none", "user": "none" } }],
    });
    std::fs::write(&file, config.to_string()).unwrap();
    file
}
