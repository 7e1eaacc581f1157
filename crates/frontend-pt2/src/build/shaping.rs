//! Sizes, and the operations that only move elements. Each works for dynamic sizes too.

use graphlathe_ir::{DType, Dim, Tensor};
use itertools::Itertools;

use super::{Builder, Val, op};

impl Builder {
    pub fn product<'a>(&'a self, sizes: &[Val<'a>]) -> Val<'a> {
        sizes.iter().copied().reduce(|a, b| a * b).unwrap_or_else(|| self.int(1)).settled()
    }

    /// Joins values along a new axis.
    pub fn stack<'a>(&'a self, parts: impl IntoIterator<Item = Val<'a>>, axis: i64) -> Val<'a> {
        self.concat(parts.into_iter().map(|part| part.unsqueeze(axis)), axis)
    }

    /// Expands integer tensors to their common shape.
    pub fn broadcast<'a>(&'a self, values: &[Val<'a>]) -> Vec<Val<'a>> {
        let sizes = values.iter().copied().reduce(|a, b| a + b).map(Val::sizes).unwrap_or_default();
        values.iter().map(|value| value.expand(&sizes)).collect()
    }
}

impl<'a> Val<'a> {
    /// An integer scalar as a constant, if its value is known.
    pub fn settled(self) -> Val<'a> {
        self.fixed().map_or(self, |number| self.builder.int(number))
    }

    /// The size of an axis, as a scalar.
    pub fn size(self, axis: i64) -> Val<'a> {
        match self.dim(axis) {
            Dim::Fixed(size) => self.builder.int(size),
            _ => op!(Gather(self.apply("Shape"), axis)),
        }
    }

