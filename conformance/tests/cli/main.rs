//! The client commands and the library's examples, run as their users run them.

mod appending;
mod closing;
mod compacting;
mod completions;
mod connecting;
mod examples;
mod faults;
mod kubernetes;
mod managing;
mod reading;
mod seeking;
mod shell;
mod single_steps;
mod tenants;
