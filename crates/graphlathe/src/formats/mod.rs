//! The formats that a model has to be legalized for before a back end can write it.

pub(crate) mod circle;
pub(crate) mod mdf;

pub(crate) struct Written {
    pub bytes: u64,
    /// Whether weights went to a second file.
    pub external_data: bool,
    pub notes: Vec<String>,
}
