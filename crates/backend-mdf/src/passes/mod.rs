//! The target and the passes for ModECI MDF, whose engine runs one ONNX operator at a time.

mod engine;
mod recurrent;
mod rules;
mod set_aside;

use graphlathe_ir::{Model, Op};
use graphlathe_passes::{decompose, halves};
use graphlathe_rewrite::manager::PassInfo;
use graphlathe_rewrite::{Context, Contrib, Error, Gap, Target};

pub use engine::{caveats, obstacle};

/// The passes that fit a clean model to the engine. What the first `fit-mdf` spells out is folded,
/// and the second mends what folding brought back.
pub const PIPELINE: &str = "widen-halves,fit-mdf,fixpoint(simplify,share),fit-mdf,remove-dead,\
    set-aside-inexpressible,legalize";

/// The engine asks for one result for each formal output, so it gets only the first part of a Split.
const MISSING: [Op; 1] = [Op::Split];

/// What the engine runs, at the opset that it always uses.
pub fn target(opset: i64) -> Target {
    Target {
        preferred: Vec::new(),
        missing: MISSING.map(|op| Gap { op, version: None, dtype: None }).into(),
        contrib: Contrib::Avoids,
        ..Target::default().at_opset(opset)
    }
}

/// The passes, for a registry.
pub fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::new("widen-halves", "Turns every f16 and bf16 value into f32.", widen)
            .canonical(),
        PassInfo::of_essential_rules(
            "fit-mdf",
            "Spells out what the target lacks, and what MDF's engine would get wrong.",
            [recurrent::RULES, rules::RULES, &[decompose::RULE]].concat(),
        ),
        PassInfo::new(
            "set-aside-inexpressible",
            "Makes custom operators of the nodes that the target's opset cannot express.",
            set_aside::run,
        )
        .canonical(),
    ]
}

/// The engine cannot give an f16 or bf16 result, so such a model is computed in f32.
fn widen(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let widened = halves::widen(&mut model.graph);
    context.count("widen-halves", widened);
    if widened > 0 {
        context.note("f16 and bf16 values have become f32, inputs and outputs too");
    }
    Ok(())
}
