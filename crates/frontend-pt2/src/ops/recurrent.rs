//! Recurrent layers, and their single steps.

use graphlathe_ir::{AttrValue, Attribute, Op, Operand, attrs};
use itertools::Itertools;

use super::activations::TRAINING;
use super::attention::{needs_padding, pad_if_empty};
use super::linear::linear;
use super::rule::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    many("lstm", |c| layers(c, Op::LSTM, &[0, 3, 1, 2])),
    many("gru", |c| layers(c, Op::GRU, &[1, 0, 2])),
    many("rnn_tanh rnn_relu", |c| layers(c, Op::RNN, &[0])),
    many("lstm_cell", lstm_cell),
    one("gru_cell", gru_cell),
    one("rnn_tanh_cell", |c| Ok(Projections::of(c, c.val(1)?)?.sum().apply(Op::Tanh))),
    one("rnn_relu_cell", |c| Ok(Projections::of(c, c.val(1)?)?.sum().apply(Op::Relu))),
];

/// What all layers of a stack have in common.
struct Layer {
    op: Op,
    /// In ONNX's order, the position of each gate in PyTorch's weights.
    gates: &'static [i64],
    hidden_size: i64,
    /// For each direction PyTorch lists the weights of the input and of the state, then any biases.
    parameters_per_direction: usize,
    attributes: Vec<Attribute>,
}

fn layers<'a>(c: &Call<'a>, op: Op, gates: &'static [i64]) -> Many<'a> {
    ensure(!c.has("batch_sizes"), "it takes a packed sequence")?;
    let training = c.flag("train")?;
    let dropout = c.get::<f64>("dropout")?;
    ensure(!training || dropout == 0.0, TRAINING)?;
    let typed =
        |name| -> Many<'a> { Ok(c.vals(name)?.into_iter().map(|x| x.cast(c.dtype())).collect()) };
    let mut states = typed("hx")?;
    let parameters = typed("params")?;
    let directions = if c.flag("bidirectional")? { 2 } else { 1 };
    let parameters_per_direction = if c.flag("has_biases")? { 4 } else { 2 };
    let per_layer = directions as usize * parameters_per_direction;
    let expected = c.get::<i64>("num_layers")? * per_layer as i64;
    ensure(parameters.len() as i64 == expected, "it projects its hidden state")?;
    let hidden_size = match states.first().and_then(|state| state.dim(2).fixed()) {
        Some(size) if size < 1 << 31 => size,
        _ => return Err("its hidden size is dynamic".into()),
    };
    let attributes = attributes(c, directions, hidden_size);
    let layer = Layer { op, gates, hidden_size, parameters_per_direction, attributes };

    // ONNX has time first, and the batch second.
    let order = if c.flag("batch_first")? { [1, 0, 2] } else { [0, 1, 2] };
    let given = c.typed(0)?.permute(order);
    let pads_batch = needs_padding(given, 1);
    let mut x = given;
    if pads_batch {
        x = pad_if_empty(given);
        states = states.into_iter().map(pad_if_empty).collect();
    }
    let mut results_by_layer = Vec::new();
    for (index, parameters) in (0..).zip(parameters.chunks(per_layer)) {
        let own_part =
            |state: &Val<'a>| state.narrow(0, index * directions, (index + 1) * directions);
        let results = layer.apply(x, parameters, states.iter().map(own_part));
        // The directions go side by side in the last axis.
        x = results[0].permute([0, 2, 1, 3]).merge(2, 3);
        results_by_layer.push(results);
    }

    let unpadded =
        |y: Val<'a>| if pads_batch { y.slice(1, c.builder.int(0), given.size(1)) } else { y };
    let mut outputs = vec![unpadded(x).permute(order)];
    for state in 1..=states.len() {
        let by_layer = results_by_layer.iter().map(|results| results[state]);
        outputs.push(unpadded(c.builder.concat(by_layer, 0)));
    }
    Ok(outputs)
}

fn attributes(c: &Call<'_>, directions: i64, hidden_size: i64) -> Vec<Attribute> {
    let direction = if directions == 2 { "bidirectional" } else { "forward" };
    let mut attributes = attrs![direction = direction, hidden_size = hidden_size];
    match c.name {
        "gru" => attributes.extend(attrs![linear_before_reset = 1]),
        "rnn_relu" => {
            let activations = vec![Op::Relu.name().into(); directions as usize];
            attributes.push(Attribute::new("activations", AttrValue::Strings(activations)));
        }
        _ => {}
    }
    attributes
}

impl Layer {
    /// Adds one layer. Its results are the sequence, and then the final value of each state.
    fn apply<'a>(
        &self,
        x: Val<'a>,
        parameters: &[Val<'a>],
        initial_states: impl ExactSizeIterator<Item = Val<'a>>,
    ) -> Vec<Val<'a>> {
        let builder = x.builder;
        // The parameter at `index` of each direction, stacked.
        let stacked = |index: usize| {
            let directions = parameters.chunks(self.parameters_per_direction);
            builder.stack(directions.map(|own| self.reorder_gates(own[index])), 0)
        };
        let has_biases = self.parameters_per_direction == 4;
        let bias = if has_biases {
            builder.concat([stacked(2), stacked(3)], 1).into()
        } else {
            Operand::Absent
        };
        let sequence_lengths = Operand::Absent;
        let mut operands =
            vec![x.into(), stacked(0).into(), stacked(1).into(), bias, sequence_lengths];
        let result_count = 1 + initial_states.len();
        operands.extend(initial_states.map(Operand::from));
        builder.emit_results(self.op, operands, self.attributes.clone(), result_count)
    }

    fn reorder_gates<'a>(&self, parameter: Val<'a>) -> Val<'a> {
        let size = self.hidden_size;
        let gates =
            self.gates.iter().map(|gate| parameter.narrow(0, gate * size, (gate + 1) * size));
        parameter.builder.concat(gates, 0)
    }
}

/// What the input and the hidden state each give to the gates of a cell.
struct Projections<'a> {
    input: Val<'a>,
    hidden: Val<'a>,
}

impl<'a> Projections<'a> {
    fn of(c: &Call<'a>, hidden: Val<'a>) -> Lowered<Projections<'a>> {
        Ok(Projections {
            input: linear(c.typed(0)?, c.typed("w_ih")?, c.opt_typed("b_ih")?),
            hidden: linear(hidden.cast(c.dtype()), c.typed("w_hh")?, c.opt_typed("b_hh")?),
        })
    }

    fn sum(self) -> Val<'a> {
        self.input + self.hidden
    }
}

fn lstm_cell<'a>(c: &Call<'a>) -> Many<'a> {
    let (hidden, cell) = c.vals("hx")?.into_iter().collect_tuple().ok_or("it needs two states")?;
    let gates = Projections::of(c, hidden)?.sum().split_evenly(-1, 4);
    let [input, forget, output] = [0, 1, 3].map(|gate| gates[gate].apply(Op::Sigmoid));
    let cell = forget * cell + input * gates[2].apply(Op::Tanh);
    Ok(vec![output * cell.apply(Op::Tanh), cell])
}

fn gru_cell<'a>(c: &Call<'a>) -> One<'a> {
    let hidden = c.typed("hx")?;
    let projections = Projections::of(c, hidden)?;
    let x = projections.input.split_evenly(-1, 3);
    let h = projections.hidden.split_evenly(-1, 3);
    let [reset, update] = [0, 1].map(|gate| (x[gate] + h[gate]).apply(Op::Sigmoid));
    let candidate = (x[2] + reset * h[2]).apply(Op::Tanh);
    Ok(candidate + update * (hidden - candidate))
}
