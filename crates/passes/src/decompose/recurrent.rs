//! Recurrent layers, unrolled.

use graphlathe_ir::{AttrValue, Dim, Node, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, ensure};
use itertools::Itertools;

use super::products::plus_bias;

/// Positions among the inputs.
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const HIDDEN: usize = 5;
const CELL: usize = 6;
const PEEPHOLES: usize = 7;

/// A layer that can be unrolled.
struct Layer {
    node: Node,
    x: ValueId,
    /// The weights for the input and for the state, as ONNX names them.
    w: ValueId,
    r: ValueId,
    /// Of a plain RNN.
    activation: Op,
    steps: i64,
    directions: i64,
    /// The width of the hidden state, and of each gate.
    size: i64,
    /// The width of all gates together.
    gates_width: i64,
}

/// One direction of a layer, with its state.
struct Cell<'a> {
    layer: &'a Layer,
    /// The input's term of all gates, for all steps.
    input_terms: ValueId,
    /// The recurrent weights, transposed.
    weights: ValueId,
    bias: Option<ValueId>,
    hidden: ValueId,
    /// Of an LSTM.
    memory: Option<ValueId>,
}

/// Replaces an RNN, a GRU or an LSTM by the nodes of each of its steps. The sequence must have a
/// fixed length of up to `max_steps`.
pub fn unroll(patch: &mut Patch<'_>, id: NodeId, max_steps: i64) -> Rewrite {
    let layer = Layer::read(patch, id, max_steps)?;
    let zero = patch.number(patch[layer.x].ty.dtype(), 0.0);
    let batch = patch.size(layer.x, 1);
    let state_shape = op!(patch, Concat([layer.directions], batch, [layer.size]; axis = 0));
    let zero_state = op!(patch, Expand(zero, state_shape));

    let mut sequences = Vec::new();
    let mut last_hidden = Vec::new();
    let mut last_memory = Vec::new();
    for direction in 0..layer.directions {
        let mut cell = Cell::new(patch, &layer, direction, zero_state);
        let is_reversed = direction == 1 || layer.node.string("direction") == Some("reverse");
        let mut sequence = vec![cell.hidden; layer.steps as usize];
        for count in 0..layer.steps {
            let step = if is_reversed { layer.steps - 1 - count } else { count };
            cell.advance(patch, step);
            sequence[step as usize] = cell.hidden;
        }
        sequences.extend(stack(patch, sequence, 0));
        last_hidden.push(cell.hidden);
        last_memory.extend(cell.memory);
    }
    let results =
        [stack(patch, sequences, 1), stack(patch, last_hidden, 0), stack(patch, last_memory, 0)];
    patch.finish_all(&results)
}

impl Layer {
    fn read(patch: &Patch<'_>, id: NodeId, max_steps: i64) -> Rewrite<Layer> {
        let [x, w, r] = patch.operands(id)?;
        let node = patch[id].clone();
        let has_options =
            node.flag("layout") || node.flag("input_forget") || node.given("clip").is_some();
        let has_extras = node.input(LENGTHS).is_some() || node.input(PEEPHOLES).is_some();
        ensure(!has_options && !has_extras, "it has lengths, peepholes or uncommon options")?;
        let activation = activation(&node).or_decline("it has uncommon activations")?;
        let steps = match patch.shape(x)?.first() {
            Some(&Dim::Fixed(steps)) if (1..=max_steps).contains(&steps) => steps,
            _ => return Err(Declined::Because("its sequence is dynamic or long".into())),
        };
        let shape = patch[r].ty.fixed_shape().or_decline("its size is unknown")?;
        let shape = <[usize; 3]>::try_from(shape).ok().or_no_match()?;
        let [directions, gates_width, size] = shape.map(|size| size as i64);
        ensure(directions <= 2, "it has more than two directions")?;
        Ok(Layer { node, x, w, r, activation, steps, directions, size, gates_width })
    }
}

