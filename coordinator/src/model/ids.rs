//! Ids and counters. Each is an integer in the database, and has a type of its own so that two cannot be mixed up.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Lets the database and the API's page tokens handle all of these types alike.
pub trait Number: Copy {
    fn new(value: i64) -> Self;
    fn get(self) -> i64;
}

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub i64);

        impl Number for $name {
            fn new(value: i64) -> Self {
                Self(value)
            }

            fn get(self) -> i64 {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    )*};
}

// Random and positive, so the default of 0 sorts before every real id.
numbers! {
    SessionId;
    RunId;
    ScheduleId;
    LineageId;
    PackId;
    PinId;
    ChargeId;
    WebhookId;
    /// New each time that a replica starts.
    ReplicaId;
}

numbers! {
    /// Rises whenever a session's lease is acquired or ends. A write with an older epoch is refused.
    Epoch;
    /// A checkpoint's number in its session. 0 is what the session was imported, forked or checked out with.
    TurnNumber;
    /// Counts a session's sandboxes, from 1.
    Generation;
    /// A run's position in the order of its session's submissions, from 1.
    QueuePosition;
    /// An event's number in its run, from 1 and without gaps. As a cursor, it is the last event that was seen.
    EventNumber;
    /// An input's number in its run, from 1.
    InputNumber;
    /// Counts an agent's builds, from 1.
    BuildNumber;
    /// Counts a schedule's firings, from 1.
    FiringNumber;
    /// Rises whenever the checkpoints that a lineage keeps change.
    LineageVersion;
    /// Rises whenever damage to a lineage's packs is recorded.
    DamageCount;
}
