//! A Durable Streams server on PostgreSQL or SQLite.
