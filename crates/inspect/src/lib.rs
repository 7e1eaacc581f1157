//! Comparisons, statistics and pictures of models. Nothing here opens a file or links a runtime.

mod category;
pub mod picture;
mod text;

pub use category::Category;
