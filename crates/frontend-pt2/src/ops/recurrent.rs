//! Recurrent layers, and their single steps.

use graphlathe_ir::{AttrValue, Attribute, attrs};
use itertools::Itertools;

use super::activations::TRAINING;
use super::attention::{is_padded, never_empty};
use super::linear::linear;
use super::{Many, One, Rule, many, one};
use crate::build::{Operand, Val, op};
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    many("lstm", |c| layers(c, "LSTM", &[0, 3, 1, 2])),
    many("gru", |c| layers(c, "GRU", &[1, 0, 2])),
    many("rnn_tanh rnn_relu", |c| layers(c, "RNN", &[0])),
    many("lstm_cell", lstm_cell),
    one("gru_cell", gru_cell),
    one("rnn_tanh_cell", |c| projections(c, c.val(1)?).map(|(x, h)| (x + h).apply("Tanh"))),
    one("rnn_relu_cell", |c| projections(c, c.val(1)?).map(|(x, h)| (x + h).apply("Relu"))),
];

/// `gates` lists, in ONNX's order, the position of each gate in PyTorch's weights.
fn layers<'a>(c: &Call<'a>, name: &str, gates: &[i64]) -> Many<'a> {
    ensure(!c.has("batch_sizes"), "it takes a packed sequence")?;
    let (training, dropout) = (c.flag("train")?, c.get::<f64>("dropout")?);
    ensure(!training || dropout == 0.0, TRAINING)?;
    let typed =
        |name| -> Many<'a> { Ok(c.vals(name)?.into_iter().map(|x| x.cast(c.dtype())).collect()) };
    let (mut states, parameters) = (typed("hx")?, typed("params")?);
    let directions = if c.flag("bidirectional")? { 2 } else { 1 };
    let per_direction = if c.flag("has_biases")? { 4 } else { 2 };
    let per_layer = directions as usize * per_direction;
    let expected = c.get::<i64>("num_layers")? * per_layer as i64;
    ensure(parameters.len() as i64 == expected, "it projects its hidden state")?;
    let hidden = states.first().and_then(|state| state.dim(2).fixed());
    let hidden = hidden.filter(|&size| size < 1 << 31).ok_or("its hidden size is dynamic")?;

    let direction = if directions == 2 { "bidirectional" } else { "forward" };
    let mut attributes = attrs![direction = direction, hidden_size = hidden];
    match c.name {
        "gru" => attributes.extend(attrs![linear_before_reset = 1]),
        "rnn_relu" => attributes.push(Attribute::new(
            "activations",
            AttrValue::Strings(vec!["Relu".into(); directions as usize]),
        )),
        _ => {}
    }
    let reordered = |x: Val<'a>| {
        c.builder
            .concat(gates.iter().map(|gate| x.narrow(0, gate * hidden, (gate + 1) * hidden)), 0)
    };
    let order = if c.flag("batch_first")? { [1, 0, 2] } else { [0, 1, 2] };
    let given = c.typed(0)?.permute(order);
    let mut x = given;
    if is_padded(given, 1) {
        x = never_empty(given);
        states = states.into_iter().map(never_empty).collect();
    }
    let unpadded = |y: Val<'a>| {
        if is_padded(given, 1) { y.slice(1, c.builder.int(0), given.size(1)) } else { y }
    };
    let mut finals = Vec::new();
    for (layer, own) in (0..).zip(parameters.chunks(per_layer)) {
        let stacked = |index: usize| {
            c.builder.stack(own.chunks(per_direction).map(|set| reordered(set[index])), 0)
        };
        let bias = (per_direction == 4).then(|| c.builder.concat([stacked(2), stacked(3)], 1));
        let initial = states
            .iter()
            .map(|state| Some(state.narrow(0, layer * directions, (layer + 1) * directions)));
        let inputs =
            [Some(x), Some(stacked(0)), Some(stacked(1)), bias, None].into_iter().chain(initial);
        let results = c.builder.emit(
            name,
            inputs.map(Operand::from).collect(),
            attributes.clone(),
            1 + states.len(),
        );
        x = results[0].permute([0, 2, 1, 3]).merge(2, 3);
        finals.push(results);
    }
    let states = (1..=states.len())
        .map(|index| c.builder.concat(finals.iter().map(|results| results[index]), 0));
    Ok([unpadded(x).permute(order)].into_iter().chain(states.map(unpadded)).collect_vec())
}

/// What the input and the hidden state each give to the gates.
fn projections<'a>(c: &Call<'a>, hidden: Val<'a>) -> Lowered<(Val<'a>, Val<'a>)> {
    let from_input = linear(c.typed(0)?, c.typed("w_ih")?, c.opt_typed("b_ih")?);
    Ok((from_input, linear(hidden.cast(c.dtype()), c.typed("w_hh")?, c.opt_typed("b_hh")?)))
}

fn lstm_cell<'a>(c: &Call<'a>) -> Many<'a> {
    let (hidden, cell) = c.vals("hx")?.into_iter().collect_tuple().ok_or("it needs two states")?;
    let (x, h) = projections(c, hidden)?;
    let gates = op!(4 of Split(x + h; axis = -1, num_outputs = 4));
    let [input, forget, output] = [0, 1, 3].map(|gate| gates[gate].apply("Sigmoid"));
    let cell = forget * cell + input * gates[2].apply("Tanh");
    Ok(vec![output * cell.apply("Tanh"), cell])
}

fn gru_cell<'a>(c: &Call<'a>) -> One<'a> {
    let hidden = c.typed("hx")?;
    let (x, h) = projections(c, hidden)?;
    let [x, h] = [x, h].map(|gates| op!(3 of Split(gates; axis = -1, num_outputs = 3)));
    let [reset, update] = [0, 1].map(|gate| (x[gate] + h[gate]).apply("Sigmoid"));
    let candidate = (x[2] + reset * h[2]).apply("Tanh");
    Ok(candidate + update * (hidden - candidate))
}
