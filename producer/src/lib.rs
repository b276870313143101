//! An exactly-once producer and a resumable reader for Durable Streams servers.
