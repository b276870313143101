//! Subscriptions, from outside. Every webhook goes to a receiver that the test started on loopback.

mod access;
mod kit;
mod library;
mod managing;
mod pull;
mod recovery;
mod signing;
mod webhooks;
