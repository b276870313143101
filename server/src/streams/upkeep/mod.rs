//! Background work, in bounded steps. Every node does all of it, and any step may be repeated.
//!
//! Read `schedule` and `turn` first. Each of the other files has the step of one task.

mod archiving;
mod erasure;
mod garbage;
mod objects;
mod packing;
mod producers;
mod retention;
mod schedule;
mod steps;
mod turn;

pub use schedule::start;
pub use steps::Upkeep;