    pub fn sizes(self) -> Vec<Val<'a>> {
        self.sizes_of(0..self.rank())
    }

    pub fn sizes_of(self, axes: impl IntoIterator<Item = i64>) -> Vec<Val<'a>> {
        axes.into_iter().map(|axis| self.size(axis)).collect()
    }

    /// Whether the program can run with one of these axes empty.
    pub fn may_be_empty(self, axes: impl IntoIterator<Item = i64>) -> bool {
        axes.into_iter().any(|axis| self.builder.may_be_zero(&self.dim(axis)))
    }

    /// The number of elements.
    pub fn count(self) -> Val<'a> {
        self.builder.product(&self.sizes())
    }

    /// The integers from 0 up to this scalar.
    pub fn range(self) -> Val<'a> {
        op!(Range(self.builder.int(0), self.settled(), 1))
    }

    /// A tensor of this shape that counts from 0.
    pub fn positions(self) -> Val<'a> {
        self.count().range().reshape(&self.sizes())
    }

    fn has_sizes(self, sizes: &[Val<'a>]) -> bool {
        let same = |(dim, size): (&Dim, &Val<'a>)| dim.same_as(&size.symbolic());
        self.rank() == sizes.len() as i64 && self.dims().iter().zip(sizes).all(same)
    }

    /// One size may be -1.
    pub fn reshape(self, sizes: &[Val<'a>]) -> Val<'a> {
        if self.has_sizes(sizes) {
            self
        } else if sizes.iter().all(|size| size.fixed().is_some_and(|size| size != 0)) {
            op!(Reshape(self, sizes.to_vec()))
        } else {
            op!(Reshape(self, sizes.to_vec(); allowzero = 1))
        }
    }

    /// Replaces the axes from `first` to `last` by axes of `sizes`.
    pub fn regroup(self, first: i64, last: i64, sizes: &[Val<'a>]) -> Val<'a> {
        let (before, after) = (self.sizes_of(0..first), self.sizes_of(last + 1..self.rank()));
        self.reshape(&[&before, sizes, &after].concat())
    }

    /// Merges the axes from `first` to `last`.
    pub fn merge(self, first: i64, last: i64) -> Val<'a> {
        let merged = self.sizes_of(first..self.rank().min(last + 1));
        self.regroup(first, last, &[self.builder.product(&merged)])
    }

    pub fn flat(self) -> Val<'a> {
        if self.rank() == 1 { self } else { op!(Reshape(self, [-1])) }
    }

    /// The one element of a tensor, as a scalar.
    pub fn only(self) -> Val<'a> {
        self.reshape(&[])
    }

    pub fn expand(self, sizes: &[Val<'a>]) -> Val<'a> {
        if self.has_sizes(sizes) { self } else { op!(Expand(self, sizes.to_vec())) }
    }

    /// A tensor that repeats this scalar.
    pub fn fill(self, sizes: &[Val<'a>]) -> Val<'a> {
        match self.constant().and_then(|scalar| scalar.reshaped(&[1])) {
            Some(value) if !sizes.is_empty() => {
                op!(ConstantOfShape(self.builder.vector(sizes); value = value))
            }
            _ => self.expand(sizes),
        }
    }

    pub fn unsqueeze(self, axis: i64) -> Val<'a> {
        op!(Unsqueeze(self, [axis]))
    }

    pub fn squeeze(self, axis: i64) -> Val<'a> {
        op!(Squeeze(self, [axis]))
    }

    /// Adds `before` axes of size 1 at the front, and `after` at the back.
    pub fn framed(self, before: i64, after: i64) -> Val<'a> {
        let back = before.max(0) + self.rank();
        let axes = (0..before).chain(back..back + after).collect_vec();
        if axes.is_empty() { self } else { op!(Unsqueeze(self, axes)) }
    }

    /// A vector, shaped to broadcast along `axis` of `target`.
    pub fn along(self, target: Val<'a>, axis: i64) -> Val<'a> {
        self.framed(0, target.rank() - 1 - axis)
    }

    pub fn permute(self, order: impl IntoIterator<Item = i64>) -> Val<'a> {
        let order = order.into_iter().collect_vec();
        if order.iter().copied().eq(0..self.rank()) {
            self
        } else {
            op!(Transpose(self; perm = order))
        }
    }

    /// Undoes [`Val::permute`].
    pub fn unpermute(self, order: &[i64]) -> Val<'a> {
        self.permute((0..order.len() as i64).sorted_by_key(|&axis| order[axis as usize]))
    }

    /// Swaps the last two axes, if there are two.
    pub fn transposed(self) -> Val<'a> {
        let rank = self.rank();
        if rank < 2 { self } else { self.permute((0..rank - 2).chain([rank - 1, rank - 2])) }
    }

    /// Ends are counted and clamped as in Python.
    pub fn slice(self, axis: i64, start: Val<'a>, end: Val<'a>) -> Val<'a> {
        op!(Slice(self, vec![start], vec![end], [axis]))
    }

    /// Cut, or padded with zeros, to `length`.
    pub fn fitted(self, axis: i64, length: Val<'a>) -> Val<'a> {
        if self.dim(axis).same_as(&length.symbolic()) {
            return self;
        }
        let amount = |index| {
            if index == self.rank() + axis { length - self.size(axis) } else { self.builder.int(0) }
        };
        op!(Pad(self, (0..2 * self.rank()).map(amount).collect_vec()))
    }

    pub fn narrow(self, axis: i64, start: i64, end: i64) -> Val<'a> {
        op!(Slice(self, [start], [end], [axis]))
    }

    pub fn gather(self, axis: i64, indices: Val<'a>) -> Val<'a> {
        op!(Gather(self, indices.as_indices(); axis = axis))
    }

    pub fn select(self, axis: i64, index: i64) -> Val<'a> {
        self.gather(axis, self.builder.constant(Tensor::scalar(index)))
    }

    fn as_indices(self) -> Val<'a> {
        if self.dtype() == DType::I32 { self } else { self.cast(DType::I64) }
    }

    /// Writes `values` at `positions`, which count all elements. `reduction` is ScatterElements'.
    pub fn put(self, positions: Val<'a>, values: Val<'a>, reduction: &str) -> Val<'a> {
        let values = values.expand(&positions.sizes()).flat();
        let flat =
            op!(ScatterElements(self.flat(), positions.flat(), values; reduction = reduction));
        flat.reshape(&self.sizes())
    }

    /// Overwrites a stretch of `axis` that begins at `start` with `part`.
    pub fn splice(self, axis: i64, start: Val<'a>, part: Val<'a>) -> Val<'a> {
        let head = self.slice(axis, self.builder.int(0), start);
        let tail = self.slice(axis, head.size(axis) + part.size(axis), self.builder.int(i64::MAX));
        let filled = |piece: &Val<'a>| !piece.dim(axis).is(0);
        let pieces = [Some(head).filter(filled), Some(part), Some(tail).filter(filled)];
        self.builder.concat(pieces.into_iter().flatten(), axis)
    }
}
