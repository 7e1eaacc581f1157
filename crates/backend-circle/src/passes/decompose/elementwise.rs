//! Elementwise functions in terms of the few that both runtimes have.

use std::f64::consts::LN_2;

use graphlathe_ir::{DType, Node, NodeId, Op, ValueId, op};
use graphlathe_passes::decompose::decompose_node;
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use crate::passes::matchers::{is_f32, result_sizes, sizes};

pub const RULES: &[Rule] = &[
    Rule { name: "elementwise", roots: &[], rewrite: elementwise },
    Rule { name: "two-operands", roots: &[Op::Max, Op::Mean, Op::Min, Op::Sum], rewrite: variadic },
    Rule { name: "power", roots: &[Op::Pow], rewrite: power },
];

/// `erf(x)` is `tanh(x * p(x^2))` to 1e-7 of its value, also near 0. These are the coefficients of a
/// minimax fit of `p` up to [`ERF_LIMIT`], with the highest power first.
const ERF_POLYNOMIAL: [f64; 7] = [
    1.41896928e-7,
    -5.66907782e-6,
    8.76401276e-5,
    -6.19790122e-4,
    -1.91826471e-4,
    0.102769055,
    1.12837927,
];
/// From here on `erf` is 1 in f32.
const ERF_LIMIT: f64 = 4.0;

fn elementwise(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let kind = patch[id].kind();
    matches(kind.is_standard())?;
    let node = patch[id].clone();
    if kind == Op::Elu && node.float("alpha") != Some(1.0) {
        return decompose_node(patch, id);
    }
    let y = match (kind, node.input(1)) {
        (Op::Xor, Some(other)) => op!(patch, Not(op!(patch, Equal(x, other)))),
        (Op::PRelu, Some(slope)) => {
            op!(patch, Add(op!(patch, Relu(x)), op!(patch, Mul(op!(patch, Min(x, 0.0)), slope))))
        }
        (Op::Mod, Some(divisor)) if node.flag("fmod") => {
            let rest = op!(patch, Mod(op!(patch, Abs(x)), op!(patch, Abs(divisor))));
            op!(patch, Where(op!(patch, Less(x, 0.0)), op!(patch, Neg(rest)), rest))
        }
        (Op::Sign, _) => {
            let negative = op!(patch, Where(op!(patch, Less(x, 0.0)), -1.0, x));
            op!(patch, Where(op!(patch, Greater(x, 0.0)), 1.0, negative))
        }
        _ if is_f32(patch, x) => function(patch, &node, x).or_no_match()?,
        _ => return Err(Declined::NoMatch),
    };
    patch.finish(y)
}

/// A function of one float.
fn function(patch: &mut Patch<'_>, node: &Node, x: ValueId) -> Option<ValueId> {
    let number = |name: &str| node.float(name).map(f64::from);
    Some(match node.kind() {
        Op::Ceil => op!(patch, Neg(op!(patch, Floor(op!(patch, Neg(x)))))),
        Op::Reciprocal => op!(patch, Div(1.0, x)),
        Op::Tan => op!(patch, Div(op!(patch, Sin(x)), op!(patch, Cos(x)))),
        Op::Softsign => op!(patch, Div(x, op!(patch, Add(op!(patch, Abs(x)), 1.0)))),
        Op::Softplus => {
            let small = op!(patch, Exp(op!(patch, Neg(op!(patch, Abs(x))))));
            op!(patch, Add(op!(patch, Relu(x)), log1p(patch, small)))
        }
        Op::HardSigmoid => {
            // Scaled by 6, the Clip is a RELU6, which fuses into the Add.
            let [alpha, beta] =
                [number("alpha")?, number("beta")?].map(|x| f64::from(x as f32 * 6.0));
            let scaled = if alpha == 1.0 { x } else { op!(patch, Mul(x, alpha)) };
            op!(patch, Mul(op!(patch, Clip(op!(patch, Add(scaled, beta)), 0.0, 6.0)), 1.0 / 6.0))
        }
        Op::ThresholdedRelu => op!(patch, Where(op!(patch, Greater(x, number("alpha")?)), x, 0.0)),
        Op::Shrink => {
            let limit = number("lambd")?;
            let bias = number("bias")?;
            let high =
                op!(patch, Where(op!(patch, Greater(x, limit)), op!(patch, Sub(x, bias)), 0.0));
            op!(patch, Where(op!(patch, Less(x, -limit)), op!(patch, Add(x, bias)), high))
        }
        Op::IsNaN => op!(patch, Not(op!(patch, Equal(x, x)))),
        Op::IsInf => {
            // A side that is not detected is compared with NaN, which nothing equals.
            let above = if node.flag("detect_positive") { f64::INFINITY } else { f64::NAN };
            let below = if node.flag("detect_negative") { f64::NEG_INFINITY } else { f64::NAN };
            op!(patch, Or(op!(patch, Equal(x, above)), op!(patch, Equal(x, below))))
        }
        Op::Log1p => log1p(patch, x),
        Op::Expm1 => {
            let half = op!(patch, Tanh(op!(patch, Mul(x, 0.5))));
            op!(patch, Mul(half, op!(patch, Add(op!(patch, Exp(x)), 1.0))))
        }
        Op::Cosh => {
            // Halved in the exponent, since `exp(x)` overflows before `cosh(x)` does.
            let half = op!(patch, Exp(op!(patch, Sub(op!(patch, Abs(x)), LN_2))));
            op!(patch, Add(half, op!(patch, Div(0.25, half))))
        }
        Op::Sinh => op!(patch, Mul(op!(patch, Tanh(x)), op!(patch, Cosh(x)))),
        Op::Atanh => {
            let negated = op!(patch, Neg(x));
            op!(patch, Mul(op!(patch, Sub(log1p(patch, x), log1p(patch, negated))), 0.5))
        }
        Op::Erf => erf(patch, x),
        _ => return None,
    })
}

