//! Reads torch.export archives into the graphlathe IR.

/// Weights are views of the mapped file, which must not be changed in place while the model is alive.
pub fn read_file(_: &std::path::Path) -> Result<graphlathe_ir::Model, std::io::Error> {
    Err(std::io::Error::other("torch.export archives cannot be read yet"))
}
