//! What all formats need of files: mapped inputs, outputs that appear whole or not at all, NumPy
//! arrays, YAML and JSON that Python reads, and sample inputs.

mod access;
pub mod cleanup;
mod document;
mod dtype_names;
mod folder;
mod input;
mod lock;
mod mapping;
mod members;
pub mod npy;
pub mod npz;
mod paths;
mod residence;
pub mod samples;
mod staged;
mod stow;
mod together;

pub use access::Readers;
pub use document::{Syntax, write_text};
pub use dtype_names::{python_dtype, python_name};
pub use folder::StagedFolder;
pub use input::InputFile;
pub use lock::FolderLock;
pub use mapping::{Mapping, stand_in};
pub use members::{Member, members};
pub use paths::{entries, entry, extension, folder_of};
pub use staged::StagedFile;
pub use stow::stow;

/// Why a file cannot be read, as a phrase.
pub type Problem = Box<dyn std::error::Error + Send + Sync>;
