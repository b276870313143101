//! A database with shards. Without `conformance/citus` they are plain schemas, and the tests of workers are left out.

mod features;
mod forks;
mod kit;
mod migrating;
mod statements;
mod workers;
