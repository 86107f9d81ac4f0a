//! Every integration test, in one binary so that it is linked once.
mod cli;
mod agentcore;
mod disk;
mod gateway;
mod providers;
mod queue;
mod storage;
mod stores;
mod supervisor;
mod harnesses;
mod takeover_harnesses;
