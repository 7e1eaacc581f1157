//! Writes a lowered model as Circle.

use graphlathe_backend_circle::Layout;
use graphlathe_ir::Model;

use super::staging::{Staged, Staging};
use crate::error::Cause;

pub(crate) fn stage(model: &Model, staging: &Staging<'_>) -> Result<Staged, Cause> {
    let layout = Layout::new(model)?;
    let mut staged =
        Staged::single(staging.model_file(|file| file.fill(|out| layout.write(out)))?)?;
    if layout.is_large() {
        staged.notes.push("onert loads no file of over 2 GB".into());
    }
    Ok(staged)
}
