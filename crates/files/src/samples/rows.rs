//! Whether a model treats each row of its inputs by itself, so that a long batch may be run in parts.
//!
//! Names do not say: `N` may be time, and a softmax over it overflows only at its full length. So
//! shapes are inferred for the whole batch and for a part. The axis that differs between the two
//! holds a value's rows, and each node must pass them on without working across them.

use std::collections::HashMap;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::infer::infer;
use graphlathe_ir::{DType, Graph, Model, NodeId, Op, Type, ValueId};

use super::operators::Kind;
use super::own_row::reads_own_row;

/// What the graph shows about the rows, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rows {
    /// Every output is the same, row by row, however the batch is cut.
    #[default]
    Independent,
    /// Some operator or shape cannot be followed.
    Unknown,
    /// Some output depends on several rows at once.
    Mixed,
}

/// What a value depends on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Content {
    /// Neither the rows nor their number, like a weight.
    #[default]
    Shared,
    /// At most the number of rows, like a shape.
    Count,
    /// The rows, which lie along an axis.
    Rows(Layout),
    /// The rows, in some other way.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Layout {
    axis: usize,
    /// How often the axis runs through all rows. That is `T` after `[T, N]` is flattened.
    rounds: usize,
}

#[derive(Clone, Copy, Default)]
struct Fact {
    content: Content,
    rows: Rows,
}

/// How a value's shape differs between the whole batch and a part.
enum Growth {
    None,
    /// In proportion, along this axis only.
    Along(usize),
    Otherwise,
    Unknown,
}

struct Analysis {
    /// The graph, typed for each of the two.
    whole: Graph,
    part: Graph,
    /// The rows in each of the two.
    counts: [usize; 2],
    facts: HashMap<ValueId, Fact>,
}

/// `part` is `whole` with fewer rows in some inputs, and `counts` are the rows of each.
pub(super) fn analyse(graph: &Graph, whole: &Feeds, part: &Feeds, counts: [usize; 2]) -> Rows {
    let Some(whole) = typed(graph, whole) else { return Rows::Unknown };
    // Something else is as long as the whole batch, such as the state of a recurrent layer.
    let Some(part) = typed(graph, part) else { return Rows::Mixed };
    let mut analysis = Analysis { whole, part, counts, facts: HashMap::new() };
    for port in graph.inputs() {
        if let Growth::Along(axis) = analysis.growth(port.value()) {
            let content = Content::Rows(Layout { axis, rounds: 1 });
            analysis.facts.insert(port.value(), Fact { content, rows: Rows::Independent });
        }
    }
    for node in graph.nodes(Graph::MAIN) {
        for result in graph[node].results() {
            let fact = analysis.of_result(node, result);
            analysis.facts.insert(result, fact);
        }
    }
    let of_output = |fact: Fact| match fact.content {
        Content::Count => fact.rows.max(Rows::Unknown),
        _ => fact.rows,
    };
    let outputs = graph.outputs().iter().map(|port| of_output(analysis.fact(port.value())));
    outputs.max().unwrap_or_default()
}

/// `None` if the graph cannot run on such inputs.
fn typed(graph: &Graph, feeds: &Feeds) -> Option<Graph> {
    let mut model = Model { graph: graph.clone(), ..Model::default() };
    // What a file declares for inner values is for no particular size.
    for value in graph.values().filter(|&value| graph.producer(value).is_some()) {
        model.graph[value].ty = Type::Unknown;
    }
    for port in model.graph[Graph::MAIN].inputs_mut() {
        if let Some((_, tensor)) = feeds.iter().find(|(name, _)| *name == graph[port.value()].name)
        {
            port.declared = tensor.ty();
        }
    }
    infer(&mut model).ok()?;
    Some(model.graph)
}

impl Analysis {
    fn fact(&self, value: ValueId) -> Fact {
        match self.facts.get(&value) {
            Some(fact) => *fact,
            // The nodes are out of order.
            None if self.whole.producer(value).is_some() => {
                Fact { content: Content::Other, rows: Rows::Unknown }
            }
            None => Fact::default(),
        }
    }

    fn shape(&self, value: ValueId) -> Vec<usize> {
        self.whole[value].ty.fixed_shape().unwrap_or_default()
    }

    fn growth(&self, value: ValueId) -> Growth {
        let shapes = [&self.whole, &self.part].map(|graph| graph[value].ty.fixed_shape());
        let [Some(whole), Some(part)] = shapes else { return Growth::Unknown };
        if whole.len() != part.len() {
            return Growth::Otherwise;
        }
        let [all, some] = self.counts;
        let differing: Vec<_> = (0..whole.len()).filter(|&x| whole[x] != part[x]).collect();
        match differing[..] {
            [] => Growth::None,
            [axis] if whole[axis].checked_mul(some) == part[axis].checked_mul(all) => {
                Growth::Along(axis)
            }
            _ => Growth::Otherwise,
        }
    }

    /// Whether inference knows the elements of a small integer tensor, and finds them equal in both.
    fn has_same_elements(&self, value: ValueId) -> bool {
        let elements = &self.whole[value].contents;
        let are_known =
            elements.as_ref().is_some_and(|x| x.iter().all(|dim| dim.fixed().is_some()));
        are_known && *elements == self.part[value].contents
    }

