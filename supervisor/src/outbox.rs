//! A bounded queue that is read by cursor, so that a read whose reply was lost can be repeated by anybody.

use std::collections::VecDeque;
use std::time::Duration;

use cairn_shared::Failure;
use cairn_shared::limits::BATCH_BYTES;
use tokio::sync::watch;

/// Holds the batch in flight and lets the producer run ahead by a few more.
const CAPACITY_BYTES: usize = 4 * BATCH_BYTES;
const LONGEST_READ: Duration = Duration::from_secs(5);

/// Items of type `T`, then one `End`.
pub struct Outbox<T, End> {
    queue: watch::Sender<Queue<T, End>>,
    /// A read waits until it can return this much, or the end.
    worth_sending_bytes: usize,
}

struct Queue<T, End> {
    items: VecDeque<(T, usize)>,
    bytes: usize,
    forgotten: u64,
    end: Option<End>,
}

/// The outbox has its end, and takes no more items.
#[derive(Debug, thiserror::Error)]
#[error("nobody is waiting for this any more")]
pub struct Ended;

impl<T: Clone, End: Clone> Outbox<T, End> {
    /// For items that somebody is watching.
    pub fn eager() -> Self {
        Self::new(1)
    }

    /// For items that should take few round trips.
    pub fn batching() -> Self {
        Self::new(BATCH_BYTES)
    }

    fn new(worth_sending_bytes: usize) -> Self {
        let queue = Queue { items: VecDeque::new(), bytes: 0, forgotten: 0, end: None };
        Self { queue: watch::Sender::new(queue), worth_sending_bytes }
    }

    /// Waits while the outbox is full.
    pub async fn push(&self, item: T, bytes: usize) -> Result<(), Ended> {
        let has_room = |queue: &Queue<T, End>| queue.bytes < CAPACITY_BYTES || queue.end.is_some();
        self.queue.subscribe().wait_for(has_room).await.map_err(|_| Ended)?;
        self.push_now(item, bytes)
    }

    /// Does not wait for room, so it is only for the last few items.
    pub fn push_now(&self, item: T, bytes: usize) -> Result<(), Ended> {
        let mut pushed = Err(Ended);
        self.queue.send_if_modified(|queue| {
            if queue.end.is_none() {
                queue.items.push_back((item, bytes));
                queue.bytes += bytes;
                pushed = Ok(());
            }
            queue.bytes >= self.worth_sending_bytes
        });
        pushed
    }

    /// The first end stands.
    pub fn finish(&self, end: End) {
        self.queue.send_modify(|queue| _ = queue.end.get_or_insert(end));
    }

    pub fn end(&self) -> Option<End> {
        self.queue.borrow().end.clone()
    }

    /// Forgets the first `after` items and returns the next batch, with the end if nothing else follows.
    pub async fn read(&self, after: u64) -> Result<(Vec<T>, Option<End>), Failure> {
        self.queue.send_if_modified(|queue| queue.forget(after));
        let is_ready = |queue: &Queue<T, End>| {
            queue.bytes >= self.worth_sending_bytes || queue.end.is_some() || queue.forgotten != after
        };
        tokio::time::timeout(LONGEST_READ, self.queue.subscribe().wait_for(is_ready)).await.ok();

        let queue = self.queue.borrow();
        if queue.forgotten != after {
            return Err(Failure::internal(format!("cannot read from {after}: the cursor is at {}", queue.forgotten)));
        }
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        for (item, bytes) in &queue.items {
            if batch_bytes >= BATCH_BYTES {
                return Ok((batch, None));
            }
            batch.push(item.clone());
            batch_bytes += bytes;
        }
        Ok((batch, queue.end.clone()))
    }
}

impl<T, End> Queue<T, End> {
    /// Says whether it forgot anything. A cursor outside the queue changes nothing.
    fn forget(&mut self, cursor: u64) -> bool {
        let count = cursor.checked_sub(self.forgotten).and_then(|count| usize::try_from(count).ok());
        let Some(count) = count.filter(|count| (1..=self.items.len()).contains(count)) else { return false };
        self.bytes -= self.items.drain(..count).map(|(_, bytes)| bytes).sum::<usize>();
        self.forgotten = cursor;
        true
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_read_can_be_repeated_until_the_cursor_moves() {
        let outbox = Outbox::eager();
        for item in ["a", "b", "c"] {
            outbox.push(item, BATCH_BYTES / 2).await.unwrap();
        }
        outbox.finish("end");
        assert_eq!(outbox.read(0).await.unwrap(), (vec!["a", "b"], None));
        assert_eq!(outbox.read(0).await.unwrap(), (vec!["a", "b"], None));
        assert!(outbox.read(4).await.is_err());
        assert_eq!(outbox.read(2).await.unwrap(), (vec!["c"], Some("end")));
        assert!(outbox.read(1).await.is_err());
        assert_eq!(outbox.read(3).await.unwrap(), (vec![], Some("end")));
    }

    #[tokio::test]
    async fn a_full_outbox_holds_its_producer_until_it_is_read_or_ended() {
        let outbox = Outbox::batching();
        outbox.push(1, CAPACITY_BYTES / 2).await.unwrap();
        outbox.push(2, CAPACITY_BYTES / 2).await.unwrap();
        assert!(outbox.push(3, 1).now_or_never().is_none());
        assert_eq!(outbox.read(1).await.unwrap(), (vec![2], None));
        outbox.push(3, CAPACITY_BYTES).await.unwrap();
        outbox.finish(());
        assert!(outbox.push(4, 1).await.is_err());
    }
}
