//! Every integration test, in one binary so that it is linked once.
mod agentcore;
mod cli;
mod disk;
mod files;
mod gateway;
mod harnesses;
mod providers;
mod queue;
mod storage;
mod stores;
mod supervisor;
mod takeover_harnesses;
