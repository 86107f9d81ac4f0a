//! Locks a mutex even if it is poisoned. A panic fails the turn or call in which it happens, and must not fail every
//! later one too.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
