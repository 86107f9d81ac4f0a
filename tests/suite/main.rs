//! Every integration test, in one binary so that it is linked once.

mod agentcore;
mod checkpoints;
mod cli;
mod clients;
mod credentials;
mod disk;
mod docker;
mod environments;
mod files;
mod gateway;
mod harnesses;
mod infrastructure;
mod interactive;
mod kubernetes;
mod layers;
mod limits;
mod network;
mod providers;
mod replicas;
mod repositories;
mod service;
mod stores;
mod supervisor;
mod takeover_harnesses;
mod team;
mod upgrades;
