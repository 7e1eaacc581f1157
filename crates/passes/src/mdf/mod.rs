//! The target and the passes for ModECI MDF, whose engine runs one ONNX operator at a time.

mod engine;
mod recurrent;
mod rules;

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::{Model, Op};

use crate::manager::PassInfo;
use crate::opset::{self, decompose};
use crate::rewrite::{self, Need};
use crate::{Context, Contrib, Error, Gap, Target, halves};
pub use engine::{caveats, obstacle};

/// The passes that fit a clean model to the engine. What the first `fit-mdf` spells out is folded,
/// and the second mends what folding brought back.
pub const PIPELINE: &str = "widen-halves,fit-mdf,fixpoint(simplify,share),fit-mdf,remove-dead,\
    set-aside-inexpressible,legalize";

/// The engine asks for one result for each formal output, so it gets only the first part of a Split.
const MISSING: [&str; 1] = ["Split"];

/// What the engine runs, at the opset that it always uses.
pub fn target(model: &Model, opset: i64) -> Target {
    Target {
        preferred: Vec::new(),
        missing: MISSING.map(|op| Gap { op, version: None, dtype: None }).into(),
        contrib: Contrib::None,
        ..Target::onnx(model).at_opset(opset)
    }
}

pub(crate) fn passes() -> Vec<PassInfo> {
    let passes = [
        PassInfo::new("widen-halves", "Turns every f16 and bf16 value into f32.", widen),
        PassInfo::new(
            "fit-mdf",
            "Spells out what the target lacks, and what MDF's engine would get wrong.",
            fit,
        ),
        PassInfo::new(
            "set-aside-inexpressible",
            "Makes custom operators of the nodes that the target's opset cannot express.",
            set_aside,
        ),
    ];
    passes.map(PassInfo::canonical).into()
}

/// The engine cannot give an f16 or bf16 result, so such a model is computed in f32.
fn widen(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let widened = halves::widen(&mut model.graph);
    context.count("widen-halves", widened);
    if widened > 0 {
        context.note("f16 and bf16 values have become f32, inputs and outputs too".into());
    }
    Ok(())
}

fn fit(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let rules = [recurrent::RULES, rules::RULES, &[decompose::RULE]].concat();
    rewrite::apply(&mut model.graph, context, &rules, Need::Essential);
    Ok(())
}

/// The file can still describe such a node. Its domain says which version it was.
fn set_aside(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    for node in graph.walk() {
        let schema = graph[node].op.schema().filter(|schema| schema.dialect.domain == STANDARD);
        if let Some(schema) = schema.filter(|_| !opset::is_native(graph, node, &context.target)) {
            let domain = format!("{}{}", engine::SET_ASIDE, schema.since);
            graph[node].op = Op::opaque(&domain, schema.name, "");
            context.count("set-aside-inexpressible", 1);
        }
    }
    // The com.microsoft nodes that are left could not be spelled out, and stay too.
    context.target.contrib = Contrib::Prefers(Vec::new());
    Ok(())
}
