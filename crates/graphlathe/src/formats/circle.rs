//! Legalizes a model for Circle, and writes it.

use graphlathe_ir::Model;

use super::Written;
use crate::Destination;
use crate::files::Cause;

pub(crate) fn save(_: &Model, destination: &Destination) -> Result<Written, Cause> {
    destination.stage(destination.path())?;
    Err("Circle cannot be written yet".into())
}
