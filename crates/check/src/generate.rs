//! Generated inputs, for a check that is given no samples.

use fastrand::Rng;
use graphlathe_ir::evaluate::{Batches, EvalError, Feeds, Samples};
use graphlathe_ir::{DType, Graph, NodeId, Op, Port, Tensor, ValueId};
use graphlathe_rewrite::Matching;

use crate::error::{Error, ORIGINAL, WrapsError};
use crate::sizes::{Axes, Lengths, WantedSizes};

/// The most elements of a generated input.
const MAX_ELEMENTS: usize = 1 << 28;
/// Tables keep their special entries, such as the end of a text, among this many first and last rows.
const SPECIAL_ROWS: i64 = 4;
/// How many casts and reshapes are followed from an input to the table that it indexes.
const MAX_STEPS_TO_TABLE: usize = 4;

/// What one generated batch is like.
struct Recipe {
    sizes: WantedSizes,
    /// The standard deviation of floats.
    spread: f64,
}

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

/// Makes up two batches, guessing from each input's name and uses what it is for. Fails for an
/// input that is too large, or is no numeric tensor of known rank.
pub fn generate_inputs(graph: &Graph) -> Result<GeneratedInputs, Error> {
    generate(graph, &Axes::of(graph), Lengths::Equal)
}

/// Calls `check` with generated inputs, in whose last batch the axes have different sizes wherever
/// the graph seems to allow that. If the original cannot run those, it is called again with equal sizes.
pub fn with_generated_inputs<T, E: WrapsError>(
    graph: &Graph,
    mut check: impl FnMut(&GeneratedInputs) -> Result<T, E>,
) -> Result<T, E> {
    let axes = Axes::of(graph);
    if let Ok(inputs) = generate(graph, &axes, Lengths::Different) {
        match check(&inputs) {
            Err(error) if original_failed_to_run(&error) => {}
            outcome => return outcome,
        }
    }
    check(&generate(graph, &axes, Lengths::Equal)?)
}

fn original_failed_to_run(error: &impl WrapsError) -> bool {
    matches!(
        error.check_error(),
        Some(Error::Evaluation { model: ORIGINAL, error: EvalError::Run(_) })
    )
}

fn generate(graph: &Graph, axes: &Axes, last_batch: Lengths) -> Result<GeneratedInputs, Error> {
    let recipes = [
        Recipe { sizes: WantedSizes { rows: 3, length: 64, lengths: Lengths::Equal }, spread: 1.0 },
        Recipe { sizes: WantedSizes { rows: 1, length: 32, lengths: last_batch }, spread: 3.0 },
    ];
    let mut random = Rng::with_seed(0);
    let mut batches = Vec::new();
    for recipe in &recipes {
        let shapes = axes.shapes(recipe.sizes);
        let mut feeds = Feeds::new();
        for port in graph.inputs() {
            let Some(shape) = shapes.get(&port.value()) else { continue };
            let name = graph[port.value()].name.clone();
            let Some(tensor) = generate_tensor(graph, port, shape, recipe, &mut random) else {
                return Err(Error::CannotGenerate { input: name, ty: port.declared.clone() });
            };
            feeds.push((name, tensor));
        }
        batches.push(feeds);
    }
    Ok(GeneratedInputs(batches))
}

fn generate_tensor(
    graph: &Graph,
    port: &Port,
    shape: &[Option<i64>],
    recipe: &Recipe,
    random: &mut Rng,
) -> Option<Tensor> {
    let (Some(dtype), Some(_)) = (port.declared.dtype(), port.declared.rank()) else { return None };
    let shape: Vec<usize> =
        shape.iter().map(|&size| size?.try_into().ok()).collect::<Option<_>>()?;
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size))?;
    if count > MAX_ELEMENTS {
        return None;
    }
    let purpose = Purpose::guess(graph, port.value(), dtype);
    let width = shape.last().copied().unwrap_or(1);
    let elements = (0..count).map(|index| purpose.element(index, width, recipe, random));
    Tensor::from_f64s(dtype, &shape, elements)
}

/// What an input is for, as far as the graph and its name tell.
#[derive(Clone, Copy)]
enum Purpose {
    Real,
    /// Rows of a table of this size.
    Indices(i64),
    Positions,
    Mask,
    Length,
    /// It gets 0 and 1, which are valid for nearly anything.
    Unknown,
}

impl Purpose {
    fn guess(graph: &Graph, input: ValueId, dtype: DType) -> Purpose {
        let name = graph[input].name.to_lowercase();
        if name.contains("mask") {
            Purpose::Mask
        } else if dtype.is_float() {
            Purpose::Real
        } else if name.contains("position") {
            Purpose::Positions
        } else if let Some(size) = smallest_table(graph, input) {
            Purpose::Indices(size)
        } else if name.contains("len") {
            Purpose::Length
        } else if dtype == DType::U8 {
            Purpose::Indices(256)
        } else {
            Purpose::Unknown
        }
    }

    /// The element at `index` of a tensor whose last axis has the size `width`.
    fn element(self, index: usize, width: usize, recipe: &Recipe, random: &mut Rng) -> f64 {
        let row = index / width;
        let column = index % width;
        match self {
            // The sum of twelve uniform numbers is nearly normal, with variance 1.
            Purpose::Real => recipe.spread * ((0..12).map(|_| random.f64()).sum::<f64>() - 6.0),
            // Every fourth index takes the next of the special rows at the table's two ends.
            Purpose::Indices(size) if column.is_multiple_of(4) => {
                let turn = (column / 4 + row) as i64 % (2 * SPECIAL_ROWS);
                (turn - SPECIAL_ROWS).rem_euclid(size) as f64
            }
            Purpose::Indices(size) => random.i64(0..size) as f64,
            Purpose::Positions => column as f64,
            // The first row is whole, the second padded on the right, and the third on the left.
            Purpose::Mask => match row % 3 {
                0 => 1.0,
                1 => f64::from(column < width - width / 4),
                _ => f64::from(column >= width / 4),
            },
            Purpose::Length => recipe.sizes.length as f64,
            Purpose::Unknown => f64::from(random.f64() < 0.8),
        }
    }
}

/// The size of the smallest table that `input` indexes.
fn smallest_table(graph: &Graph, input: ValueId) -> Option<i64> {
    let keeps_indices = |op: Op| op == Op::Cast || (op != Op::Gather && op.moves_data());
    let mut sizes = Vec::new();
    for indices in graph.downstream(input, MAX_STEPS_TO_TABLE, keeps_indices) {
        sizes.extend(graph.consumers(indices).filter_map(|user| table_size(graph, user, indices)));
    }
    sizes.into_iter().filter(|&size| size > 0).min()
}

/// The size of the axis along which `node` gathers, if it is a Gather at `indices`.
fn table_size(graph: &Graph, node: NodeId, indices: ValueId) -> Option<i64> {
    let node = &graph[node];
    if !node.op.is(Op::Gather) || node.input(1) != Some(indices) {
        return None;
    }
    let shape = graph[node.input(0)?].ty.shape()?;
    let axis = usize::try_from(node.int("axis")?).ok()?;
    shape.get(axis)?.fixed()
}
