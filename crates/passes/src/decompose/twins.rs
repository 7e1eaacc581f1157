//! com.microsoft operators that have a standard twin.

use graphlathe_ir::{Attribute, NodeId, Op, Operand, ValueId, attrs};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

pub const TWINNED: &[Op] = &[
    Op::MsDequantizeLinear,
    Op::MsExpandDims,
    Op::MsFastGelu,
    Op::MsGatherND,
    Op::MsGelu,
    Op::MsGridSample,
    Op::MsQuantizeLinear,
    Op::MsQuickGelu,
    Op::MsRange,
    Op::MsTrilu,
];

/// Adds the standard node that means the same, and gives its result.
pub(crate) fn standard_twin(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let source = patch[node].clone();
    ensure(TWINNED.contains(&source.op.id()), "no spelling of it is known")?;
    let mut inputs: Vec<Operand> = source.inputs().iter().map(|&input| input.into()).collect();
    let (name, attributes): (_, Vec<Attribute>) = match source.op.id().namesake() {
        Op::MsFastGelu => {
            ensure(source.input(1).is_none(), "the standard Gelu takes no bias")?;
            (Op::Gelu, attrs![approximate = "tanh"])
        }
        Op::MsQuickGelu => (Op::Swish, attrs![alpha = source.float("alpha").or_no_match()?]),
        Op::GridSample => {
            let mode = source.string("mode").or_no_match()?.trim_start_matches("bi");
            let others =
                source.attributes().iter().filter(|attribute| attribute.name != "mode").cloned();
            (Op::GridSample, others.chain(attrs![mode = mode]).collect())
        }
        Op::MsExpandDims => {
            inputs[1] = patch.constant_ints(node, 1)?.or_no_match()?.into();
            (Op::Unsqueeze, Vec::new())
        }
        Op::Range => {
            ensure(
                source.operands().all(|value| patch[value].ty.rank() == Some(0)),
                "the standard Range takes scalars",
            )?;
            inputs.truncate(2);
            inputs.push(source.input(2).map_or(Operand::Number(1.0), Operand::Value));
            (Op::Range, Vec::new())
        }
        name @ (Op::QuantizeLinear | Op::DequantizeLinear) => {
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
