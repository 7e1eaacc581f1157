//! Constant propagation. A device should not compute at each run what is known now, so unlike
//! `simplify` this does not weigh the size of the file.

use graphlathe_ir::{NodeId, Op, Tensor, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use crate::passes::emit::{axis_of, sizes};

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
    let constants =
        tensors.into_iter().map(|tensor| Some(patch.add_constant(tensor))).collect_vec();
    patch.finish_all(&constants)
}

/// A large weight that is itself computed as it is read, and cannot be viewed in this way.
fn view_of_recipe(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let recipe = patch.constant(x).filter(|tensor| tensor.as_bytes().is_none()).or_no_match()?;
    let held =
        Tensor::from_bytes(recipe.dtype(), recipe.shape(), recipe.bytes().into_owned().into());
    let held = patch.add_constant(held.ok().or_no_match()?);
    let results = patch.emit_like_all(node, &[(0, held)], Vec::new());
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

/// Rows of a weight that is too large for the folding kernels, such as a table of positions.
fn large_gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x, indices], result) = (patch.operands(node)?, patch.result(node)?);
    let (table, indices) = patch.constant(x).zip(patch.ints(indices)).or_no_match()?;
    let axis = axis_of(patch, node)?;
    let (size, run) = (sizes(patch, x)?[axis], table.shape()[axis + 1..].iter().product::<usize>());
    let shape = sizes(patch, result)?.into_iter().map(|size| size as usize).collect_vec();
    matches(indices.len() as i64 <= 2 * size && table.dtype().bits() >= 8)?;
    matches(indices.iter().all(|index| (-size..size).contains(index)))?;
    let mut bytes = Vec::new();
    for block in (0..table.len()).step_by(size as usize * run) {
        for start in indices.iter().map(|index| block + index.rem_euclid(size) as usize * run) {
            bytes.extend_from_slice(&table.read(start..start + run));
        }
    }
    let rows = Tensor::from_bytes(table.dtype(), &shape, bytes.into()).ok().or_no_match()?;
    let rows = patch.add_constant(rows);
    patch.finish(rows)
}

fn fill(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let shape = sizes(patch, patch.result(node)?)?;
    let value = patch[node].tensor("value").cloned().unwrap_or(Tensor::vector(&[0f32]));
    let y = op!(patch, Expand(value, shape));
    patch.finish(y)
}
