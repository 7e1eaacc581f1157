//! Elementwise kernels. Floats are computed in f64 and rounded once; integers wrap around.

use graphlathe_ir::{Op, Tensor};
use itertools::izip;

use super::call::{Call, Kernel, Results, on_floats_or_integers};
use super::number::Number;

/// Those that [`combine`] computes.
#[rustfmt::skip]
const COMBINING: &[Op] = &[
    Op::Add, Op::And, Op::BitShift, Op::BitwiseAnd, Op::BitwiseOr, Op::BitwiseXor, Op::Div,
    Op::Max, Op::Mean, Op::Min, Op::Mod, Op::Mul, Op::Or, Op::PRelu, Op::Pow, Op::Sub, Op::Sum,
    Op::Xor,
];
/// Those that [`map_floats`] computes, and that take no integers.
#[rustfmt::skip]
const FLOAT_FUNCTIONS: &[Op] = &[
    Op::Acos, Op::Acosh, Op::Asin, Op::Asinh, Op::Atan, Op::Atanh, Op::Ceil, Op::Cos, Op::Cosh,
    Op::Elu, Op::Erf, Op::Exp, Op::Expm1, Op::Floor, Op::HardSigmoid, Op::IsInf, Op::IsNaN,
    Op::LeakyRelu, Op::Log, Op::Log1p, Op::Reciprocal, Op::Round, Op::Selu, Op::Shrink,
    Op::Sigmoid, Op::Sin, Op::Sinh, Op::Softplus, Op::Softsign, Op::Sqrt, Op::Tan, Op::Tanh,
    Op::ThresholdedRelu,
];

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Cast => on_floats_or_integers!(cast),
        Op::BitCast => bit_cast,
        Op::Where => select,
        Op::Clip => on_floats_or_integers!(clip),
        Op::Equal | Op::Greater | Op::GreaterOrEqual | Op::Less | Op::LessOrEqual => {
            on_floats_or_integers!(compare)
        }
        _ if COMBINING.contains(&op) => combine,
        Op::Abs | Op::BitwiseNot | Op::Neg | Op::Not | Op::Relu | Op::Sign => {
            |call| if call.is_float(0) { map_floats(call) } else { map_integers(call) }
        }
        _ if FLOAT_FUNCTIONS.contains(&op) => map_floats,
        _ => return None,
    })
}

fn cast<T: Number>(call: &Call<'_>) -> Results {
    call.only_result(call.array::<T>(0)?)
}

fn bit_cast(call: &Call<'_>) -> Results {
    let bytes = call.input(0)?.bytes().into_owned();
    Some(vec![Tensor::from_bytes(call.dtype(0)?, &call.shape(0)?, bytes.into()).ok()?])
}

fn select(call: &Call<'_>) -> Results {
    let shape = call.shape(0)?;
    let when = call.positions(1)?;
    let otherwise = call.positions(2)?;
    let conditions = call.broadcast::<i64>(0)?;
    let choices = izip!(conditions, when.broadcast(&shape[..])?, otherwise.broadcast(&shape[..])?);
    let chosen =
        choices.map(|(condition, &when, &otherwise)| if condition != 0 { when } else { otherwise });
    Some(vec![call.pick(&shape, chosen)?])
}

fn clip<T: Number>(call: &Call<'_>) -> Results {
    let low = if let Some(limit) = call.input(1) { Some(T::read_first(limit)?) } else { None };
    let high = if let Some(limit) = call.input(2) { Some(T::read_first(limit)?) } else { None };
    // An absent limit is the largest finite number of the type that the runtime computes in.
    let is_finite = call.input(0)?.to_f64s()?.iter().all(|x| x.is_finite());
    if !is_finite && (low.is_none() || high.is_none()) {
        return None;
    }
    let mut elements = call.array::<T>(0)?;
    for x in &mut elements {
        *x = x.larger(low.unwrap_or(*x))?;
        *x = x.smaller(high.unwrap_or(*x))?;
    }
    call.only_result(elements)
}

fn compare<T: Number>(call: &Call<'_>) -> Results {
    let test: fn(&T, &T) -> bool = match call.node.kind() {
        Op::Equal => T::eq,
        Op::Greater => T::gt,
        Op::GreaterOrEqual => T::ge,
        Op::Less => T::lt,
        _ => T::le,
    };
    let left = call.broadcast::<T>(0)?;
    let right = call.broadcast::<T>(1)?;
    call.only_result(left.iter().zip(&right).map(|(a, b)| i64::from(test(a, b))))
}

/// An operator of two or more inputs. Those of Pow can be an integer and a float.
fn combine(call: &Call<'_>) -> Results {
    if call.is_float(0) || call.is_float(1) {
        fold_inputs(call, |a, b, count| combine_floats(call, a, b, count))
    } else {
        fold_inputs(call, |a, b, _| combine_integers(call, a, b))
    }
}

/// Folds the inputs from the left. `step` is given the total so far, the next element, and the
/// number of inputs in that total.
fn fold_inputs<T: Number>(call: &Call<'_>, step: impl Fn(T, T, usize) -> Option<T>) -> Results {
    let mut totals = call.broadcast::<T>(0)?;
    for input in 1..call.inputs.len() {
        for (total, next) in totals.iter_mut().zip(call.broadcast::<T>(input)?) {
            *total = step(*total, next, input)?;
        }
    }
    call.only_result(totals)
}

