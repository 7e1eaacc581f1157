//! Inputs for a check: made-up ones, and given ones in a model's own types.

use fastrand::Rng;
use graphlathe_ir::evaluate::{Batches, EvalError, Feeds, Samples};
use graphlathe_ir::{DType, Graph, Name, NodeId, Op, Port, Tensor, ValueId};
use graphlathe_rewrite::Matching;

use super::ORIGINAL;
use super::sizes::{Aim, Axes};
use crate::error::{Error, WrapsError};

/// The most elements of a generated input.
const MAX_ELEMENTS: usize = 1 << 28;
/// For each batch: the size of an axis that counts samples, that of the others, and the spread of floats.
const BATCHES: [(i64, i64, f64); 2] = [(3, 64, 1.0), (1, 32, 3.0)];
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
    generate(graph, &Axes::of(graph), false)
}

/// Calls `check` with generated inputs, in whose last batch axes differ wherever the graph seems to
/// allow that. If the original cannot run those, it is called again with alike axes.
pub fn with_generated_inputs<T, E: WrapsError>(
    graph: &Graph,
    mut check: impl FnMut(&GeneratedInputs) -> Result<T, E>,
) -> Result<T, E> {
    let axes = Axes::of(graph);
    if let Ok(varied) = generate(graph, &axes, true) {
        let outcome = check(&varied);
        let error = outcome.as_ref().err().and_then(E::check_error);
        if !matches!(error, Some(Error::Evaluation { model: ORIGINAL, error: EvalError::Run(_) })) {
            return outcome;
        }
    }
    check(&generate(graph, &axes, false)?)
}

fn generate(graph: &Graph, axes: &Axes, varies: bool) -> Result<GeneratedInputs, Error> {
    let mut random = Rng::with_seed(0);
    let mut batches = Vec::new();
    for (number, (rows, length, spread)) in BATCHES.into_iter().enumerate() {
        let shapes =
            axes.shapes(Aim { rows, length, varies: varies && number + 1 == BATCHES.len() });
        let mut feeds = Feeds::new();
        for port in graph.inputs() {
            let Some(shape) = shapes.get(&port.value()) else { continue };
            let name = &graph[port.value()].name;
            let tensor = fill(graph, port, shape, (length as usize, spread), &mut random);
            let refusal = || {
                Error::refused(format!(
                    "no data can be made up for the input {name:?}, which is {}; give sample inputs",
                    port.declared
                ))
            };
            feeds.push((name.clone(), tensor.ok_or_else(refusal)?));
        }
        batches.push(feeds);
    }
    Ok(GeneratedInputs(batches))
}

fn fill(
    graph: &Graph,
    port: &Port,
    shape: &[Option<i64>],
    scales: (usize, f64),
    random: &mut Rng,
) -> Option<Tensor> {
    port.declared.rank()?;
    let dtype = port.declared.dtype()?;
    let shape: Vec<usize> =
        shape.iter().map(|&size| size?.try_into().ok()).collect::<Option<_>>()?;
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
    if count > MAX_ELEMENTS {
        return None;
    }
    let domain = domain(graph, port.value(), &graph[port.value()].name, dtype);
    let width = shape.last().map_or(1, |&width| width.max(1));
    let element =
        |index: usize| domain.element(index / width, index % width, width, scales, random);
    Tensor::from_f64s(dtype, &shape, (0..count).map(element))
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
        if node.op.id() != Op::Gather || node.input(1) != Some(indices) {
            return None;
        }
        graph[node.input(0)?].ty.shape()?.get(usize::try_from(node.int("axis")?).ok()?)?.fixed()
    };
    let copies =
        graph.downstream(value, 4, |op| op == Op::Cast || (op != Op::Gather && op.moves_data()));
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
