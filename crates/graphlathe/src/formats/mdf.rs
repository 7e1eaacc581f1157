//! Legalizes a model for ModECI MDF, and writes it.

use graphlathe_ir::Model;

use super::Written;
use crate::Destination;
use crate::files::Cause;

pub(crate) fn save(_: &Model, destination: &Destination) -> Result<Written, Cause> {
    destination.stage(destination.path())?;
    Err("ModECI MDF cannot be written yet".into())
}

pub(crate) fn is_named(path: &std::path::Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".mdf.json", ".mdf.yaml", ".mdf.yml"].iter().any(|ending| name.ends_with(ending))
}
