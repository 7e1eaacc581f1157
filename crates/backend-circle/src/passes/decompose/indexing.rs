//! Gathers. onert has only the plain GATHER, so each is one from a table of rows.

use graphlathe_ir::{DType, NodeId, Op, Tensor, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

use crate::passes::axes::{Run, element_count};
use crate::passes::emit::{check_table_size, finish_reshaped, reshape, slice, sum};
use crate::passes::matchers::{axis_of, sizes};

pub const RULES: &[Rule] = &[
    Rule { name: "gather-as-slice", roots: &[Op::Gather], rewrite: gather_as_slice },
    Rule { name: "gather-rows", roots: &[Op::GatherElements, Op::GatherND], rewrite: gather },
    Rule { name: "one-hot", roots: &[Op::OneHot], rewrite: one_hot },
];

/// Constant indices that ascend evenly, or a single one.
fn gather_as_slice(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, indices] = patch.operands(node)?;
    let axis = axis_of(patch, node)?;
    let known = patch.ints(indices).or_no_match()?;
    let size = sizes(patch, x)?[axis];
    matches(known.iter().all(|index| (-size..size).contains(index)))?;
    let known = known.into_iter().map(|index| index.rem_euclid(size)).collect_vec();
    let start = *known.first().or_no_match()?;
    let step = known.get(1).map_or(1, |second| second - start);
    let run = Run { start, length: known.len() as i64, step };
    matches(run.step > 0 && run.positions().eq(known))?;
    let part = slice(patch, x, axis, run);
    finish_reshaped(patch, node, part)
}

/// `0, step, 2 * step, ...` along one axis of a tensor of `rank`.
pub fn ramp(length: i64, step: i64, axis: usize, rank: usize) -> Rewrite<Tensor> {
    check_table_size(length)?;
    let mut shape = vec![1; rank];
    shape[axis] = length as usize;
    Ok(Tensor::new(&shape, (0..length).map(|index| (index * step) as i32)))
}

/// Indices into an axis of `size` as i32, counted from the front.
pub fn from_front_i32(patch: &mut Patch<'_>, indices: ValueId, size: i64) -> ValueId {
    let indices = patch.cast(indices, DType::I32);
    let negative = op!(patch, Cast(op!(patch, Less(indices, 0.0)); to = DType::I32));
    op!(patch, Add(indices, op!(patch, Mul(negative, size as f64))))
}

/// The data and the indices of a gather or a scatter, in the form that a plain Gather takes.
pub struct Rows {
    /// The data as a matrix.
    pub table: ValueId,
    /// A vector with the number of each row that the indices mean.
    pub numbers: ValueId,
}

/// For the operators that end in `Elements` or `ND`.
pub fn as_rows(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<Rows> {
    let [x, indices] = patch.operands(id)?;
    let shape = sizes(patch, x)?;
    let own = sizes(patch, indices)?;
    let is_elements = matches!(patch[id].kind(), Op::GatherElements | Op::ScatterElements);
    // Along these axes of the data, the indices give the coordinate. Along the others that choose a
    // row, an index's own position does.
    let given = if is_elements {
        let axis = axis_of(patch, id)?;
        let fits = |other: usize| other == axis || own[other] <= shape[other];
        let all_fit = own.len() == shape.len() && (0..own.len()).all(fits);
        ensure(all_fit, "its indices do not fit its data")?;
        axis..axis + 1
    } else {
        let batch = usize::try_from(patch[id].int("batch_dims").unwrap_or(0)).ok().or_no_match()?;
        ensure(own.get(..batch) == shape.get(..batch), "its batch axes differ")?;
        batch..batch + *own.last().or_no_match()? as usize
    };
    // How many axes choose a row.
    let depth = if is_elements { shape.len() } else { given.end };
    ensure(depth <= shape.len() && given.start < own.len(), "its indices do not fit its data")?;

    let mut terms = Vec::new();
    for axis in 0..depth {
        let step = element_count(&shape[axis + 1..depth]);
        if given.contains(&axis) {
            let component = Run::of((axis - given.start) as i64, 1);
            let part =
                if is_elements { indices } else { slice(patch, indices, own.len() - 1, component) };
            terms.push(op!(patch, Mul(from_front_i32(patch, part, shape[axis]), step as f64)));
        } else {
            let length = *own.get(axis).or_no_match()?;
            terms.push(patch.add_constant(ramp(length, step, axis, own.len())?));
        }
    }
    let numbers = sum(patch, terms)?;
    let table =
        reshape(patch, x, &[element_count(&shape[..depth]), element_count(&shape[depth..])]);
    let numbers = reshape(patch, numbers, &[element_count(&sizes(patch, numbers)?)]);
    Ok(Rows { table, numbers })
}

fn gather(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let Rows { table, numbers } = as_rows(patch, node)?;
    let taken = op!(patch, Gather(table, numbers));
    finish_reshaped(patch, node, taken)
}

fn one_hot(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [indices, _, values] = patch.operands(node)?;
    let result = patch.result(node)?;
    let mut shape = sizes(patch, result)?;
    let axis = patch.axis(result, patch[node].int("axis").or_no_match()?)? as usize;
    let depth = shape[axis];
    shape[axis] = 1;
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
