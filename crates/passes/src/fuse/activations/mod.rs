//! Activation functions, recognised by what they compute.
//!
//! The nodes between one value `x` and a root are brought into a normal [`Form`]. All ways to write
//! one function, whatever the order and grouping of their factors, then come out alike. A new
//! activation is one more case in [`Activation::of`].

mod form;
mod reader;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use graphlathe_ir::{Attribute, DType, NodeId, Op, ValueId, attrs};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure};

use form::{Call, Form, Function, ONE, X};
use reader::{Reader, possible_arguments};

pub const RULES: &[Rule] = &[Rule { name: "activation", roots: ROOTS, rewrite }];

/// The operators that an activation can end in.
const ROOTS: &[Op] = &[Op::Clip, Op::Div, Op::Log, Op::Mul, Op::Add, Op::Reciprocal];

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let result = patch.result(root)?;
    let dtype = patch[result].ty.dtype().or_no_match()?;
    // The model's constants were rounded to its type.
    let tolerance = match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 1e-2,
        _ => return Err(Declined::NoMatch),
    };
    let read_from = |x: ValueId| {
        let mut reader = Reader { graph: patch, x, nodes: Vec::new() };
        let activation = Activation::of(&reader.form(result)?, tolerance)?;
        if reader.nodes.len() > 1 { Some((activation, reader)) } else { None }
    };
    let (activation, Reader { x, nodes, .. }) =
        possible_arguments(patch, root).into_iter().find_map(read_from).or_no_match()?;

    patch.require(activation.op, dtype)?;
    let change = Visible::LAST_DIGIT | Visible::EXTREMES | Visible::ZERO_SIGN;
    patch.may_round_otherwise(x, result, change)?;
    // Exp is exact in the far tails, where ONNX Runtime's Sigmoid is 0 from -18 down.
    let has_exact_tails = nodes.iter().any(|&node| patch[node].kind() == Op::Exp);
    let changes_tails = has_exact_tails && patch.is_visible(result, change);
    ensure(!changes_tails, "a later node would see its tails")?;

    for node in nodes {
        patch.absorb(node);
    }
    let fused = patch.emit(activation.op, vec![x.into()], activation.attributes);
    patch.finish(fused)
}

/// An operator of one input.
struct Activation {
    op: Op,
    attributes: Vec<Attribute>,
}

impl Activation {
    /// The one that computes `form`.
    fn of(form: &Form, tolerance: f64) -> Option<Activation> {
        use Function::{Abs, Clamp, Erf, Inverse, Sigmoid, Softplus, Tanh};

        let Call { function, argument } = form.call.as_ref()?;
        // HardSigmoid and Swish take whatever line the model has.
        let [offset, slope, ..] = argument.addend;
        let x = || Form::polynomial(X);
        let cubic = Form::polynomial([0.0, 1.0, 0.0, 0.044715]).scaled(FRAC_2_PI.sqrt());
        let is = |known: Form| form.is_near(&known, tolerance);
        let found = |op, attributes| Some(Activation { op, attributes });
        match function {
            Erf if is(gelu(x().scaled(FRAC_1_SQRT_2).apply(Erf))) => found(Op::Gelu, attrs![]),
            Tanh if is(gelu(cubic.apply(Tanh))) => found(Op::Gelu, attrs![approximate = "tanh"]),
            Tanh if is(x_times(x().apply(Softplus).apply(Tanh))) => found(Op::Mish, attrs![]),
            Clamp if is(x_times(Form::line(0.5, 1.0 / 6.0).apply(Clamp))) => {
                found(Op::HardSwish, attrs![])
            }
            Clamp if is(Form::line(offset, slope).apply(Clamp)) => {
                found(Op::HardSigmoid, attrs![alpha = slope as f32, beta = offset as f32])
            }
            Sigmoid if is(x_times(Form::line(0.0, slope).apply(Sigmoid))) => {
                found(Op::Swish, attrs![alpha = slope as f32])
            }
            Sigmoid if is(x().apply(Sigmoid)) => found(Op::Sigmoid, attrs![]),
            Softplus if is(x().apply(Softplus)) => found(Op::Softplus, attrs![]),
            Inverse if is(x_times(Form { addend: ONE, ..x().apply(Abs) }.apply(Inverse))) => {
                found(Op::Softsign, attrs![])
            }
            _ => None,
        }
    }
}

/// `x * call`, for a form that is only a call.
fn x_times(call: Form) -> Form {
    Form { factor: X, ..call }
}

/// `x / 2 * (1 + call)`, for a form that is only a call.
fn gelu(call: Form) -> Form {
    Form { addend: X, factor: X, ..call }.scaled(0.5)
}