/// `log(1 + x)`, corrected for what the sum has rounded away.
fn log1p(patch: &mut Patch<'_>, x: ValueId) -> ValueId {
    let sum = op!(patch, Add(x, 1.0));
    let lost = op!(patch, Div(op!(patch, Sub(x, op!(patch, Sub(sum, 1.0)))), sum));
    let is_small = op!(patch, Less(op!(patch, Abs(x)), 0.5));
    op!(patch, Add(op!(patch, Log(sum)), op!(patch, Where(is_small, lost, 0.0))))
}

fn erf(patch: &mut Patch<'_>, x: ValueId) -> ValueId {
    let x = op!(patch, Clip(x, -ERF_LIMIT, ERF_LIMIT));
    let square = op!(patch, Mul(x, x));
    let mut polynomial = patch.number(Some(DType::F32), ERF_POLYNOMIAL[0]);
    for &coefficient in &ERF_POLYNOMIAL[1..] {
        polynomial = op!(patch, Add(op!(patch, Mul(polynomial, square)), coefficient));
    }
    op!(patch, Tanh(op!(patch, Mul(x, polynomial))))
}

/// The kernels take exactly two operands, and there is none for Sum or Mean.
fn variadic(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let kind = patch[node].kind();
    let operands = patch[node].operands().collect_vec();
    let terms = operands.len();
    let adds = matches!(kind, Op::Mean | Op::Sum);
    matches(adds || terms != 2)?;
    let binary = if adds { Op::Add } else { kind };
    let combine = |a: ValueId, b: ValueId| patch.emit(binary, vec![a.into(), b.into()], Vec::new());
    let all = operands.into_iter().reduce(combine).or_no_match()?;
    let y = if kind == Op::Mean { op!(patch, Div(all, terms as f64)) } else { all };
    patch.finish(y)
}

fn power(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x, exponent] = patch.operands(node)?;
    matches(is_f32(patch, x))?;
    let keeps_shape = sizes(patch, x)? == result_sizes(patch, node)?;
    let known_exponent = if keeps_shape { patch.item(exponent) } else { None };
    let y = match known_exponent {
        Some(2.0) => op!(patch, Mul(x, x)),
        Some(3.0) => op!(patch, Mul(op!(patch, Mul(x, x)), x)),
        Some(0.5) => op!(patch, Sqrt(x)),
        Some(-0.5) => op!(patch, Div(1.0, op!(patch, Sqrt(x)))),
        _ if is_f32(patch, exponent) => return Err(Declined::NoMatch),
        _ => op!(patch, Pow(x, patch.cast(exponent, patch.dtype(x)?))),
    };
    patch.finish(y)
}
