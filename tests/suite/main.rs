//! Every integration test, in one binary so that it is linked once.
mod cli;
mod disk;
mod gateway;
mod queue;
mod stores;
mod agentcore;
mod providers;
mod storage;
