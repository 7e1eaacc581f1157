//! Sizes, and the operations that only move elements. Each works for dynamic sizes too.

use graphlathe_ir::{DType, Dim, Op, Operand, attrs, op};
use itertools::Itertools;

use super::builder::Builder;
use super::value::Val;

impl Builder {
    /// The product of integer scalars.
    pub fn product<'a>(&'a self, sizes: &[Val<'a>]) -> Val<'a> {
        sizes.iter().copied().reduce(|a, b| a * b).unwrap_or_else(|| self.int(1)).folded()
    }

    /// An i64 vector of scalars. It is a constant if all of them are fixed.
    pub fn vector<'a>(&'a self, sizes: &[Val<'a>]) -> Val<'a> {
        if let Some(fixed) = sizes.iter().map(|size| size.fixed()).collect::<Option<Vec<_>>>() {
            return self.ints(&fixed);
        }
        let piece = |size: &Val<'a>| match size.fixed() {
            Some(size) => self.ints(&[size]),
            None => size.cast(DType::I64).unsqueeze(0),
        };
        self.concat(sizes.iter().map(piece), 0)
    }

    /// Joins values along an axis, with no node if there is only one.
    pub fn concat<'a>(&'a self, parts: impl IntoIterator<Item = Val<'a>>, axis: i64) -> Val<'a> {
        let parts = parts.into_iter().map(Operand::from).collect_vec();
        match parts[..] {
            [Operand::Value(only)] => self.val(only),
            _ => self.emit(Op::Concat, parts, attrs![axis = axis]),
        }
    }

    /// Joins values along a new axis.
    pub fn stack<'a>(&'a self, parts: impl IntoIterator<Item = Val<'a>>, axis: i64) -> Val<'a> {
        self.concat(parts.into_iter().map(|part| part.unsqueeze(axis)), axis)
    }

    /// Expands integer tensors to their common shape.
    pub fn broadcast<'a>(&'a self, values: &[Val<'a>]) -> Vec<Val<'a>> {
        // The sum is built only for its shape.
        let sum = values.iter().copied().reduce(|a, b| a + b);
        let sizes = sum.map(Val::sizes).unwrap_or_default();
        values.iter().map(|value| value.expand(&sizes)).collect()
    }
}

impl<'a> Val<'a> {
    /// An integer scalar as a constant, if its value is known.
    pub fn folded(self) -> Val<'a> {
        match self.fixed() {
            Some(number) => self.builder.int(number),
            None => self,
        }
    }

    /// The size of an axis, as a scalar.
    pub fn size(self, axis: i64) -> Val<'a> {
        match self.dim(axis) {
            Dim::Fixed(size) => self.builder.int(size),
            _ => op!(self.builder, Gather(self.apply(Op::Shape), axis)),
        }
    }

