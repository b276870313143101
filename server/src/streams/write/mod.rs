//! The write path. Every change to a stream is a job on a queue, and one loop commits them in batches.
//!
//! Read `submit`, `queue` and `commit` in that order.

mod commit;
mod load;
mod memory;
mod queue;
mod quotas;
mod submit;
mod tenant;

pub use commit::start_writers;
pub use queue::{MAX_BATCH_BYTES, MAX_BATCH_JOBS};
pub use submit::Writes;
