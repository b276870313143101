//! What a release stored, and a program written against it, work with this build.

mod copy;
mod copy_to_shards;
mod freeze;
mod program;
mod snapshot;
mod stored;
mod upgrade;
