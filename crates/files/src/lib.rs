//! Mapped input files, and output files that appear whole or not at all.

mod mapping;
mod staged;

pub use mapping::Mapping;
pub use staged::StagedFile;
