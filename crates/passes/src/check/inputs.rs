//! Inputs for a check: made-up ones, and given ones in a model's own types.

use fastrand::Rng;
use graphlathe_ir::evaluate::{Batches, Feeds, Samples};
use graphlathe_ir::{DType, Dim, Graph, Name, NodeId, Tensor, ValueId};

use crate::rewrite::Matching;
use crate::{Error, families};

/// The most elements of a generated input.
const MAX_ELEMENTS: usize = 1 << 28;
/// For each batch: the size of the first dynamic axis, that of the others, and the spread of floats.
const BATCHES: [(usize, usize, f64); 2] = [(3, 64, 1.0), (1, 32, 3.0)];
/// Tables keep their special entries, such as the end of a text, among the first and the last rows.
const EDGE: i64 = 4;

/// Seeded inputs for when the user gives none.
pub struct GeneratedInputs(Vec<Feeds>);

impl Samples for GeneratedInputs {
    fn batches(&self) -> Batches<'_> {
        self.0.batches()
    }

    fn are_generated(&self) -> bool {
        true
    }
}

/// What an input is for, as far as the graph and its name tell.
#[derive(Clone, Copy)]
enum Domain {
    Real,
    /// Rows of a table of this size.
    Indices(i64),
    Positions,
    Mask,
    Length,
    /// 0 and 1 are valid for nearly anything.
    Bits,
}

/// Makes up two batches, guessing from each input's name and uses what it is for. Fails for an
/// input that is too large, or is no numeric tensor of known rank.
pub fn generate_inputs(graph: &Graph) -> Result<GeneratedInputs, Error> {
    let mut random = Rng::with_seed(0);
    let inputs = graph.inputs().iter().filter(|port| graph[port.value()].weight.is_none());
    let batch_axis = inputs
        .clone()
        .flat_map(|port| port.declared.leaf_dims().first())
        .find(|dim| dim.as_symbol().is_some());
    let mut batches = Vec::new();
    for (rows, length, spread) in BATCHES {
        let mut feeds = Feeds::new();
        for port in inputs.clone() {
            let name = &graph[port.value()].name;
            let size = |(axis, dim): (usize, &Dim)| match dim
                .fixed()
                .and_then(|size| usize::try_from(size).ok())
            {
                Some(size) => size,
                None if Some(dim) == batch_axis || (axis == 0 && dim.as_symbol().is_none()) => rows,
                None => length,
            };
            let shape: Option<Vec<usize>> =
                port.declared.shape().map(|shape| shape.iter().enumerate().map(size).collect());
            let generated = port.declared.dtype().zip(shape).and_then(|(dtype, shape)| {
                let count = shape
                    .iter()
                    .try_fold(1usize, |count, &size| count.checked_mul(size))
                    .filter(|&count| count <= MAX_ELEMENTS)?;
                let (domain, width) = (
                    domain(graph, port.value(), name, dtype),
                    shape.last().map_or(1, |&width| width.max(1)),
                );
                let element = |index: usize| {
                    domain.element(
                        index / width,
                        index % width,
                        width,
                        (length, spread),
                        &mut random,
                    )
                };
                Tensor::from_f64s(dtype, &shape, (0..count).map(element))
            });
            let refusal = || {
                Error::Refused(format!(
                    "no data can be made up for the input {name:?}, which is {}; give sample inputs",
                    port.declared
                ))
            };
            feeds.push((name.clone(), generated.ok_or_else(refusal)?));
        }
        batches.push(feeds);
    }
    Ok(GeneratedInputs(batches))
}

fn domain(graph: &Graph, input: ValueId, name: &Name, dtype: DType) -> Domain {
    let name = name.to_lowercase();
    match table_size(graph, input) {
        _ if name.contains("mask") => Domain::Mask,
        _ if dtype.is_float() => Domain::Real,
        _ if name.contains("position") => Domain::Positions,
        Some(size) => Domain::Indices(size),
        None if name.contains("len") => Domain::Length,
        None if dtype == DType::U8 => Domain::Indices(256),
        None => Domain::Bits,
    }
}

/// The size of the smallest table that `value` indexes.
fn table_size(graph: &Graph, value: ValueId) -> Option<i64> {
    let size = |indices: ValueId, user: NodeId| {
        let node = &graph[user];
        if node.op.standard_name() != "Gather" || node.input(1) != Some(indices) {
            return None;
        }
        graph[node.input(0)?].ty.shape()?.get(usize::try_from(node.int("axis")?).ok()?)?.fixed()
    };
    let copies = graph
        .downstream(value, 4, |op| op == "Cast" || (op != "Gather" && families::moves_data(op)));
    let sizes =
        copies.into_iter().flat_map(|x| graph.consumers(x).filter_map(move |user| size(x, user)));
    sizes.filter(|&size| size > 0).min()
}

impl Domain {
    fn element(
        self,
        row: usize,
        column: usize,
        width: usize,
        (length, spread): (usize, f64),
        random: &mut Rng,
    ) -> f64 {
        match self {
            Domain::Real => spread * ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0),
            Domain::Indices(size) if column.is_multiple_of(4) => {
                ((column / 4 + row) as i64 % (2 * EDGE) - EDGE).rem_euclid(size) as f64
            }
            Domain::Indices(size) => random.i64(0..size) as f64,
            Domain::Positions => column as f64,
            // The first row is whole, the second padded on the right, and the third on the left.
            Domain::Mask => {
                f64::from([true, column < width - width / 4, column >= width / 4][row % 3])
            }
            Domain::Length => length as f64,
            Domain::Bits => f64::from(random.f64() < 0.8),
        }
    }
}

/// `feeds` for the inputs that `graph` has, in its float types: the two models of a check may differ there.
pub fn fitted(graph: &Graph, feeds: &Feeds) -> Feeds {
    let fit = |(name, tensor): &(Name, Tensor)| {
        let declared =
            &graph.inputs().iter().find(|port| graph[port.value()].name == *name)?.declared;
        let converted = declared.dtype().and_then(|dtype| tensor.converted(dtype));
        Some((name.clone(), converted.unwrap_or_else(|| tensor.clone())))
    };
    feeds.iter().filter_map(fit).collect()
}

/// `feeds` with ones for each of `masks`, and with a zero at the end of each row if `padded`.
pub(super) fn with_padding(feeds: &Feeds, masks: &[graphlathe_ir::Name], padded: bool) -> Feeds {
    let ones = |mask: &Tensor| {
        let length = *mask.shape().last()?;
        let kept = (1..=mask.len()).map(|count| f64::from(!padded || count % length != 0));
        Tensor::from_f64s(mask.dtype(), mask.shape(), kept)
    };
    let vary = |(name, tensor): &(_, Tensor)| {
        let varied = masks.contains(name).then(|| ones(tensor)).flatten();
        (name.clone(), varied.unwrap_or_else(|| tensor.clone()))
    };
    feeds.iter().map(vary).collect()
}
