//! Every integration test, in one binary so that it is linked once.
mod gateway;
mod stores;
mod disk;