fn combine_floats(call: &Call<'_>, a: f64, b: f64, count: usize) -> Option<f64> {
    Some(match call.node.kind() {
        Op::Add | Op::Sum => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::Pow => a.powf(b),
        Op::Max => a.larger(b)?,
        Op::Min => a.smaller(b)?,
        Op::Mean => (a * count as f64 + b) / (count + 1) as f64,
        Op::PRelu if a < 0.0 => a * b,
        Op::PRelu => a,
        // Without `fmod`, the remainder has the sign of the divisor.
        Op::Mod if call.node.flag("fmod") || a % b * b > 0.0 => a % b,
        Op::Mod if a % b == 0.0 => 0f64.copysign(b),
        Op::Mod => a % b + b,
        _ => return None,
    })
}

fn combine_integers(call: &Call<'_>, a: i64, b: i64) -> Option<i64> {
    Some(match call.node.kind() {
        Op::Add => a.wrapping_add(b),
        Op::Sub => a.wrapping_sub(b),
        Op::Mul => a.wrapping_mul(b),
        Op::Div => a.checked_div(b)?,
        // Runtimes go through floats, which hold this much exactly.
        Op::Pow => {
            a.checked_pow(b.try_into().ok()?).filter(|power| power.unsigned_abs() < 1 << 31)?
        }
        Op::Max => a.max(b),
        Op::Min => a.min(b),
        Op::PRelu if a < 0 => a.wrapping_mul(b),
        Op::PRelu => a,
        Op::Mod => {
            let rest = a.checked_rem(b)?;
            let has_sign_of_divisor = rest == 0 || (rest < 0) == (b < 0);
            if has_sign_of_divisor || call.node.flag("fmod") { rest } else { rest + b }
        }
        Op::And | Op::BitwiseAnd => a & b,
        Op::Or | Op::BitwiseOr => a | b,
        Op::Xor | Op::BitwiseXor => a ^ b,
        Op::BitShift => {
            let shifts_all_out = !(0..call.dtype(0)?.bits() as i64).contains(&b);
            match call.node.string("direction")? {
                "LEFT" if shifts_all_out => 0,
                "LEFT" => a << b,
                _ if shifts_all_out => a >> 63,
                _ => a >> b,
            }
        }
        _ => return None,
    })
}

fn map_integers(call: &Call<'_>) -> Results {
    let map: fn(i64) -> i64 = match call.node.kind() {
        Op::Abs => i64::wrapping_abs,
        Op::BitwiseNot => |x| !x,
        Op::Neg => i64::wrapping_neg,
        Op::Not => |x| 1 - x,
        Op::Relu => |x| x.max(0),
        _ => i64::signum,
    };
    call.only_result(call.array::<i64>(0)?.into_iter().map(map))
}

fn map_floats(call: &Call<'_>) -> Results {
    let node = call.node;
    let attribute = |name: &str| f64::from(node.float(name).unwrap_or(0.0));
    let [alpha, beta, gamma, lambda, bias] =
        ["alpha", "beta", "gamma", "lambd", "bias"].map(attribute);
    let map = |x: f64| match node.kind() {
        Op::Abs => x.abs(),
        Op::Acos => x.acos(),
        Op::Acosh => x.acosh(),
        Op::Asin => x.asin(),
        Op::Asinh => x.asinh(),
        Op::Atan => x.atan(),
        Op::Atanh => x.atanh(),
        Op::Ceil => x.ceil(),
        Op::Cos => x.cos(),
        Op::Cosh => x.cosh(),
        Op::Elu if x < 0.0 => alpha * x.exp_m1(),
        Op::Erf => libm::erf(x),
        Op::Exp => x.exp(),
        Op::Expm1 => x.exp_m1(),
        Op::Floor => x.floor(),
        Op::HardSigmoid => (alpha * x + beta).clamp(0.0, 1.0),
        Op::IsInf if x == f64::NEG_INFINITY => f64::from(node.flag("detect_negative")),
        Op::IsInf if x == f64::INFINITY => f64::from(node.flag("detect_positive")),
        Op::IsNaN => f64::from(x.is_nan()),
        Op::LeakyRelu if x < 0.0 => alpha * x,
        Op::Log => x.ln(),
        Op::Log1p => x.ln_1p(),
        Op::Neg => -x,
        Op::Reciprocal => x.recip(),
        Op::Relu if x < 0.0 => 0.0,
        Op::Elu | Op::LeakyRelu | Op::Relu => x,
        Op::Round => x.round_ties_even(),
        Op::Selu if x < 0.0 => gamma * (alpha * x.exp_m1()),
        Op::Selu => gamma * x,
        Op::Shrink if x < -lambda => x + bias,
        Op::Shrink if x > lambda => x - bias,
        Op::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Op::Sign if x != 0.0 => x.signum(),
        Op::Sin => x.sin(),
        Op::Sinh => x.sinh(),
        Op::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Op::Softsign => x / (1.0 + x.abs()),
        Op::Sqrt => x.sqrt(),
        Op::Tan => x.tan(),
        Op::Tanh => x.tanh(),
        Op::ThresholdedRelu if x > alpha => x,
        // The remaining cases of IsInf, Shrink, Sign and ThresholdedRelu.
        _ => 0.0,
    };
    call.only_result(call.array::<f64>(0)?.into_iter().map(map))
}
