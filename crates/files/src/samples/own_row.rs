//! Recognises `x[arange(N), columns]`, in which each row reads only itself. Transformers index their
//! masks so.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId};

/// Whether `node` is such an indexing of its first operand, whose first axis runs once through `rows`
/// rows. `is_shared` says whether a value is the same for any batch.
pub(super) fn reads_own_row(
    graph: &Graph,
    node: NodeId,
    rows: usize,
    is_shared: impl Fn(ValueId) -> bool,
) -> bool {
    let indexing = Indexing { graph, rows: rows as i64, is_shared: &is_shared };
    let matched = match graph[node].op.id() {
        Op::GatherND if !graph[node].flag("batch_dims") => indexing.by_coordinates(node),
        Op::Gather if !graph[node].flag("axis") => indexing.by_offset(node),
        _ => None,
    };
    matched == Some(true)
}

struct Indexing<'a> {
    graph: &'a Graph,
    rows: i64,
    is_shared: &'a dyn Fn(ValueId) -> bool,
}

impl Indexing<'_> {
    /// `GatherND(x, Concat(row, columns))`
    fn by_coordinates(&self, gather: NodeId) -> Option<bool> {
        let indices = self.graph[gather].input(1)?;
        let [row, columns] = self.operands(indices, Op::Concat)?;
        let ends_in = |value: ValueId, size: usize| {
            self.graph[value].ty.fixed_shape().is_some_and(|shape| shape.last() == Some(&size))
        };
        let is_pair = ends_in(row, 1) && ends_in(indices, 2);
        Some(is_pair && self.is_row_number(row) && (self.is_shared)(self.unbroadcast(columns)))
    }

    /// `Gather(Flatten(x), columns + row * width)`. A column past the width would fail in the last row.
    fn by_offset(&self, gather: NodeId) -> Option<bool> {
        let [columns, starts] = self.operands(self.graph[gather].input(1)?, Op::Add)?;
        let [row, width] = self.operands(starts, Op::Mul)?;
        let length = self.graph[self.graph[gather].input(0)?].ty.shape()?.first()?.fixed()?;
        let steps_by_rows = self.scalar(width)?.checked_mul(self.rows)? == length;
        let columns = self.unbroadcast(columns);
        let are_columns = (self.is_shared)(columns) && self.counts_up(columns);
        Some(steps_by_rows && are_columns && self.is_row_number(row))
    }

    fn is_row_number(&self, value: ValueId) -> bool {
        let range = self.unbroadcast(value);
        let has_one_for_each = self.graph[range].ty.shape() == Some(&[Dim::Fixed(self.rows)]);
        has_one_for_each && !(self.is_shared)(range) && self.counts_up(range)
    }

    /// Whether it is 0, 1, 2 and so on.
    fn counts_up(&self, value: ValueId) -> bool {
        self.operands(value, Op::Range).is_some_and(|[start, _, step]| {
            self.scalar(start) == Some(0) && self.scalar(step) == Some(1)
        })
    }

    fn scalar(&self, value: ValueId) -> Option<i64> {
        match self.graph[value].contents.as_deref()? {
            [only] => only.fixed(),
            _ => None,
        }
    }

    /// What `value` was before it got further axes.
    fn unbroadcast(&self, mut value: ValueId) -> ValueId {
        while let Some(node) = self.graph.producer(value).map(|node| &self.graph[node])
            && matches!(node.op.id(), Op::Expand | Op::Unsqueeze)
            && let Some(operand) = node.input(0)
            // In a damaged graph this could go round in circles.
            && self.graph[operand].ty.fixed_shape().is_some()
        {
            value = operand;
        }
        value
    }

    fn operands<const N: usize>(&self, value: ValueId, op: Op) -> Option<[ValueId; N]> {
        let node = &self.graph[self.graph.producer(value)?];
        if node.op.id() != op {
            return None;
        }
        node.operands().collect::<Vec<_>>().try_into().ok()
    }
}
