//! Recurrent layers, unrolled.

use graphlathe_ir::{AttrValue, Node, NodeId, Op, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};
use itertools::Itertools;

/// Positions among the inputs.
const BIAS: usize = 3;
const LENGTHS: usize = 4;
const HIDDEN: usize = 5;
const CELL: usize = 6;
const PEEPHOLES: usize = 7;

/// One direction of a layer.
struct Cell<'a> {
    node: &'a Node,
    size: i64,
    /// Of a plain RNN.
    activation: Op,
    /// Transposed.
    weights: ValueId,
    bias: Option<ValueId>,
    hidden: ValueId,
    /// Of an LSTM.
    memory: Option<ValueId>,
}

/// Spells out a layer whose sequence has a fixed length of up to `max_steps`.
pub fn unroll(patch: &mut Patch<'_>, id: NodeId, max_steps: i64) -> Rewrite {
    let ([x, w, r], node) = (patch.operands(id)?, patch[id].clone());
    let has_options =
        node.flag("layout") || node.flag("input_forget") || node.given("clip").is_some();
    let has_extras = node.input(LENGTHS).or(node.input(PEEPHOLES)).is_some();
    ensure(!has_options && !has_extras, "it has lengths, peepholes or uncommon options")?;
    let activation = activation(&node).or_decline("it has uncommon activations")?;
    let steps = patch.shape(x)?.first().and_then(|steps| steps.fixed());
    let steps = steps.filter(|steps| (1..=max_steps).contains(steps));
    let steps = steps.or_decline("its sequence is dynamic or long")?;
    let shape = patch[r].ty.fixed_shape().or_decline("its size is unknown")?;
    let [directions, gates, size] =
        <[usize; 3]>::try_from(shape).ok().or_no_match()?.map(|n| n as i64);
    ensure(directions <= 2, "it has more than two directions")?;

    let zeros = patch.number(patch[x].ty.dtype(), 0.0);
    let zeros = op!(
        patch,
        Expand(zeros, op!(patch, Concat([directions], patch.size(x, 1), [size]; axis = 0)))
    );
    let (mut all, mut hiddens, mut memories) = (Vec::new(), Vec::new(), Vec::new());
    for direction in 0..directions {
        let mut own = |stacked: ValueId| op!(patch, Gather(stacked, direction));
        let (w, r, bias) = (own(w), own(r), node.input(BIAS).map(&mut own));
        let hidden = own(node.input(HIDDEN).unwrap_or(zeros));
        let memory = if node.kind() == Op::LSTM {
            Some(own(node.input(CELL).unwrap_or(zeros)))
        } else {
            None
        };
        let [input_bias, bias] = [0, 1].map(|half| Some(part(patch, bias?, half, gates)));
        let [w, weights] = [w, r].map(|matrix| op!(patch, Transpose(matrix; perm = vec![1, 0])));
        let driven = affine(patch, x, w, input_bias);

        let mut cell = Cell { node: &node, size, activation, weights, bias, hidden, memory };
        let backwards = direction == 1 || node.string("direction") == Some("reverse");
        let mut sequence = vec![hidden; steps as usize];
        for count in 0..steps {
            let step = if backwards { steps - 1 - count } else { count };
            let drive = op!(patch, Gather(driven, step));
            cell.advance(patch, drive);
            sequence[step as usize] = cell.hidden;
        }
        all.extend(stack(patch, sequence, 0));
        hiddens.push(cell.hidden);
        memories.extend(cell.memory);
    }
    let results = [stack(patch, all, 1), stack(patch, hiddens, 0), stack(patch, memories, 0)];
    patch.finish_all(&results)
}

/// That of a plain RNN. `None` if the layer names any that are not spelled out here.
fn activation(node: &Node) -> Option<Op> {
    let Some(AttrValue::Strings(names)) = node.given("activations") else { return Some(Op::Tanh) };
    if node.kind() != Op::RNN {
        return None;
    }
    let is_used = |known: &Op| names.iter().all(|name| name == known.name().as_bytes());
    [Op::Tanh, Op::Relu, Op::Sigmoid].into_iter().find(is_used)
}

impl Cell<'_> {
    /// `drive` is the input's share of all gates.
    fn advance(&mut self, patch: &mut Patch<'_>, drive: ValueId) {
        let recurrent = affine(patch, self.hidden, self.weights, self.bias);
        let (sum, size) = (op!(patch, Add(drive, recurrent)), self.size);
        let gate =
            |patch: &mut Patch<'_>, index| op!(patch, Sigmoid(part(patch, sum, index, size)));
        self.hidden = match (self.node.kind(), self.memory) {
            (_, Some(memory)) => {
                let [input, output, forget] = [0, 1, 2].map(|index| gate(patch, index));
                let news = op!(patch, Mul(input, op!(patch, Tanh(part(patch, sum, 3, size)))));
                let memory = op!(patch, Add(op!(patch, Mul(forget, memory)), news));
                self.memory = Some(memory);
                op!(patch, Mul(output, op!(patch, Tanh(memory))))
            }
            (Op::GRU, _) => {
                let [update, reset] = [0, 1].map(|index| gate(patch, index));
                let remembered = if self.node.flag("linear_before_reset") {
                    op!(patch, Mul(reset, part(patch, recurrent, 2, size)))
                } else {
                    let kept = op!(patch, Mul(reset, self.hidden));
                    let recurrent = affine(patch, kept, self.weights, self.bias);
                    part(patch, recurrent, 2, size)
                };
                let new =
                    op!(patch, Tanh(op!(patch, Add(part(patch, drive, 2, size), remembered))));
                op!(patch, Add(new, op!(patch, Mul(update, op!(patch, Sub(self.hidden, new))))))
            }
            _ => patch.emit(self.activation, vec![sum.into()], Vec::new()),
        };
    }
}

fn affine(patch: &mut Patch<'_>, x: ValueId, weights: ValueId, bias: Option<ValueId>) -> ValueId {
    let product = op!(patch, MatMul(x, weights));
    bias.map_or(product, |bias| op!(patch, Add(product, bias)))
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
