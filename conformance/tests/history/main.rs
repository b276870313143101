//! Packing, archiving to a real S3 server, and the queue that drives them.

mod archiving;
mod kit;
mod objects;
mod outages;
mod packing;
mod queue;
