//! The AgentCore provider, on the emulator.

mod calls;
mod emulator;
mod turns;
mod websocket;
