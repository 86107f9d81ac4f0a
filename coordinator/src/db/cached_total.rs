//! A total over many rows, cached for a time that grows with their number.
//!
//! A total over a few rows is therefore always fresh. Adding up many takes the same small share of the database's time,
//! however many there are and however often the total is asked for.

use std::sync::Mutex;
use std::time::Duration;

use cairn_shared::sync::lock;
use tokio::time::Instant;

/// Totals over fewer rows than this are not remembered.
const FEW_ROWS: u64 = 256;
const REMEMBER_PER_ROW: Duration = Duration::from_micros(100);
const REMEMBER_AT_MOST: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct CachedTotal(Mutex<Option<Remembered>>);

struct Remembered {
    total: u64,
    until: Instant,
}

impl CachedTotal {
    /// Adds `more` to the cached total and returns it. `None` if none is cached, and the rows must be counted again.
    pub fn add(&self, more: u64) -> Option<u64> {
        let mut remembered = lock(&self.0);
        let remembered = remembered.as_mut().filter(|remembered| Instant::now() < remembered.until)?;
        remembered.total += more;
        Some(remembered.total)
    }

    /// Caches a `total` that was computed from this many `rows`, and returns it.
    pub fn remember(&self, total: u64, rows: u64) -> u64 {
        let until = Instant::now() + (REMEMBER_PER_ROW * u32::try_from(rows).unwrap_or(u32::MAX)).min(REMEMBER_AT_MOST);
        *lock(&self.0) = (rows >= FEW_ROWS).then_some(Remembered { total, until });
        total
    }
}
