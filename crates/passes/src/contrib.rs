//! com.microsoft operators that have a standard twin.

use graphlathe_ir::{Attribute, NodeId, ValueId, attrs};

use crate::manager::PassInfo;
use crate::rewrite::{Matching, Operand, OrDecline, Patch, Rewrite, Rule, ensure};

const TWINNED: &[&str] = &[
    "com.microsoft.DequantizeLinear",
    "com.microsoft.ExpandDims",
    "com.microsoft.FastGelu",
    "com.microsoft.GatherND",
    "com.microsoft.Gelu",
    "com.microsoft.GridSample",
    "com.microsoft.QuantizeLinear",
    "com.microsoft.QuickGelu",
    "com.microsoft.Range",
    "com.microsoft.Trilu",
];

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![PassInfo::of_rules(
        "standardize-contrib",
        "Replaces com.microsoft operators by standard ones that mean the same and that the opset has.",
        vec![Rule { name: "standardize-contrib", roots: TWINNED, rewrite: standardize }],
    )]
}

fn standardize(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = standard_twin(patch, node)?;
    let standard = patch.producer(result).or_no_match()?;
    ensure(
        crate::opset::is_native(patch, standard, patch.target),
        "the opset has no such standard operator",
    )?;
    patch.finish(result)
}

/// Adds the standard node that means the same, and gives its result.
pub(crate) fn standard_twin(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let source = patch[node].clone();
    ensure(TWINNED.contains(&source.op.to_string().as_str()), "no spelling of it is known")?;
    let mut inputs: Vec<Operand> = source.inputs().iter().map(|&input| input.into()).collect();
    let (name, attributes): (_, Vec<Attribute>) = match source.op.name() {
        "FastGelu" => {
            ensure(source.input(1).is_none(), "the standard Gelu takes no bias")?;
            ("Gelu", attrs![approximate = "tanh"])
        }
        "QuickGelu" => ("Swish", attrs![alpha = source.float("alpha").or_no_match()?]),
        "GridSample" => {
            let mode = source.string("mode").or_no_match()?.trim_start_matches("bi");
            let others =
                source.attributes().iter().filter(|attribute| attribute.name != "mode").cloned();
            ("GridSample", others.chain(attrs![mode = mode]).collect())
        }
        "ExpandDims" => {
            inputs[1] = patch.constant_ints(node, 1)?.or_no_match()?.into();
            ("Unsqueeze", Vec::new())
        }
        "Range" => {
            ensure(
                source.operands().all(|value| patch[value].ty.rank() == Some(0)),
                "the standard Range takes scalars",
            )?;
            inputs.truncate(2);
            inputs.push(source.input(2).map_or(Operand::Number(1.0), Operand::Value));
            ("Range", Vec::new())
        }
        name @ ("QuantizeLinear" | "DequantizeLinear") => {
            let per_tensor = source.input(1).is_some_and(|scale| patch[scale].ty.rank() == Some(0));
            ensure(
                per_tensor || source.int("axis").is_some(),
                "without an axis the standard operator would take axis 1",
            )?;
            (name, if per_tensor { Vec::new() } else { source.attributes().to_vec() })
        }
        name => (name, source.attributes().to_vec()),
    };
    Ok(patch.emit(name, inputs, attributes))
}
