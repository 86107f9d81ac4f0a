//! The two limits on how long a harness may work: the turn's timeout, and the time that it gets to obey an interrupt.

use std::time::Duration;

use cairn_shared::{Failure, Reason};
use tokio::time::{Instant, sleep, timeout};

use crate::failure::timed_out;
use crate::interaction::{Channels, Requests};

const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the failure of the first limit that runs out.
pub async fn exceeded(channels: &Channels, turn_timeout: Duration) -> Failure {
    let interrupt_ignored = async {
        channels.inputs.interrupted().await;
        sleep(INTERRUPT_TIMEOUT).await;
    };
    tokio::select! {
        () = worked_for(turn_timeout, &channels.requests) => timed_out(turn_timeout),
        () = interrupt_ignored => Reason::InterruptIgnored.because(format!(
            "the harness did not stop within {INTERRUPT_TIMEOUT:?} of the interrupt, so it was killed"
        )),
    }
}

/// Sleeps for `left`, not counting the time in which the turn waits for a person.
async fn worked_for(mut left: Duration, requests: &Requests) {
    loop {
        requests.until_waiting(false).await;
        let began = Instant::now();
        if timeout(left, requests.until_waiting(true)).await.is_err() {
            return;
        }
        left = left.saturating_sub(began.elapsed());
    }
}
