//! Reading and writing by tensors of indices.

use graphlathe_ir::{DType, Op, op};
use itertools::Itertools;

use super::joining::segments;
use super::rule::{One, Rule, many, one};
use super::scatter::reduce_rows;
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("embedding", |c| {
        c.ignore(&["padding_idx"]);
        Ok(c.val(0)?.gather(0, c.val(1)?))
    }),
    one("embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag),
    one("index_select", index_select),
    one("gather", |c| gather(c.val(0)?, c.axis(0)?, c.val("index")?)),
    one("take", |c| Ok(c.val(0)?.flat().gather(0, c.val(1)?))),
    one("take_along_dim", take_along),
    one("index _unsafe_index", |c| Ok(Selection::of(c)?.read(c.val(0)?))),
    one("index_put _unsafe_index_put", index_put),
    one("masked_select", masked_select),
    one("masked_scatter", masked_scatter),
    one("nonzero argwhere", |c| Ok(nonzero(c.val(0)?).transposed())),
    many("nonzero_numpy", |c| Ok(coordinates(c.val(0)?))),
];

fn nonzero(x: Val<'_>) -> Val<'_> {
    x.cast(DType::Bool).apply(Op::NonZero)
}

/// For each axis, the indices of the elements that are not zero.
pub fn coordinates(x: Val<'_>) -> Vec<Val<'_>> {
    let rows = nonzero(x);
    (0..x.rank()).map(|axis| rows.select(0, axis)).collect()
}

fn index_select<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let indices = c.val("index")?;
    Ok(if x.rank() == 0 { x } else { x.gather(axis, indices.flat()) })
}

fn gather<'a>(x: Val<'a>, axis: i64, indices: Val<'a>) -> One<'a> {
    let with_axis = |value: Val<'a>| if value.rank() == 0 { value.flat() } else { value };
    Ok(op!(x.builder, GatherElements(with_axis(x), with_axis(indices); axis = axis))
        .reshape(&indices.sizes()))
}

/// Unlike `gather`, it broadcasts the other axes.
fn take_along<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let indices = c.val(1)?;
    let axis = c.axis(0)?;
    if !c.has("dim") {
        return Ok(x.flat().gather(0, indices.flat()));
    }
    let broadcast = |own: Val<'a>, other: Val<'a>| {
        let size = |index| if index == axis { own.size(index) } else { other.size(index) };
        own.expand(&(0..own.rank()).map(size).collect_vec())
    };
    gather(broadcast(x, indices), axis, broadcast(indices, x))
}

/// The tensors in a subscript such as `x[:, rows, mask]`, with masks turned into indices.
struct Selection<'a> {
    /// The indexed axes, then the others.
    order: Vec<i64>,
    indices: Vec<Val<'a>>,
    /// How many of the other axes come before those of the indices, in the result.
    leading: i64,
}

impl<'a> Selection<'a> {
    fn of(c: &Call<'a>) -> Lowered<Selection<'a>> {
        let expand = |index: Option<Val<'a>>| match index {
            Some(mask) if matches!(mask.dtype(), DType::Bool | DType::U8) => {
                coordinates(mask).into_iter().map(Some).collect()
            }
            _ => vec![index.map(|index| index.cast(DType::I64))],
        };
        let subscript: Vec<Option<Val>> = c.get(1)?;
        let is_flag = |index: &Val<'a>| index.rank() == 0 && index.dtype() == DType::Bool;
        ensure(!subscript.iter().flatten().any(is_flag), "it is indexed by one bool")?;
        let by_axis = (0..).zip(subscript.into_iter().flat_map(expand));
        let (axes, indices): (Vec<i64>, Vec<_>) =
            by_axis.filter_map(|(axis, index)| Some((axis, index?))).unzip();
        let (Some(first), Some(last)) = (axes.first(), axes.last()) else {
            return Err("it has no index".into());
        };
        // As in NumPy, the result has the indices' axes first unless they index adjacent axes.
        let adjacent = last - first + 1 == axes.len() as i64;
        let others = (0..c.val(0)?.rank()).filter(|axis| !axes.contains(axis));
        let order = axes.iter().copied().chain(others).collect();
        Ok(Selection { order, indices, leading: if adjacent { *first } else { 0 } })
    }

