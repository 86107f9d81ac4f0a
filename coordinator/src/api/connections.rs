//! Counts the API's connections, so that clients can never use up the descriptors that turns need.
//!
//! A connection is anonymous until a call on it shows a valid token. From then on it counts against that owner. When
//! there is no room for a new connection, the oldest anonymous one is closed, so strangers cannot keep owners out.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_shared::sync::lock;
use cairn_shared::{Failure, Reason};
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::model::Name;
use crate::support::quota::{Quota, Share};

/// How long a new connection has to finish its TLS and HTTP/2 handshakes and begin a call.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// The most calls that need no token, such as health checks, that one connection may have at once.
const MAX_CALLS_WITHOUT_TOKEN: usize = 64;

pub struct Connections {
    limit: usize,
    /// The quota of authenticated connections. It is below `limit`, so that a client over it can still connect and be
    /// told why it is refused.
    owned: Arc<Quota>,
    table: Mutex<Table>,
    gauge: Gauge,
}

#[derive(Default)]
struct Table {
    open: usize,
    last_id: u64,
    /// The eviction token of each anonymous connection, by id and so oldest first.
    anonymous: BTreeMap<u64, CancellationToken>,
}

pub struct Connection {
    pub peer: IpAddr,
    /// Cancelled when the connection must be dropped to make room.
    pub evicted: CancellationToken,
    id: u64,
    all: Arc<Connections>,
    owner: Mutex<Option<Share>>,
    calls: watch::Sender<Calls>,
}

#[derive(Clone, Copy, Default)]
struct Calls {
    begun: u64,
    in_progress: usize,
    without_token: usize,
}

/// A call in progress, which keeps its connection from being idle.
pub struct CallGuard {
    connection: Arc<Connection>,
    needs_token: bool,
}

impl Connections {
    pub fn new(limit: usize, gauge: Gauge) -> Arc<Self> {
        let owned = Quota::new("connections (see limits.connections)", limit - limit.div_ceil(8));
        Arc::new(Self { limit, owned, table: Mutex::default(), gauge })
    }

    /// Registers a new connection. At the limit, it evicts the oldest anonymous one.
    pub fn admit(self: &Arc<Self>, peer: IpAddr) -> Arc<Connection> {
        let (mut table, evicted) = (lock(&self.table), CancellationToken::new());
        if table.open >= self.limit
            && let Some((_, oldest)) = table.anonymous.pop_first()
        {
            oldest.cancel();
        }
        let id = table.last_id + 1;
        (table.last_id, table.open) = (id, table.open + 1);
        table.anonymous.insert(id, evicted.clone());
        self.gauge.inc();
        Arc::new(Connection {
            peer,
            evicted,
            id,
            all: self.clone(),
            owner: Mutex::default(),
            calls: Default::default(),
        })
    }
}

impl Connection {
    pub fn begin_call(self: &Arc<Self>, needs_token: bool) -> Result<CallGuard, Failure> {
        self.calls.send_modify(|calls| {
            calls.begun += 1;
            calls.in_progress += 1;
            calls.without_token += usize::from(!needs_token);
        });
        let guard = CallGuard { connection: self.clone(), needs_token };
        if !needs_token && self.calls.borrow().without_token > MAX_CALLS_WITHOUT_TOKEN {
            return Err(Reason::ServerBusy.because(format!(
                "a connection may have {MAX_CALLS_WITHOUT_TOKEN} health and reflection calls at once; end some"
            )));
        }
        Ok(guard)
    }

    /// Counts the connection against `owner`, unless it already counts against somebody.
    pub fn assign_to(&self, owner: &Name) -> Result<(), Failure> {
        let mut share = lock(&self.owner);
        if share.is_none() {
            *share = Some(self.all.owned.try_take(owner.as_str(), 1)?);
            lock(&self.all.table).anonymous.remove(&self.id);
        }
        Ok(())
    }

    pub fn has_calls(&self) -> bool {
        self.calls.borrow().in_progress > 0
    }

    /// Returns once the connection has gone without a call for too long.
    pub async fn idle(&self) {
        let mut calls = self.calls.subscribe();
        loop {
            let Ok(begun) = calls.wait_for(|calls| calls.in_progress == 0).await.map(|calls| calls.begun) else {
                return;
            };
            let limit = if begun == 0 { FIRST_CALL_TIMEOUT } else { IDLE_TIMEOUT };
            if timeout(limit, calls.wait_for(|calls| calls.begun > begun)).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for CallGuard {
    fn drop(&mut self) {
        self.connection.calls.send_modify(|calls| {
            calls.in_progress -= 1;
            calls.without_token -= usize::from(!self.needs_token);
        });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut table = lock(&self.all.table);
        table.open -= 1;
        table.anonymous.remove(&self.id);
        self.all.gauge.dec();
    }
}
