//! Every integration test, in one binary so that it is linked once.
mod cli;
mod agentcore;
mod disk;
mod gateway;
mod providers;
mod harnesses;
mod queue;
mod storage;
mod stores;
mod supervisor;
mod takeover_harnesses;
