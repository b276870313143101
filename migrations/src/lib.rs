//! The database schemas of the Tailwater server.
