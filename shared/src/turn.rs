//! The kinds of turn, and what a harness reports about a finished one.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Work,
    /// The agent proposes a plan, and works only once a person has accepted it.
    Plan,
    /// The conversation is replaced by a summary of itself.
    Compact,
}

/// Why a turn that completed stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// The agent finished.
    EndTurn,
    /// The agent reached its `max_steps`.
    MaxSteps,
    /// The agent reached its `budget_usd`.
    Budget,
    /// Somebody interrupted it.
    Interrupted,
    /// Its owner or the deployment reached a cap on spending.
    SpendingCap,
    /// A reason that a later release added, by its number in the API.
    Unknown(i32),
}

/// The tokens that one turn used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Input tokens that were neither read from the model's cache nor written to it.
    pub input_tokens: i64,
    pub output_tokens: i64,
    pub cache_read_tokens: i64,
    pub cache_write_tokens: i64,
    /// `None` if the harness reports no cost.
    pub cost_usd: Option<f64>,
    /// How many requests the gateway counted, and how many of those it had to estimate or had no price for.
    pub requests: i64,
    pub estimated_requests: i64,
    pub unpriced_requests: i64,
}
