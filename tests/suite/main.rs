//! Every integration test, in one binary so that it is linked once.
mod agentcore;
mod cli;
mod credentials;
mod disk;
mod files;
mod docker;
mod gateway;
mod harnesses;
mod network;
mod providers;
mod queue;
mod repositories;
mod storage;
mod stores;
mod supervisor;
mod takeover_harnesses;
