//! Activation functions, recognised by what they compute.
//!
//! The nodes between one value `x` and a root are brought into the form `p(x) + q(x) * f(g(x))`,
//! where `p` and `q` are polynomials and `g` is such a form again. All spellings of one function,
//! whatever the order and grouping of their factors, then come out alike.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use graphlathe_ir::{Attribute, DType, Graph, NodeId, Op, Source, ValueId, attrs};
use graphlathe_rewrite::matchers::values::clamp;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure};
use itertools::Itertools;
use smallvec::SmallVec;

use super::statistics::plain_number;

pub const RULES: &[Rule] = &[Rule {
    name: "activation",
    roots: &[Op::Clip, Op::Div, Op::Log, Op::Mul, Op::Add, Op::Reciprocal],
    rewrite,
}];

/// The most nodes that one function is spelled with.
const MAX_NODES: usize = 16;

/// Coefficients from the constant term up.
type Polynomial = [f64; 4];

const ZERO: Polynomial = [0.0; 4];
const ONE: Polynomial = [1.0, 0.0, 0.0, 0.0];
const X: Polynomial = [0.0, 1.0, 0.0, 0.0];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Function {
    Abs,
    /// To the range from 0 to 1.
    Clamp,
    Erf,
    Exp,
    Inverse,
    Sigmoid,
    Softplus,
    Tanh,
}

#[derive(Clone, Debug)]
struct Form {
    plain: Polynomial,
    factor: Polynomial,
    call: Option<(Function, Box<Form>)>,
}

fn product(a: Polynomial, b: Polynomial) -> Option<Polynomial> {
    let mut result = ZERO;
    for ((i, a), (j, b)) in a
        .iter()
        .enumerate()
        .cartesian_product(b.iter().enumerate())
        .filter(|((_, a), (_, b))| **a * **b != 0.0)
    {
        *result.get_mut(i + j)? += a * b;
    }
    Some(result)
}

impl Form {
    fn polynomial(plain: Polynomial) -> Form {
        Form { plain, factor: ZERO, call: None }
    }

    fn number(number: f64) -> Form {
        Form::polynomial([number, 0.0, 0.0, 0.0])
    }

    fn apply(self, function: Function) -> Form {
        Form { plain: ZERO, factor: ONE, call: Some((function, Box::new(self))) }
    }

    fn scaled(self, by: f64) -> Form {
        Form {
            plain: self.plain.map(|c| c * by),
            factor: self.factor.map(|c| c * by),
            call: self.call,
        }
    }

    /// Splits two forms into the one that may have a call, and a polynomial.
    fn with_polynomial(self, other: Form) -> Option<(Form, Polynomial)> {
        if other.call.is_none() {
            Some((self, other.plain))
        } else {
            self.call.is_none().then_some((other, self.plain))
        }
    }

    fn plus(self, other: Form) -> Option<Form> {
        let (form, term) = self.with_polynomial(other)?;
        Some(Form { plain: std::array::from_fn(|index| form.plain[index] + term[index]), ..form })
    }

    fn times(self, other: Form) -> Option<Form> {
        let (form, by) = self.with_polynomial(other)?;
        Some(Form {
            plain: product(form.plain, by)?,
            factor: product(form.factor, by)?,
            call: form.call,
        })
    }

    /// The argument, if this is exactly `1 + function(argument)`.
    fn one_plus(&self, function: Function) -> Option<Form> {
        let (called, argument) =
            self.call.as_ref().filter(|_| self.plain == ONE && self.factor == ONE)?;
        (*called == function).then(|| (**argument).clone())
    }

    fn inverse(self) -> Form {
        match self.one_plus(Function::Exp) {
            Some(argument) => argument.scaled(-1.0).apply(Function::Sigmoid),
            None if self.call.is_none() && self.plain[1..] == ZERO[1..] => {
                Form::number(self.plain[0].recip())
            }
            None => self.apply(Function::Inverse),
        }
    }