/// The activation of a plain RNN. `None` for one that is not supported, and for a GRU or an LSTM
/// that names its own.
fn activation(node: &Node) -> Option<Op> {
    let Some(AttrValue::Strings(names)) = node.given("activations") else { return Some(Op::Tanh) };
    if node.kind() != Op::RNN {
        return None;
    }
    let is_used = |known: &Op| names.iter().all(|name| name == known.name().as_bytes());
    [Op::Tanh, Op::Relu, Op::Sigmoid].into_iter().find(is_used)
}

impl<'a> Cell<'a> {
    /// `zero_state` stands in for an initial state that is not given.
    fn new(patch: &mut Patch<'_>, layer: &'a Layer, direction: i64, zero_state: ValueId) -> Self {
        let node = &layer.node;
        let mut own = |of_all_directions: ValueId| op!(patch, Gather(of_all_directions, direction));
        let input_weights = own(layer.w);
        let weights = own(layer.r);
        let biases = node.input(BIAS).map(&mut own);
        let hidden = own(node.input(HIDDEN).unwrap_or(zero_state));
        let memory = match node.kind() {
            Op::LSTM => Some(own(node.input(CELL).unwrap_or(zero_state))),
            _ => None,
        };
        let input_bias = biases.map(|biases| part(patch, biases, 0, layer.gates_width));
        let bias = biases.map(|biases| part(patch, biases, 1, layer.gates_width));
        let input_weights = op!(patch, Transpose(input_weights; perm = vec![1, 0]));
        let weights = op!(patch, Transpose(weights; perm = vec![1, 0]));
        let input_terms = affine(patch, layer.x, input_weights, input_bias);
        Cell { layer, input_terms, weights, bias, hidden, memory }
    }

    /// Updates the state with the input at `step`.
    fn advance(&mut self, patch: &mut Patch<'_>, step: i64) {
        let &Layer { ref node, size, activation, .. } = self.layer;
        let input_term = op!(patch, Gather(self.input_terms, step));
        let recurrent_term = affine(patch, self.hidden, self.weights, self.bias);
        let sum = op!(patch, Add(input_term, recurrent_term));
        let mut gate = |index| op!(patch, Sigmoid(part(patch, sum, index, size)));
        self.hidden = if let Some(memory) = self.memory {
            let [input, output, forget] = [0, 1, 2].map(&mut gate);
            let candidate = op!(patch, Tanh(part(patch, sum, 3, size)));
            let added = op!(patch, Mul(input, candidate));
            let memory = op!(patch, Add(op!(patch, Mul(forget, memory)), added));
            self.memory = Some(memory);
            op!(patch, Mul(output, op!(patch, Tanh(memory))))
        } else if node.kind() == Op::GRU {
            let [update, reset] = [0, 1].map(&mut gate);
            let remembered = if node.flag("linear_before_reset") {
                op!(patch, Mul(reset, part(patch, recurrent_term, 2, size)))
            } else {
                let kept = op!(patch, Mul(reset, self.hidden));
                let recurrent_term = affine(patch, kept, self.weights, self.bias);
                part(patch, recurrent_term, 2, size)
            };
            let candidate = op!(patch, Add(part(patch, input_term, 2, size), remembered));
            let candidate = op!(patch, Tanh(candidate));
            let difference = op!(patch, Sub(self.hidden, candidate));
            op!(patch, Add(candidate, op!(patch, Mul(update, difference))))
        } else {
            patch.emit(activation, vec![sum.into()], Vec::new())
        };
    }
}

fn affine(patch: &mut Patch<'_>, x: ValueId, weights: ValueId, bias: Option<ValueId>) -> ValueId {
    let product = op!(patch, MatMul(x, weights));
    plus_bias(patch, product, bias)
}

/// One of the equal parts of the last axis.
fn part(patch: &mut Patch<'_>, x: ValueId, index: i64, size: i64) -> ValueId {
    op!(patch, Slice(x, [index * size], [(index + 1) * size], [-1]))
}

/// Along a new axis; `None` if there are no items.
fn stack(patch: &mut Patch<'_>, items: Vec<ValueId>, axis: i64) -> Option<ValueId> {
    let items =
        items.into_iter().map(|item| op!(patch, Unsqueeze(item, [axis])).into()).collect_vec();
    if items.is_empty() { None } else { Some(patch.emit(Op::Concat, items, attrs![axis = axis])) }
}
