//! Legalizes a model for Circle, and writes it.

use graphlathe_backend_circle::Layout;
use graphlathe_ir::Model;
use graphlathe_passes::manager::{PassManager, Pipeline, Registry};
use graphlathe_passes::{Context, Error, circle};

use super::{Written, fill};
use crate::Destination;
use crate::files::Cause;
use crate::pipelines::CLEAN;

pub(crate) fn save(model: &Model, destination: &Destination) -> Result<Written, Cause> {
    let mut staged = destination.stage(destination.path())?;
    let (mut model, mut context) = (model.clone(), Context::new(circle::target()));
    PassManager::new(&Registry::default()).run(&pipeline(&model)?, &mut model, &mut context)?;
    let layout = Layout::new(&model)?;
    let bytes = fill(&mut staged, |out| layout.write(out))?;
    staged.commit()?;
    if layout.is_large() {
        context.note("onert loads no file of over 2 GB".into());
    }
    let notes = context.findings.notes;
    Ok(Written { bytes, external_data: false, notes })
}

fn pipeline(model: &Model) -> Result<Pipeline, Error> {
    match model.opsets.get(circle::DOMAIN) {
        // It has been legalized, and the other passes know nothing of quantized types.
        Some(_) => circle::FINISH.parse(),
        None => [circle::PREPARE, CLEAN, circle::LEGALIZE, circle::FINISH].join(",").parse(),
    }
}
