//! The read path: load a head, find a place, plan a page, and fetch its bytes a slice at a time.

mod archive;
mod cache;
mod data;
mod demand;
mod loader;
mod locate;
mod matching;
mod offsets;
mod page;
mod plan;
mod slices;
mod times;

pub use data::Data;
pub(super) use data::damaged;
pub use offsets::with_current_token;
pub use page::{Page, PageLimits};
pub use slices::Slices;
