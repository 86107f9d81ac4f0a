//! The AgentCore provider, on the emulator.

mod calls;
mod emulator;
mod scenarios;
mod turns;
mod websocket;
