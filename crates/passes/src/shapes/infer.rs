//! Inference of types and shapes, as a pass.

use graphlathe_ir::Model;
use graphlathe_ir::infer::{infer, infer_again};
use graphlathe_ir::verify::{Diagnostics, Stage, verify};
use graphlathe_rewrite::manager::{Options, Pass};
use graphlathe_rewrite::{Context, Error, Form};

use super::outputs::refine_outputs;
use crate::sanitize::structure;

/// The pass. Unless its option `outputs` is false, it also refines the declared types of outputs.
pub fn infer_shapes(options: &Options) -> Result<impl Pass + use<>, Error> {
    let refines_outputs = options.get("outputs")?.unwrap_or(true);
    Ok(move |model: &mut Model, context: &mut Context<'_>| {
        establish_types(model, context)?;
        if refines_outputs {
            refine_outputs(&mut model.graph);
        }
        Ok(())
    })
}

/// Infers the model's types. A raw model is sorted first, and checked against the schemas after.
pub fn establish_types(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if context.form > Form::Raw {
        return Ok(infer_again(model)?);
    }
    structure::sort(model, context)?;
    structure::prune_outputs(model, context)?;
    let inferred = infer(model);
    let verified = verify(model, Stage::Sanitized);
    context.form = Form::Typed;
    // A node that breaks its schema often fails inference too, so the verifier's findings go first.
    let mut problems = Vec::new();
    for outcome in [verified, inferred] {
        if let Err(Diagnostics(found)) = outcome {
            problems.extend(found);
        }
    }
    Ok(Diagnostics::check(problems)?)
}
