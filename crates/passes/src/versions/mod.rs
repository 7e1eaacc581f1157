//! Moves one node between the versions of its operator. Nothing else knows what changed between them.

mod batched_scan;
mod draft;
pub(crate) mod lift;
pub(crate) mod lower;

pub use lower::is_native;
