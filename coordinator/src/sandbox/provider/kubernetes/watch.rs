//! Knows how all of a deployment's pods stand, from one watch. While the API server is away, it knows how they last stood.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::time::Duration;

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{ListParams, WatchEvent, WatchParams};
use lru::LruCache;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{call, explain};
use super::pod::{self, DEPLOYMENT_LABEL};
use super::status::Status;
use crate::sandbox::SandboxError;
use crate::support::backoff::Backoff;

/// The server ends each watch after this, so one that lasts much longer has died without a sign.
const WATCH_TIME: Duration = Duration::from_secs(60);
const PAGE_SIZE: u32 = 500;
const REMEMBERED_DELETIONS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Pods {
    known: watch::Receiver<Known>,
    _task: AbortOnDropHandle<()>,
}

/// Both are by sandbox id.
struct Known {
    present: HashMap<String, Status>,
    /// So that a turn can still learn why its pod went.
    deleted: LruCache<String, Status>,
    /// Why the watch cannot run, if trying again will not help.
    refusal: Option<SandboxError>,
}

impl Pods {
    pub fn watch(api: Api<Pod>, deployment: &str) -> Self {
        let nothing = Known { present: HashMap::new(), deleted: LruCache::new(REMEMBERED_DELETIONS), refusal: None };
        let ((sender, known), selector) = (watch::channel(nothing), format!("{DEPLOYMENT_LABEL}={deployment}"));
        let task = tokio::spawn(async move {
            let mut backoff = Backoff::default();
            loop {
                let began = Instant::now();
                let Err(error) = follow(&api, &selector, &sender).await;
                tracing::debug!(failure = error.explain(), "the watch of pods begins again");
                sender.send_modify(|known| known.refusal = Some(error).filter(|error| !error.is_transient()));
                if began.elapsed() > WATCH_TIME {
                    backoff = Backoff::default();
                }
                backoff.wait().await;
            }
        });
        Self { known, _task: AbortOnDropHandle::new(task) }
    }

    /// `None` if the watch has not told of it.
    pub fn get(&self, id: &str) -> Option<Status> {
        self.known.borrow().get(id).cloned()
    }

    pub fn ids_where(&self, is_wanted: impl Fn(&Status) -> bool) -> Vec<String> {
        self.known.borrow().present.iter().filter(|(_, status)| is_wanted(status)).map(|(id, _)| id.clone()).collect()
    }

    /// Returns how the pod stands once `holds`, or else at the deadline.
    pub async fn until(
        &self,
        id: &str,
        deadline: Instant,
        holds: impl Fn(&Status) -> bool,
    ) -> Result<Option<Status>, SandboxError> {
        let mut known = self.known.clone();
        let _ = timeout_at(deadline, known.wait_for(|it| it.refusal.is_some() || it.get(id).is_some_and(&holds))).await;
        let known = known.borrow();
        known.refusal.clone().map_or_else(|| Ok(known.get(id).cloned()), Err)
    }
}

impl Known {
    fn get(&self, id: &str) -> Option<&Status> {
        self.present.get(id).or_else(|| self.deleted.peek(id))
    }

    fn delete(&mut self, id: String) {
        let last = self.present.remove(&id);
        self.deleted.put(id, Status::deleted(last));
    }
}

fn read(pod: &Pod) -> Option<(String, Status)> {
    Some((pod::id_in(pod.metadata.name.as_ref()?)?.to_owned(), Status::of(pod)))
}

/// Lists the pods, and then follows their changes until that fails.
async fn follow(
    api: &Api<Pod>,
    selector: &str,
    known: &watch::Sender<Known>,
) -> Result<std::convert::Infallible, SandboxError> {
    let (mut pages, mut present) = (ListParams::default().labels(selector).limit(PAGE_SIZE), HashMap::new());
    let mut version = loop {
        let page = call("list pods", api.list(&pages)).await?;
        present.extend(page.items.iter().filter_map(read));
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => pages = pages.continue_token(&token),
            None => break page.metadata.resource_version.unwrap_or_default(),
        }
    };
    known.send_modify(|known| {
        let gone: Vec<_> = known.present.keys().filter(|id| !present.contains_key(*id)).cloned().collect();
        gone.into_iter().for_each(|id| known.delete(id));
        known.present = present;
    });
    let wanted = WatchParams::default().labels(selector).timeout(WATCH_TIME.as_secs().try_into().unwrap_or(u32::MAX));
    loop {
        let mut events = std::pin::pin!(call("watch pods", api.watch(&wanted, &version)).await?);
        known.send_modify(|known| known.refusal = None);
        let deadline = Instant::now() + WATCH_TIME + WATCH_TIME / 4;
        while let Ok(event) = timeout_at(deadline, events.try_next()).await {
            let (pod, is_deleted) = match event.map_err(|error| explain("watch pods", error))? {
                Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => (pod, false),
                Some(WatchEvent::Deleted(pod)) => (pod, true),
                Some(WatchEvent::Bookmark(mark)) => {
                    version = mark.metadata.resource_version;
                    continue;
                }
                Some(WatchEvent::Error(status)) => return Err(explain("watch pods", kube::Error::Api(status))),
                None => break,
            };
            version = pod.metadata.resource_version.clone().unwrap_or(version);
            let Some((id, status)) = read(&pod) else { continue };
            known.send_modify(|known| {
                known.present.insert(id.clone(), status);
                if is_deleted {
                    known.delete(id);
                }
            });
        }
    }
}
