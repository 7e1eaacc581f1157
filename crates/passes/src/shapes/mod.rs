//! Passes about the shapes of values: inferring them, and fixing those of the inputs.

mod fix;
mod outputs;

use graphlathe_ir::Model;
use graphlathe_ir::infer::{infer, infer_again};
use graphlathe_ir::verify::{Stage, verify};
use graphlathe_rewrite::manager::{Options, PassInfo};
use graphlathe_rewrite::{Context, Error, Form};

use crate::sanitize::structure;
use fix::FixShapes;
use outputs::refine_outputs;

pub(crate) fn passes() -> Vec<PassInfo> {
    let infer_shapes = |options: &Options| {
        let refine = options.get("outputs")?.unwrap_or(true);
        Ok(move |model: &mut Model, context: &mut Context<'_>| {
            establish_types(model, context)?;
            if refine {
                refine_outputs(&mut model.graph);
            }
            Ok(())
        })
    };
    let fix_shapes = |options: &Options| {
        Ok(FixShapes { inputs: options.all("input")?, dims: options.all("dim")? })
    };
    vec![
        PassInfo::with_options(
            "infer-shapes",
            "Works out the type and shape of every value.",
            infer_shapes,
        )
        .option("outputs", "false leaves the declared shapes of the model's outputs as they are"),
        PassInfo::with_options(
            "fix-shapes",
            "Fixes or renames dimensions of the inputs.",
            fix_shapes,
        )
        .option(
            "input",
            "\"NAME=1,3,224,224\": the shape of an input; an axis can also be a name; repeatable",
        )
        .option("dim", "\"batch=1\" fixes a named dimension, \"batch=N\" renames it; repeatable"),
    ]
}

/// Sorts the model and infers its types. The first time, it also holds them against the schemas.
pub fn establish_types(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if context.form > Form::Raw {
        return Ok(infer_again(model)?);
    }
    structure::sort(model, context)?;
    structure::prune_outputs(model, context)?;
    let shapes = infer(model);
    let mut problems =
        verify(model, Stage::Sanitized).err().map(|found| found.0).unwrap_or_default();
    problems.extend(shapes.err().into_iter().flat_map(|found| found.0));
    context.form = Form::Typed;
    Ok(graphlathe_ir::verify::Diagnostics::check(problems)?)
}
