//! What all formats need of files: mapped inputs, outputs that appear whole or not at all, NumPy arrays, and sample inputs.

mod mapping;
mod members;
pub mod npy;
pub mod npz;
pub mod samples;
mod staged;

pub use mapping::{Mapping, stand_in};
pub use members::{Member, members};
pub use staged::StagedFile;

/// Why a file cannot be read, as a phrase.
pub type Problem = Box<dyn std::error::Error + Send + Sync>;

/// In lower case, and empty if there is none.
pub fn extension(path: &std::path::Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
