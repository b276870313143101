//! Many tenants on one deployment: what each takes up, its quotas, and its erasure.

mod erasure;
mod kit;
mod quotas;
mod usage;