    /// Equal, up to the rounding of the model's constants.
    fn is_near(&self, other: &Form, tolerance: f64) -> bool {
        let near = |a: &Polynomial, b: &Polynomial| {
            a.iter().zip(b).all(|(a, b)| (a - b).abs() <= tolerance * b.abs())
        };
        let calls = match (&self.call, &other.call) {
            (Some((f, a)), Some((g, b))) => f == g && a.is_near(b, tolerance),
            (a, b) => a.is_none() && b.is_none(),
        };
        calls && near(&self.plain, &other.plain) && near(&self.factor, &other.factor)
    }
}

struct Reader<'a> {
    graph: &'a Graph,
    x: ValueId,
    nodes: Vec<NodeId>,
}

impl Reader<'_> {
    fn form(&mut self, value: ValueId) -> Option<Form> {
        let graph = self.graph;
        if value == self.x {
            return Some(Form::polynomial(X));
        }
        let Some(id) = graph.producer(value) else {
            return plain_number(graph, value, self.x).map(Form::number);
        };
        self.nodes.push(id);
        let node = Some(&graph[id])
            .filter(|node| is_arithmetic(node.kind()) && self.nodes.len() <= 2 * MAX_NODES)?;
        let first = self.form(clamp(graph, id).map_or(node.input(0)?, |(x, ..)| x))?;
        let mut second = || self.form(node.input(1)?);
        match node.kind() {
            Op::Add => first.plus(second()?),
            Op::Sub => first.plus(second()?.scaled(-1.0)),
            Op::Mul => first.times(second()?),
            Op::Div => first.times(second()?.inverse()),
            Op::Neg => Some(first.scaled(-1.0)),
            Op::Reciprocal => Some(first.inverse()),
            Op::Pow => {
                let exponent = plain_number(graph, node.input(1)?, self.x)
                    .filter(|exponent| [2.0, 3.0].contains(exponent))?;
                (1..exponent as usize)
                    .try_fold(first.clone(), |power, _| power.times(first.clone()))
            }
            Op::Clip => {
                let (_, low, high) =
                    clamp(graph, id).filter(|(_, low, high)| (high - low).is_normal())?;
                let inside = first.plus(Form::number(-low))?.scaled((high - low).recip());
                inside.apply(Function::Clamp).scaled(high - low).plus(Form::number(low))
            }
            Op::HardSigmoid => Some(
                first
                    .scaled(node.float("alpha")?.into())
                    .plus(Form::number(node.float("beta")?.into()))?
                    .apply(Function::Clamp),
            ),
            Op::Log => Some(first.one_plus(Function::Exp)?.apply(Function::Softplus)),
            op => Some(first.apply(function(op)?)),
        }
    }
}

fn function(op: Op) -> Option<Function> {
    Some(match op {
        Op::Abs => Function::Abs,
        Op::Erf => Function::Erf,
        Op::Exp => Function::Exp,
        Op::Sigmoid => Function::Sigmoid,
        Op::Softplus => Function::Softplus,
        Op::Tanh => Function::Tanh,
        Op::Clip | Op::HardSigmoid => Function::Clamp,
        _ => return None,
    })
}

fn is_arithmetic(op: Op) -> bool {
    function(op).is_some()
        || matches!(
            op,
            Op::Add | Op::Div | Op::Log | Op::Mul | Op::Neg | Op::Pow | Op::Reciprocal | Op::Sub
        )
}

