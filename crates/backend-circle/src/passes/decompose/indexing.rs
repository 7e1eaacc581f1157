//! Gathers. onert has only the plain GATHER, so each is one from a table of rows.

use graphlathe_ir::{DType, NodeId, Op, Tensor, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use crate::passes::emit::{Run, affordable, axis_of, count, reshape, sizes, slice, sum};

pub const RULES: &[Rule] = &[
    Rule { name: "gather-as-slice", roots: &[Op::Gather], rewrite: gather_as_slice },
    Rule { name: "gather-rows", roots: &[Op::GatherElements, Op::GatherND], rewrite: gather },
    Rule { name: "one-hot", roots: &[Op::OneHot], rewrite: one_hot },
];

/// Constant indices that ascend evenly, or a single one.
fn gather_as_slice(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, indices] = patch.operands(node)?;
    let axis = axis_of(patch, node)?;
    let (known, size) = (patch.ints(indices).or_no_match()?, sizes(patch, x)?[axis]);
    matches(known.iter().all(|index| (-size..size).contains(index)))?;
    let known = known.into_iter().map(|index| index.rem_euclid(size)).collect_vec();
    let start = *known.first().or_no_match()?;
    let run =
        Run { start, length: known.len() as i64, step: known.get(1).map_or(1, |x| x - start) };
    matches(run.step > 0 && run.positions().eq(known))?;
    let part = slice(patch, x, axis, run);
    let y = reshape(patch, part, &sizes(patch, patch.result(node)?)?);
    patch.finish(y)
}

/// `0, step, 2 * step, ...` along one axis of a tensor of `rank`.
pub fn ramp(length: i64, step: i64, axis: usize, rank: usize) -> Rewrite<Tensor> {
    affordable(length)?;
    let mut shape = vec![1; rank];
    shape[axis] = length as usize;
    Ok(Tensor::new(&shape, (0..length).map(|index| (index * step) as i32)))
}

/// Indices into an axis of `size` as i32, counted from the front.
pub fn counted(patch: &mut Patch<'_>, indices: ValueId, size: i64) -> ValueId {
    let indices = patch.cast(indices, DType::I32);
    let negative = op!(patch, Cast(op!(patch, Less(indices, 0.0)); to = DType::I32));
    op!(patch, Add(indices, op!(patch, Mul(negative, size as f64))))
}

/// A node's data as a table of rows, and the numbers of the rows that its indices mean.
pub fn rows(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<(ValueId, ValueId)> {
    let ([x, indices], node) = (patch.operands(id)?, patch[id].clone());
    let (shape, own) = (sizes(patch, x)?, sizes(patch, indices)?);
    let is_elements = matches!(node.kind(), Op::GatherElements | Op::ScatterElements);
    // Each axis of the table is indexed by a part of the indices, or by their own position.
    let (depth, given) = if is_elements {
        let axis = axis_of(patch, id)?;
        let fits = |(other, (own, size)): (usize, (&i64, &i64))| other == axis || own <= size;
        let inside = own.len() == shape.len() && own.iter().zip(&shape).enumerate().all(fits);
        ensure(inside, "its indices do not fit its data")?;
        (shape.len(), axis..axis + 1)
    } else {
        let batch = usize::try_from(node.int("batch_dims").unwrap_or(0)).ok().or_no_match()?;
        ensure(own.get(..batch) == shape.get(..batch), "its batch axes differ")?;
        let depth = batch + *own.last().or_no_match()? as usize;
        (depth, batch..depth)
    };
    ensure(depth <= shape.len() && given.start < own.len(), "its indices do not fit its data")?;
    let term = |axis: usize| {
        let step = count(&shape[axis + 1..depth]);
        if !given.contains(&axis) {
            let length = *own.get(axis).or_no_match()?;
            return Ok(patch.add_constant(ramp(length, step, axis, own.len())?));
        }
        let component = Run::of((axis - given.start) as i64, 1);
        let part =
            if is_elements { indices } else { slice(patch, indices, own.len() - 1, component) };
        Ok(op!(patch, Mul(counted(patch, part, shape[axis]), step as f64)))
    };
    let terms = (0..depth).map(term).try_collect()?;
    let numbers = sum(patch, terms)?;
    let table = reshape(patch, x, &[count(&shape[..depth]), count(&shape[depth..])]);
    Ok((table, reshape(patch, numbers, &[count(&sizes(patch, numbers)?)])))
}

fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let (table, numbers) = rows(patch, node)?;
    let taken = op!(patch, Gather(table, numbers));
    let y = reshape(patch, taken, &sizes(patch, patch.result(node)?)?);
    patch.finish(y)
}

fn one_hot(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([indices, _, values], result) = (patch.operands(node)?, patch.result(node)?);
    let mut shape = sizes(patch, result)?;
    let axis = patch.axis(result, patch[node].int("axis").or_no_match()?)? as usize;
    let depth = std::mem::replace(&mut shape[axis], 1);
    // An index that is out of range hits nothing, so it must not be narrowed into range.
    let indices = op!(patch, Cast(reshape(patch, indices, &shape); to = DType::I64));
    let classes = op!(patch, Cast(ramp(depth, 1, axis, shape.len())?; to = DType::I64));
    let from_back = op!(patch, Sub(classes, depth));
    let hit =
        op!(patch, Or(op!(patch, Equal(indices, classes)), op!(patch, Equal(indices, from_back))));
    let [off, on] = [0, 1].map(|which| slice(patch, values, 0, Run::of(which, 1)));
    let y = op!(patch, Where(hit, on, off));
    patch.finish(y)
}
