//! Recurrent layers, unrolled over their fixed number of steps.

use graphlathe_ir::{AttrValue, DType, Node, NodeId, ValueId};
use itertools::Itertools;

use crate::circle::emit::{Run, concat, is_f32, reshape, sizes, slice, transpose};
use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

pub const RULES: &[Rule] =
    &[Rule { name: "unroll-recurrence", roots: &["GRU", "LSTM", "RNN"], rewrite: unroll }];

/// Each step takes over a dozen nodes.
const MAX_STEPS: i64 = 512;

/// One direction of a layer.
struct Cell<'a> {
    node: &'a Node,
    width: i64,
    /// The weights and bias that the state meets: for all gates, but apart for a GRU's last.
    feedback: Vec<(ValueId, Option<ValueId>)>,
}

impl Cell<'_> {
    /// The columns of some gates.
    fn gates(&self, patch: &mut Patch<'_>, all: ValueId, first: i64, count: i64) -> ValueId {
        slice(patch, all, 1, Run::of(first * self.width, count * self.width))
    }

    /// What the state `hidden` adds to one part of the gates.
    fn feedback(&self, patch: &mut Patch<'_>, hidden: ValueId, part: usize) -> ValueId {
        let (weights, bias) = self.feedback[part];
        let product = op!(patch, MatMul(hidden, weights));
        bias.map_or(product, |bias| op!(patch, Add(product, bias)))
    }

    /// The next hidden state and memory, from what the input adds to the gates.
    fn step(
        &self,
        patch: &mut Patch<'_>,
        x: ValueId,
        [hidden, memory]: [ValueId; 2],
    ) -> [ValueId; 2] {
        let mut summed = |count: i64| {
            op!(patch, Add(self.gates(patch, x, 0, count), self.feedback(patch, hidden, 0)))
        };
        match self.node.kind() {
            "LSTM" => {
                let all = summed(4);
                let open = op!(patch, Sigmoid(self.gates(patch, all, 0, 3)));
                let [input, output, forget] =
                    [0, 1, 2].map(|gate| self.gates(patch, open, gate, 1));
                let new = op!(patch, Mul(input, op!(patch, Tanh(self.gates(patch, all, 3, 1)))));
                let memory = op!(patch, Add(op!(patch, Mul(forget, memory)), new));
                [op!(patch, Mul(output, op!(patch, Tanh(memory)))), memory]
            }
            "GRU" => {
                let both = summed(2);
                let open = op!(patch, Sigmoid(both));
                let [update, reset] = [0, 1].map(|gate| self.gates(patch, open, gate, 1));
                let recalled = if self.node.flag("linear_before_reset") {
                    op!(patch, Mul(reset, self.feedback(patch, hidden, 1)))
                } else {
                    let kept = op!(patch, Mul(reset, hidden));
                    self.feedback(patch, kept, 1)
                };
                let new = op!(patch, Tanh(op!(patch, Add(self.gates(patch, x, 2, 1), recalled))));
                let old = op!(patch, Mul(update, op!(patch, Sub(hidden, new))));
                [op!(patch, Add(new, old)), memory]
            }
            _ => {
                let sum = summed(1);
                [op!(patch, Tanh(sum)), memory]
            }
        }
    }
}

/// Whether a node has the usual activations, one length for all sequences, and no other option.
fn is_plain(node: &Node) -> bool {
    let usual: &[&str] = match node.kind() {
        "LSTM" => &["Sigmoid", "Tanh", "Tanh"],
        "GRU" => &["Sigmoid", "Tanh"],
        _ => &["Tanh"],
    };
    let is_usual = match node.given("activations") {
        Some(AttrValue::Strings(names)) => {
            names.iter().zip(usual.iter().cycle()).all(|(a, b)| a == b)
        }
        _ => true,
    };
    let has_option =
        node.given("clip").is_some() || node.flag("input_forget") || node.flag("layout");
    is_usual && !has_option && node.input(4).is_none() && node.input(7).is_none()
}

/// Entry `index` of the first axis of `x`.
fn entry(patch: &mut Patch<'_>, x: ValueId, index: i64) -> Rewrite<ValueId> {
    let (shape, one) = (sizes(patch, x)?, slice(patch, x, 0, Run::of(index, 1)));
    Ok(reshape(patch, one, shape.get(1..).or_no_match()?))
}

fn unroll(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, weights, recurrence], node) = (patch.operands(id)?, patch[id].clone());
    matches(is_f32(patch, x))?;
    ensure(
        is_plain(&node),
        "it has lengths, peepholes, a clip, a batch-first layout or other activations",
    )?;
    let [steps, batch, _] = sizes(patch, x)?.into_iter().collect_array().or_no_match()?;
    let [directions, gates, width] =
        sizes(patch, recurrence)?.into_iter().collect_array().or_no_match()?;
    ensure(steps <= MAX_STEPS, "it has too many steps to unroll")?;
    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for direction in 0..directions {
        let mut own = |x: Option<ValueId>| x.map(|x| entry(patch, x, direction)).transpose();
        let (bias, hidden, memory) =
            (own(node.input(3))?, own(node.input(5))?, own(node.input(6))?);
        let (weights, recurrence) =
            (entry(patch, weights, direction)?, entry(patch, recurrence, direction)?);
        // The rows of some gates as a factor, and their bias, which starts at `offset`.
        let mut part = |weights: ValueId, offset: i64, rows: Run| {
            let own = slice(patch, weights, 0, rows);
            let bias =
                bias.map(|all| slice(patch, all, 0, Run::of(offset + rows.start, rows.length)));
            (transpose(patch, own, &[1, 0]), bias)
        };
        let parts = match node.kind() {
            "GRU" => vec![Run::of(0, 2 * width), Run::of(2 * width, width)],
            _ => vec![Run::of(0, gates)],
        };
        let feedback = parts.into_iter().map(|rows| part(recurrence, gates, rows)).collect();
        let (cell, (weights, bias)) =
            (Cell { node: &node, width, feedback }, part(weights, 0, Run::of(0, gates)));
        let projected = op!(patch, MatMul(x, weights));
        let projected = bias.map_or(projected, |bias| op!(patch, Add(projected, bias)));
        let zeros = op!(patch, Expand(patch.number(Some(DType::F32), 0.0), [batch, width]));
        let mut state = [hidden.unwrap_or(zeros), memory.unwrap_or(zeros)];
        let backwards = direction == 1 || node.string("direction") == Some("reverse");
        let mut history = vec![zeros; steps as usize];
        for step in (0..steps).map(|step| if backwards { steps - 1 - step } else { step }) {
            let input = entry(patch, projected, step)?;
            state = cell.step(patch, input, state);
            history[step as usize] = state[0];
        }
        let history = concat(patch, history, 0);
        results[0].push(reshape(patch, history, &[steps, 1, batch, width]));
        for (last, value) in results[1..].iter_mut().zip(state) {
            last.push(reshape(patch, value, &[1, batch, width]));
        }
    }
    let joined =
        results.into_iter().zip([1, 0, 0]).map(|(parts, axis)| Some(concat(patch, parts, axis)));
    let joined = joined.collect_vec();
    patch.finish_all(&joined)
}
