//! What a release stored, and a program written against it, work with this build.

mod copy;
mod freeze;
mod program;
mod snapshot;
mod stored;
mod upgrade;
