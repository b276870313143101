//! The client commands and the library's examples, run as their users run them.

mod appending;
mod connecting;
mod examples;
mod faults;
mod managing;
mod reading;
mod shell;
