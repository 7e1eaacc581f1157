//! Nodes that do nothing, or whose result is known.

use graphlathe_ir::{DType, NodeId, Tensor};

use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

pub const RULES: [Rule; 5] = [
    Rule { name: "known-integers", roots: &[], rewrite: known_integers },
    Rule { name: "identity", roots: &["Identity"], rewrite: identity },
    Rule { name: "cast-like", roots: &["CastLike"], rewrite: cast_like },
    Rule { name: "same-cast", roots: &["Cast"], rewrite: same_cast },
    Rule { name: "cast-scalar", roots: &["Cast"], rewrite: cast_scalar },
];

/// Shape arithmetic whose result is the same for all inputs.
fn known_integers(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = patch.result(node)?;
    matches(
        patch[node].outputs().len() == 1
            && patch[result].contents.is_some()
            && !patch.is_output(result),
    )?;
    let (values, shape) = patch.ints(result).zip(patch[result].ty.fixed_shape()).or_no_match()?;
    let constant = Tensor::from_i64s(patch.dtype(result)?, &shape, values).or_no_match()?;
    let constant = patch.add_constant(constant);
    patch.finish(constant)
}

fn identity(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    patch.finish(x)
}

fn cast_like(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, like] = patch.operands(node)?;
    matches(patch[node].attributes().is_empty())?;
    let cast = op!(patch, Cast(x; to = patch.dtype(like)?));
    patch.finish(cast)
}

fn same_cast(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    matches(patch[x].ty.dtype().is_some_and(|dtype| Some(dtype) == patch[node].dtype("to")))?;
    patch.finish(x)
}

fn cast_scalar(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let (tensor, to) = patch
        .constant(x)
        .zip(patch[node].dtype("to").filter(|to| DType::is_float(*to)))
        .or_no_match()?;
    let folded =
        Tensor::from_f64s(to, tensor.shape(), [tensor.item().or_no_match()?]).or_no_match()?;
    let folded = patch.add_constant(folded);
    patch.finish(folded)
}
