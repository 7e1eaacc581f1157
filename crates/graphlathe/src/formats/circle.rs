//! Legalizes a model for Circle, and writes it.

use graphlathe_backend_circle::{Layout, passes as circle};
use graphlathe_ir::Model;
use graphlathe_rewrite::manager::{PassManager, Pipeline};
use graphlathe_rewrite::{Context, Error};

use super::{Staged, Staging};
use crate::error::Cause;
use crate::pipelines::CLEAN;

pub(crate) fn stage(model: &Model, staging: &Staging<'_>) -> Result<Staged, Cause> {
    let (mut model, mut context) = (model.clone(), Context::new(circle::target(), model));
    PassManager::new(&crate::registry()).run(&pipeline(&model)?, &mut model, &mut context)?;
    let layout = Layout::new(&model)?;
    let file = staging.model_file(|file| file.fill(|out| layout.write(out)))?;
    if layout.is_large() {
        context.note("onert loads no file of over 2 GB");
    }
    Ok(Staged {
        notes: context.findings.notes.into_iter().map(|note| note.text).collect(),
        ..Staged::single(file)?
    })
}

fn pipeline(model: &Model) -> Result<Pipeline, Error> {
    match model.opsets.get(circle::DOMAIN) {
        // It has been legalized, and the other passes know nothing of quantized types.
        Some(_) => circle::FINISH.parse(),
        None => [circle::PREPARE, CLEAN, circle::LEGALIZE, circle::FINISH].join(",").parse(),
    }
}
