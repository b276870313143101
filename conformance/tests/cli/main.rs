//! The client commands and the library's examples, run as their users run them.

mod appending;
mod closing;
mod compacting;
mod connecting;
mod examples;
mod faults;
mod managing;
mod reading;
mod seeking;
mod shell;
mod single_steps;
mod tenants;
