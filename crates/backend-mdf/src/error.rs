//! Why a model cannot be written.

use graphlathe_ir::Name;

/// Why a model cannot be written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// MDF has only dense arrays.
    #[error("the weight {0:?} is sparse, and MDF has only dense arrays")]
    Sparse(Name),
}