/// The operator that computes `form`.
fn operator(form: &Form, tolerance: f64) -> Option<(Op, Vec<Attribute>)> {
    let x = || Form::polynomial(X);
    let times_x = |form: Form| Form { factor: X, ..form };
    let gelu =
        |odd: Form| Form { plain: X.map(|c| c / 2.0), factor: X.map(|c| c / 2.0), call: odd.call };
    let (function, argument) = form.call.as_ref()?;
    let [offset, slope, ..] = argument.plain;
    let line = |offset: f64, slope: f64| Form::polynomial([offset, slope, 0.0, 0.0]);
    let cubic = Form::polynomial([0.0, 1.0, 0.0, 0.044715]).scaled(FRAC_2_PI.sqrt());
    let of = |argument: Form| argument.apply(*function);
    let is = |known: Form| form.is_near(&known, tolerance);
    Some(match function {
        Function::Erf if is(gelu(of(x().scaled(FRAC_1_SQRT_2)))) => (Op::Gelu, attrs![]),
        Function::Tanh if is(gelu(of(cubic))) => (Op::Gelu, attrs![approximate = "tanh"]),
        Function::Tanh if is(times_x(of(x().apply(Function::Softplus)))) => (Op::Mish, attrs![]),
        Function::Clamp if is(times_x(of(line(0.5, 1.0 / 6.0)))) => (Op::HardSwish, attrs![]),
        Function::Clamp if is(of(line(offset, slope))) => {
            (Op::HardSigmoid, attrs![alpha = slope as f32, beta = offset as f32])
        }
        Function::Sigmoid if is(times_x(of(line(0.0, slope)))) => {
            (Op::Swish, attrs![alpha = slope as f32])
        }
        Function::Sigmoid if is(of(x())) => (Op::Sigmoid, attrs![]),
        Function::Softplus if is(of(x())) => (Op::Softplus, attrs![]),
        Function::Inverse if is(times_x(of(Form { plain: ONE, ..x().apply(Function::Abs) }))) => {
            (Op::Softsign, attrs![])
        }
        _ => return None,
    })
}

/// The values that the root may be a function of, nearest first; none if it calls no function.
fn candidates(graph: &Graph, root: NodeId) -> SmallVec<[ValueId; 2 * MAX_NODES]> {
    let mut values: SmallVec<[ValueId; 2 * MAX_NODES]> = graph[root].operands().collect();
    let mut calls = function(graph[root].kind()).is_some();
    for index in 0..2 * MAX_NODES {
        let Some(&value) = values.get(index) else { break };
        if let Some(node) =
            graph.producer(value).map(|node| &graph[node]).filter(|node| is_arithmetic(node.kind()))
        {
            calls |= function(node.kind()).is_some();
            for operand in node.operands() {
                if !values.contains(&operand) {
                    values.push(operand);
                }
            }
        }
    }
    values.retain(|&mut value| calls && graph[value].source() != Source::Constant);
    values
}

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let result = patch.result(root)?;
    let dtype = patch[result]
        .ty
        .dtype()
        .filter(|&dtype| dtype == DType::F32 || dtype.is_half())
        .or_no_match()?;
    let tolerance = match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 2e-3,
        _ => 1e-2,
    };
    let recognise = |x: ValueId| {
        let mut reader = Reader { graph: patch, x, nodes: Vec::new() };
        Some((x, operator(&reader.form(result)?, tolerance)?, reader.nodes))
            .filter(|(.., nodes)| nodes.len() > 1)
    };
    let (x, (op, attributes), nodes) =
        candidates(patch, root).into_iter().find_map(recognise).or_no_match()?;
    patch.require(op, dtype)?;
    let change = Visible::LAST_DIGIT | Visible::EXTREMES | Visible::ZERO_SIGN;
    patch.may_round_otherwise(x, result, change)?;
    // Exp is exact in the far tails, where ONNX Runtime's Sigmoid is 0 from -18 down.
    let has_exact_tails = nodes.iter().any(|&node| patch[node].kind() == Op::Exp);
    ensure(
        !has_exact_tails || !patch.is_visible(result, change),
        "a later node would see its tails",
    )?;
    nodes.into_iter().for_each(|node| patch.absorb(node));
    let fused = patch.emit(op, vec![x.into()], attributes);
    patch.finish(fused)
}
