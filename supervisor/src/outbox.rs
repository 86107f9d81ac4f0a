//! A bounded queue of items on their way to the coordinator: a turn's events, or a capture's objects.
//!
//! The supervisor owns the queue and appends to it. The coordinator owns the cursor, which is the number of items that
//! it no longer needs, and sends it with each read. Reading an item does not remove it. It is removed only when a later
//! read's cursor has passed it. That makes these races safe:
//!
//! - A reply is lost. The coordinator repeats the read with the same cursor, and gets the same items.
//! - Another replica takes over the turn. The journal's cursor is stored together with the events, so the new holder of
//!   the lease resumes at the first event that was not stored.
//! - Two reads overlap. If one moves the cursor on while the other waits, the other fails instead of returning items
//!   from the wrong position.
//! - Nobody reads. The queue fills and its producer waits, so memory stays bounded and nothing is dropped.

use std::collections::VecDeque;
use std::time::Duration;

use cairn_shared::Failure;
use cairn_shared::limits::BATCH_BYTES;
use tokio::sync::watch;

/// Room for the batch that is being sent, and for the producer to run a few batches ahead.
const CAPACITY_BYTES: usize = 4 * BATCH_BYTES;
/// How long a read waits for a batch before it returns what there is, which may be nothing.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// A queue of items of type `T`, closed by one final value of type `End`.
pub struct Outbox<T, End> {
    queue: watch::Sender<Queue<T, End>>,
    /// A read waits until this many bytes are queued, the outbox has ended, or `READ_TIMEOUT` has passed.
    min_batch_bytes: usize,
}

struct Queue<T, End> {
    /// Each item, with its size in bytes.
    items: VecDeque<(T, usize)>,
    bytes: usize,
    /// How many items have been removed from the front, which is the cursor of the first one left.
    acknowledged: u64,
    end: Option<End>,
}

/// The error for pushing to an outbox that has ended.
#[derive(Debug, thiserror::Error)]
#[error("the outbox has ended and accepts no more items")]
pub struct Ended;

impl<T: Clone, End: Clone> Outbox<T, End> {
    /// An outbox whose reads return as soon as there is one item. It suits events, which a user may be watching.
    pub fn eager() -> Self {
        Self::new(1)
    }

    /// An outbox whose reads wait for a full batch. It suits bulk data, where fewer round trips matter more.
    pub fn batching() -> Self {
        Self::new(BATCH_BYTES)
    }

    fn new(min_batch_bytes: usize) -> Self {
        let queue = Queue { items: VecDeque::new(), bytes: 0, acknowledged: 0, end: None };
        Self { queue: watch::Sender::new(queue), min_batch_bytes }
    }

    /// Appends an item, waiting while the outbox is full.
    pub async fn push(&self, item: T, bytes: usize) -> Result<(), Ended> {
        let has_room = |queue: &Queue<T, End>| queue.bytes < CAPACITY_BYTES || queue.end.is_some();
        self.queue.subscribe().wait_for(has_room).await.map_err(|_| Ended)?;
        self.push_now(item, bytes)
    }

    /// Appends an item even if the outbox is full. To keep memory bounded, use it only for the last few items.
    pub fn push_now(&self, item: T, bytes: usize) -> Result<(), Ended> {
        let mut pushed = Err(Ended);
        self.queue.send_if_modified(|queue| {
            if queue.end.is_none() {
                queue.items.push_back((item, bytes));
                queue.bytes += bytes;
                pushed = Ok(());
            }
            queue.bytes >= self.min_batch_bytes
        });
        pushed
    }

    /// Ends the outbox. If it has already ended, the earlier value is kept.
    pub fn finish(&self, end: End) {
        self.queue.send_modify(|queue| _ = queue.end.get_or_insert(end));
    }

    pub fn end(&self) -> Option<End> {
        self.queue.borrow().end.clone()
    }

    /// Removes the items before the cursor `after`, and returns the next batch. The final value comes with the last
    /// batch.
    pub async fn read(&self, after: u64) -> Result<(Vec<T>, Option<End>), Failure> {
        self.queue.send_if_modified(|queue| queue.acknowledge(after));
        let is_ready = |queue: &Queue<T, End>| {
            queue.bytes >= self.min_batch_bytes || queue.end.is_some() || queue.acknowledged != after
        };
        tokio::time::timeout(READ_TIMEOUT, self.queue.subscribe().wait_for(is_ready)).await.ok();

        let queue = self.queue.borrow();
        if queue.acknowledged != after {
            return Err(Failure::internal(format!(
                "cannot read from {after}: the cursor is at {}",
                queue.acknowledged
            )));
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
    /// Removes the items before `cursor`, and returns whether there were any. A cursor outside the queue is ignored.
    fn acknowledge(&mut self, cursor: u64) -> bool {
        let count = cursor.checked_sub(self.acknowledged).and_then(|count| usize::try_from(count).ok());
        let Some(count) = count.filter(|count| (1..=self.items.len()).contains(count)) else { return false };
        self.bytes -= self.items.drain(..count).map(|(_, bytes)| bytes).sum::<usize>();
        self.acknowledged = cursor;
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