    fn of_result(&self, node: NodeId, result: ValueId) -> Fact {
        if self.has_same_elements(result) {
            return Fact::default();
        }
        let mut operands = self.whole.dependencies(node);
        match self.whole[node].op.id() {
            Op::Shape | Op::Size => return Fact { content: Content::Count, ..Fact::default() },
            Op::CastLike => operands.truncate(1),
            _ => {}
        }
        if let Some(fact) = self.of_indexed_rows(node, result) {
            return fact;
        }
        let facts = || operands.iter().map(|&operand| self.fact(operand));
        if facts().all(|fact| fact.content == Content::Shared) {
            return Fact::default();
        }
        let has_rows = facts().any(|fact| matches!(fact.content, Content::Rows(_)));
        let has_data = has_rows || facts().any(|fact| fact.content == Content::Other);
        let (content, rows) = match self.growth(result) {
            Growth::Along(axis) => match self.rounds(node, &operands, result, axis) {
                Ok(rounds) => (Content::Rows(Layout { axis, rounds }), Rows::Independent),
                Err(rows) => (Content::Rows(Layout { axis, rounds: 1 }), rows),
            },
            // Rows have been summed or picked from, or each has been combined with every other.
            Growth::None | Growth::Otherwise if has_rows => (Content::Other, Rows::Mixed),
            Growth::None if !has_data => (Content::Count, Rows::Independent),
            _ => (Content::Other, Rows::Unknown),
        };
        Fact { content, rows: facts().map(|fact| fact.rows).fold(rows, Rows::max) }
    }

    /// Row numbers differ from part to part, but not what a row reads with its own.
    fn of_indexed_rows(&self, node: NodeId, result: ValueId) -> Option<Fact> {
        let data = self.fact(self.whole[node].input(0)?);
        if data.content != Content::Rows(Layout { axis: 0, rounds: 1 }) {
            return None;
        }
        let is_shared = |value| self.fact(value).content == Content::Shared;
        if !reads_own_row(&self.whole, node, self.counts[0], is_shared) {
            return None;
        }
        let Growth::Along(axis) = self.growth(result) else { return None };
        Some(Fact { content: Content::Rows(Layout { axis, rounds: 1 }), rows: data.rows })
    }

    /// The [`Layout::rounds`] of a result that grows along `axis`, if the node keeps the rows apart.
    fn rounds(
        &self,
        node: NodeId,
        operands: &[ValueId],
        result: ValueId,
        axis: usize,
    ) -> Result<usize, Rows> {
        let kind = Kind::of(&self.whole, node);
        let mut with_rows = Vec::new();
        for (position, &operand) in operands.iter().enumerate() {
            match self.fact(operand).content {
                Content::Shared => {}
                Content::Count if kind.takes_shape_at(position) => {}
                // A mean over the batch may be written as a division by its length.
                Content::Count if self.whole[operand].ty.dtype().is_some_and(DType::is_float) => {
                    return Err(Rows::Mixed);
                }
                Content::Rows(layout) => with_rows.push((self.shape(operand), layout)),
                _ => return Err(Rows::Unknown),
            }
        }
        let shape = self.shape(result);
        let Some((first_shape, first)) = with_rows.first() else {
            // A constant is repeated for each row.
            return if matches!(kind, Kind::Filling | Kind::Repeating) {
                Ok(1)
            } else {
                Err(Rows::Unknown)
            };
        };
        if with_rows.iter().any(|(_, layout)| layout.rounds != first.rounds) {
            return Err(Rows::Unknown);
        }
        let keeps_size = with_rows.iter().all(|(own, layout)| own[layout.axis] == shape[axis]);
        let keeps_rows_apart = match kind {
            Kind::Reshaping => return self.rounds_after_reshape(first_shape, *first, &shape, axis),
            Kind::Plain | Kind::Repeating => true,
            Kind::Indexing => with_rows.len() == 1,
            Kind::Leading | Kind::Resizing if first.axis > 0 => return Err(Rows::Mixed),
            Kind::Leading | Kind::Resizing => {
                first_shape.len() > 1 && with_rows.iter().all(|(_, layout)| layout.axis == 0)
            }
            Kind::WorkingFrom(from) => {
                let from = if from < 0 { from + first_shape.len() as i64 } else { from };
                if first.axis as i64 == from {
                    return Err(Rows::Mixed);
                }
                (first.axis as i64) < from
            }
            Kind::Recurrent { batch_axis } if first.axis == batch_axis => true,
            Kind::Recurrent { .. } => return Err(Rows::Mixed),
            Kind::Filling | Kind::Other => false,
        };
        if keeps_rows_apart && keeps_size { Ok(first.rounds) } else { Err(Rows::Unknown) }
    }

    /// Read in order, both tensors must run through the rows equally often.
    fn rounds_after_reshape(
        &self,
        before: &[usize],
        layout: Layout,
        after: &[usize],
        axis: usize,
    ) -> Result<usize, Rows> {
        let ahead = |shape: &[usize], axis| {
            shape[..axis].iter().fold(1, |product: usize, &size| product.saturating_mul(size))
        };
        let in_all = ahead(before, layout.axis).saturating_mul(layout.rounds);
        let rounds = in_all.checked_div(ahead(after, axis)).ok_or(Rows::Unknown)?;
        let fits = rounds * ahead(after, axis) == in_all
            && after[axis].is_multiple_of(rounds.saturating_mul(self.counts[0]));
        if fits { Ok(rounds) } else { Err(Rows::Unknown) }
    }
}
