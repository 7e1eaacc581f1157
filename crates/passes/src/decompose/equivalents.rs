//! com.microsoft operators that mean the same as one standard operator.

use graphlathe_ir::{NodeId, Op, Operand, ValueId, attrs};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};

/// The operators that [`standard_equivalent`] knows.
pub const HAVE_EQUIVALENT: &[Op] = &[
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
pub fn standard_equivalent(patch: &mut Patch<'_>, node: NodeId) -> Rewrite<ValueId> {
    let source = patch[node].clone();
    ensure(HAVE_EQUIVALENT.contains(&source.op.id()), "no spelling of it is known")?;
    let mut inputs: Vec<Operand> = source.inputs().iter().map(|&input| input.into()).collect();
    let mut attributes = source.attributes().to_vec();
    let op = match source.op.id() {
        Op::MsFastGelu => {
            ensure(source.input(1).is_none(), "the standard Gelu takes no bias")?;
            attributes = attrs![approximate = "tanh"];
            Op::Gelu
        }
        Op::MsQuickGelu => {
            attributes = attrs![alpha = source.float("alpha").or_no_match()?];
            Op::Swish
        }
        Op::MsGridSample => {
            // The standard calls "bilinear" and "bicubic" "linear" and "cubic".
            let mode = source.string("mode").or_no_match()?.trim_start_matches("bi");
            attributes.retain(|attribute| attribute.name != "mode");
            attributes.extend(attrs![mode = mode]);
            Op::GridSample
        }
        Op::MsExpandDims => {
            inputs[1] = patch.constant_ints(node, 1)?.or_no_match()?.into();
            attributes.clear();
            Op::Unsqueeze
        }
        Op::MsRange => {
            let takes_scalars = source.operands().all(|value| patch[value].ty.rank() == Some(0));
            ensure(takes_scalars, "the standard Range takes scalars")?;
            inputs.truncate(2);
            inputs.push(source.input(2).map_or(Operand::Number(1.0), Operand::Value));
            attributes.clear();
            Op::Range
        }
        op @ (Op::MsQuantizeLinear | Op::MsDequantizeLinear) => {
            let per_tensor = source.input(1).is_some_and(|scale| patch[scale].ty.rank() == Some(0));
            let is_defined = per_tensor || source.int("axis").is_some();
            ensure(is_defined, "without an axis the standard operator would take axis 1")?;
            if per_tensor {
                attributes.clear();
            }
            op.namesake()
        }
        op => op.namesake(),
    };
    Ok(patch.emit(op, inputs, attributes))
}
