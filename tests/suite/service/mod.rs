//! The server as its operators and strangers meet it.

mod access;
mod manual;
mod operations;