    /// The size of every axis.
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
        op!(self.builder, Range(self.builder.int(0), self.folded(), 1))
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
            op!(self.builder, Reshape(self, self.builder.vector(sizes)))
        } else {
            op!(self.builder, Reshape(self, self.builder.vector(sizes); allowzero = 1))
        }
    }

    /// Replaces the axes from `first` to `last` by axes of `sizes`.
    pub fn regroup(self, first: i64, last: i64, sizes: &[Val<'a>]) -> Val<'a> {
        let before = self.sizes_of(0..first);
        let after = self.sizes_of(last + 1..self.rank());
        self.reshape(&[&before, sizes, &after].concat())
    }

    /// Merges the axes from `first` to `last`.
    pub fn merge(self, first: i64, last: i64) -> Val<'a> {
        let merged = self.sizes_of(first..self.rank().min(last + 1));
        self.regroup(first, last, &[self.builder.product(&merged)])
    }

    /// All elements, as a vector.
    pub fn flat(self) -> Val<'a> {
        if self.rank() == 1 { self } else { op!(self.builder, Reshape(self, [-1])) }
    }

    /// The one element of a tensor, as a scalar.
    pub fn as_scalar(self) -> Val<'a> {
        self.reshape(&[])
    }

    pub fn expand(self, sizes: &[Val<'a>]) -> Val<'a> {
        if self.has_sizes(sizes) {
            self
        } else {
            op!(self.builder, Expand(self, self.builder.vector(sizes)))
        }
    }

    /// A tensor that repeats this scalar.
    pub fn fill(self, sizes: &[Val<'a>]) -> Val<'a> {
        match self.constant().and_then(|scalar| scalar.reshaped(&[1])) {
            Some(value) if !sizes.is_empty() => {
                op!(self.builder, ConstantOfShape(self.builder.vector(sizes); value = value))
            }
            _ => self.expand(sizes),
        }
    }

    pub fn unsqueeze(self, axis: i64) -> Val<'a> {
        op!(self.builder, Unsqueeze(self, [axis]))
    }

    pub fn squeeze(self, axis: i64) -> Val<'a> {
        op!(self.builder, Squeeze(self, [axis]))
    }

    /// Adds `before` axes of size 1 at the front, and `after` at the back.
    pub fn unsqueeze_ends(self, before: i64, after: i64) -> Val<'a> {
        let back = before.max(0) + self.rank();
        let axes = (0..before).chain(back..back + after).collect_vec();
        if axes.is_empty() { self } else { op!(self.builder, Unsqueeze(self, axes)) }
    }

    /// A vector, shaped to broadcast along `axis` of `target`.
    pub fn along(self, target: Val<'a>, axis: i64) -> Val<'a> {
        self.unsqueeze_ends(0, target.rank() - 1 - axis)
    }

    pub fn permute(self, order: impl IntoIterator<Item = i64>) -> Val<'a> {
        let order = order.into_iter().collect_vec();
        if order.iter().copied().eq(0..self.rank()) {
            self
        } else {
            op!(self.builder, Transpose(self; perm = order))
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
        let starts = self.builder.vector(&[start]);
        let ends = self.builder.vector(&[end]);
        op!(self.builder, Slice(self, starts, ends, [axis]))
    }

    /// Cuts an axis into `count` parts of one length.
    pub fn split_evenly(self, axis: i64, count: usize) -> Vec<Val<'a>> {
        let attributes = attrs![axis = axis, num_outputs = count as i64];
        self.builder.emit_results(Op::Split, vec![self.into()], attributes, count)
    }

    /// Cut, or padded with zeros, to `length`.
    pub fn pad_or_crop(self, axis: i64, length: Val<'a>) -> Val<'a> {
        if self.dim(axis).same_as(&length.symbolic()) {
            return self;
        }
        // Pad lists the starts of all axes and then their ends, and crops by a negative amount.
        let end_of_axis = self.rank() + axis;
        let amount = |index| {
            if index == end_of_axis { length - self.size(axis) } else { self.builder.int(0) }
        };
        let pads = (0..2 * self.rank()).map(amount).collect_vec();
        op!(self.builder, Pad(self, self.builder.vector(&pads)))
    }

    /// [`Val::slice`] with fixed ends.
    pub fn narrow(self, axis: i64, start: i64, end: i64) -> Val<'a> {
        op!(self.builder, Slice(self, [start], [end], [axis]))
    }

    pub fn gather(self, axis: i64, indices: Val<'a>) -> Val<'a> {
        op!(self.builder, Gather(self, indices.as_indices(); axis = axis))
    }

    /// The slice at `index`, without that axis.
    pub fn select(self, axis: i64, index: i64) -> Val<'a> {
        self.gather(axis, self.builder.int(index))
    }

    fn as_indices(self) -> Val<'a> {
        if self.dtype() == DType::I32 { self } else { self.cast(DType::I64) }
    }

    /// Writes `values` at `positions`, which count all elements. `reduction` is ScatterElements'.
    pub fn put(self, positions: Val<'a>, values: Val<'a>, reduction: &str) -> Val<'a> {
        let values = values.expand(&positions.sizes()).flat();
        let flat = op!(self.builder, ScatterElements(self.flat(), positions.flat(), values;
            reduction = reduction));
        flat.reshape(&self.sizes())
    }

    /// Overwrites a stretch of `axis` that begins at `start` with `part`.
    pub fn splice(self, axis: i64, start: Val<'a>, part: Val<'a>) -> Val<'a> {
        let head = self.slice(axis, self.builder.int(0), start);
        let tail = self.slice(axis, head.size(axis) + part.size(axis), self.builder.int(i64::MAX));
        let mut pieces = Vec::new();
        if !head.dim(axis).is(0) {
            pieces.push(head);
        }
        pieces.push(part);
        if !tail.dim(axis).is(0) {
            pieces.push(tail);
        }
        self.builder.concat(pieces, axis)
    }
}