    /// The indices side by side, as GatherND and ScatterND take them.
    fn tuples(&self, x: Val<'a>) -> Val<'a> {
        x.builder.stack(x.builder.broadcast(&self.indices), -1)
    }

    /// Moves the axes of the indices from the front to their place in a result of `rank`.
    fn placement(&self, rank: i64) -> Vec<i64> {
        let own = self.indices.iter().map(|index| index.rank()).max().unwrap_or(0);
        (own..own + self.leading).chain(0..own).chain(own + self.leading..rank).collect()
    }

    fn read(&self, x: Val<'a>) -> Val<'a> {
        if let [only] = self.indices[..] {
            return x.gather(self.leading, only);
        }
        let picked = op!(x.builder, GatherND(x.permute(self.order.clone()), self.tuples(x)));
        picked.permute(self.placement(picked.rank()))
    }

    fn write(&self, x: Val<'a>, values: Val<'a>) -> Val<'a> {
        let tuples = self.tuples(x);
        let front = x.permute(self.order.clone());
        let sizes = [
            tuples.sizes_of(0..tuples.rank() - 1),
            front.sizes_of(self.indices.len() as i64..x.rank()),
        ]
        .concat();
        let rank = sizes.len() as i64;
        let values =
            values.unsqueeze_ends(rank - values.rank(), 0).unpermute(&self.placement(rank));
        op!(x.builder, ScatterND(front, tuples, values.expand(&sizes))).unpermute(&self.order)
    }
}

fn index_put<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let values = c.typed(2)?;
    let accumulates = c.flag("accumulate")?;
    let subscript: Vec<Option<Val>> = c.get(1)?;
    let indexed_axes = (0..).zip(subscript).filter_map(|(axis, index)| Some((axis, index?)));
    // One value under one mask needs no tensor whose size depends on data.
    if let Ok((axis, mask)) = indexed_axes.exactly_one()
        && mask.dtype() == DType::Bool
        && values.dims().iter().all(|dim| dim.is(1))
    {
        let new = if accumulates { x + values.as_scalar() } else { values.as_scalar() };
        return Ok(mask.unsqueeze_ends(0, x.rank() - axis - mask.rank()).choose(new, x));
    }
    let selection = Selection::of(c)?;
    // ONNX Runtime's ScatterND races where an index repeats.
    Ok(if accumulates {
        x.put(selection.read(x.positions()), values, "add")
    } else {
        selection.write(x, values)
    })
}

/// The first two arguments, at their common shape.
fn with_mask<'a>(c: &Call<'a>) -> Lowered<(Val<'a>, Val<'a>)> {
    let mask = c.val(1)?.cast(DType::Bool);
    let x = c.val(0)?.expand(&mask.sizes());
    Ok((x, mask.expand(&x.sizes())))
}

fn masked_select<'a>(c: &Call<'a>) -> One<'a> {
    let (x, mask) = with_mask(c)?;
    Ok(op!(x.builder, Compress(x.flat(), mask.flat(); axis = 0)))
}

fn masked_scatter<'a>(c: &Call<'a>) -> One<'a> {
    let (x, mask) = with_mask(c)?;
    let positions = nonzero(mask.flat()).squeeze(0);
    Ok(x.put(positions, c.typed(2)?.flat().slice(0, c.builder.int(0), positions.size(0)), "none"))
}

fn embedding_bag<'a>(c: &Call<'a>) -> One<'a> {
    let table = c.val(0)?;
    let ids = c.val(1)?.cast(DType::I64);
    let offsets = c.val(2)?.cast(DType::I64);
    let mode = match c.or("mode", 0i64)? {
        0 => "sum",
        1 => "mean",
        _ => "amax",
    };
    let mut rows = table.gather(0, ids);
    if let Some(weights) = c.opt_typed("per_sample_weights")? {
        rows = rows * weights.unsqueeze(1);
    }
    let count = offsets.size(0) - i64::from(c.flag("include_last_offset")?);
    // Padding, and whatever follows the last offset, goes to one more bag, which is dropped.
    let mut bags = segments(offsets, ids.size(0)) - 1;
    if let Some(padding) = c.opt::<i64>("padding_idx")?
        && padding >= 0
    {
        bags = ids.equal(padding).choose(count, bags);
    }
    let empty = c.scalar(0.0).fill(&[count + 1, table.size(1)]);
    let bags = bags.unsqueeze(1).expand(&rows.sizes());
    Ok(reduce_rows(empty, 0, bags, rows, mode, false)?.narrow(0, 0, -1))
}
