//! Constant propagation. A device should not compute at each run what is known now, so unlike
//! `simplify` this does not weigh the size of the file.

use graphlathe_ir::{NodeId, Op, Tensor, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use crate::passes::emit::finish_with;
use crate::passes::matchers::{axis_of, result_sizes, sizes};

pub const RULES: &[Rule] = &[
    Rule { name: "precompute", roots: &[], rewrite: precompute },
    Rule {
        name: "precompute",
        roots: &[Op::Slice, Op::Split, Op::Transpose],
        rewrite: view_of_recipe,
    },
    Rule { name: "precompute", roots: &[Op::Gather], rewrite: large_gather },
    Rule { name: "fill-as-expand", roots: &[Op::ConstantOfShape], rewrite: fill },
];

fn precompute(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(patch[node].operands().all(|x| patch.constant(x).is_some()))?;
    matches(patch[node].operands().next().is_some() && patch[node].kind().is_standard())?;
    patch.retype(node)?;
    let tensors = graphlathe_passes::evaluate(patch, node).ok().or_no_match()?;
    let constants = tensors.into_iter().map(|tensor| patch.add_constant(tensor)).collect();
    finish_with(patch, constants)
}

/// A large weight that is computed as it is read does not allow every view. This computes it now, so
/// that the view can be taken of its bytes.
fn view_of_recipe(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let recipe = patch.constant(x).or_no_match()?;
    matches(recipe.as_bytes().is_none())?;
    let bytes = recipe.bytes().into_owned().into();
    let computed = Tensor::from_bytes(recipe.dtype(), recipe.shape(), bytes).ok().or_no_match()?;
    let computed = patch.add_constant(computed);
    let results = patch.emit_like_all(node, &[(0, computed)], Vec::new());
    finish_with(patch, results)
}

/// Rows of a weight that is too large for the folding kernels, such as a table of positions.
fn large_gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, indices] = patch.operands(node)?;
    let result = patch.result(node)?;
    let table = patch.constant(x).or_no_match()?;
    let indices = patch.ints(indices).or_no_match()?;
    let axis = axis_of(patch, node)?;
    let size = sizes(patch, x)?[axis];
    let row_length = table.shape()[axis + 1..].iter().product::<usize>();
    let shape = sizes(patch, result)?.into_iter().map(|size| size as usize).collect_vec();
    matches(indices.len() as i64 <= 2 * size && table.dtype().bits() >= 8)?;
    matches(indices.iter().all(|index| (-size..size).contains(index)))?;
    let mut bytes = Vec::new();
    for block in (0..table.len()).step_by(size as usize * row_length) {
        for start in
            indices.iter().map(|index| block + index.rem_euclid(size) as usize * row_length)
        {
            bytes.extend_from_slice(&table.read(start..start + row_length));
        }
    }
    let rows = Tensor::from_bytes(table.dtype(), &shape, bytes.into()).ok().or_no_match()?;
    let rows = patch.add_constant(rows);
    patch.finish(rows)
}

fn fill(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let shape = result_sizes(patch, node)?;
    let value = patch[node].tensor("value").cloned().unwrap_or(Tensor::vector(&[0f32]));
    let y = op!(patch, Expand(value, shape));
    patch.finish(y)
}
