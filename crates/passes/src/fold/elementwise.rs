//! Elementwise kernels. Floats are computed in f64 and rounded once; integers wrap around.

use graphlathe_ir::{Op, Tensor};
use itertools::izip;

use super::array::{Call, Kernel, Number};

pub fn kernel(op: Op) -> Option<Kernel> {
    Some(match op {
        Op::Cast => |call| {
            if call.is_float(0) {
                call.only_result(call.array::<f64>(0)?)
            } else {
                call.only_result(call.array::<i64>(0)?)
            }
        },
        Op::BitCast => |call| {
            Some(vec![
                Tensor::from_bytes(
                    call.dtype(0)?,
                    &call.shape(0)?,
                    call.input(0)?.bytes().into_owned().into(),
                )
                .ok()?,
            ])
        },
        Op::Where => choose,
        Op::Clip => |call| if call.is_float(0) { clip::<f64>(call) } else { clip::<i64>(call) },
        Op::Equal | Op::Greater | Op::GreaterOrEqual | Op::Less | Op::LessOrEqual => {
            |call| if call.is_float(0) { compare::<f64>(call) } else { compare::<i64>(call) }
        }
        Op::Add
        | Op::And
        | Op::BitShift
        | Op::BitwiseAnd
        | Op::BitwiseOr
        | Op::BitwiseXor
        | Op::Div
        | Op::Max
        | Op::Mean
        | Op::Min
        | Op::Mod
        | Op::Mul
        | Op::Or
        | Op::PRelu
        | Op::Pow
        | Op::Sub
        | Op::Sum
        | Op::Xor => |call| {
            if call.is_float(0) || call.is_float(1) {
                combine(call, on_floats)
            } else {
                combine(call, on_integers)
            }
        },
        Op::Abs | Op::BitwiseNot | Op::Neg | Op::Not | Op::Relu | Op::Sign => {
            |call| if call.is_float(0) { map_floats(call) } else { map_integers(call) }
        }
        Op::Acos
        | Op::Acosh
        | Op::Asin
        | Op::Asinh
        | Op::Atan
        | Op::Atanh
        | Op::Ceil
        | Op::Cos
        | Op::Cosh
        | Op::Elu
        | Op::Erf
        | Op::Exp
        | Op::Expm1
        | Op::Floor
        | Op::HardSigmoid
        | Op::IsInf
        | Op::IsNaN
        | Op::LeakyRelu
        | Op::Log
        | Op::Log1p
        | Op::Reciprocal
        | Op::Round
        | Op::Selu
        | Op::Shrink
        | Op::Sigmoid
        | Op::Sin
        | Op::Sinh
        | Op::Softplus
        | Op::Softsign
        | Op::Sqrt
        | Op::Tan
        | Op::Tanh
        | Op::ThresholdedRelu => map_floats,
        _ => return None,
    })
}

fn choose(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let (shape, [when, otherwise]) = (call.shape(0)?, [1, 2].map(|input| call.positions(input)));
    let (when, otherwise) = (when?, otherwise?);
    let options = izip!(
        call.broadcast::<i64>(0)?,
        when.broadcast(shape.as_slice())?,
        otherwise.broadcast(shape.as_slice())?
    );
    Some(vec![call.pick(
        &shape,
        options.map(|(condition, &when, &otherwise)| if condition != 0 { when } else { otherwise }),
    )?])
}

fn clip<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let [low, high] = [1, 2].map(|input| {
        call.input(input).map_or(Some(None), |limit| T::read(limit)?.first().copied().map(Some))
    });
    let (low, high) = (low?, high?);
    // An absent limit is the largest finite number of the type that the runtime computes in.
    let is_finite = call.input(0)?.to_f64s()?.iter().all(|x| x.is_finite());
    if !is_finite && (low.is_none() || high.is_none()) {
        return None;
    }
    let clipped = call
        .array::<T>(0)?
        .into_iter()
        .map(|x| x.larger(low.unwrap_or(x)).and_then(|x| x.smaller(high.unwrap_or(x))));
    call.only_result(clipped.collect::<Option<Vec<T>>>()?)
}

fn compare<T: Number>(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let test: fn(&T, &T) -> bool = match call.node.kind() {
        Op::Equal => T::eq,
        Op::Greater => T::gt,
        Op::GreaterOrEqual => T::ge,
        Op::Less => T::lt,
        _ => T::le,
    };
    call.only_result(
        call.broadcast::<T>(0)?
            .iter()
            .zip(&call.broadcast::<T>(1)?)
            .map(|(a, b)| i64::from(test(a, b))),
    )
}

/// Folds all inputs from the left.
fn combine<T: Number>(
    call: &Call<'_>,
    step: fn(&Call<'_>, T, T, usize) -> Option<T>,
) -> Option<Vec<Tensor>> {
    let mut totals = call.broadcast::<T>(0)?;
    for input in 1..call.inputs.len() {
        for (total, next) in totals.iter_mut().zip(call.broadcast::<T>(input)?) {
            *total = step(call, *total, next, input)?;
        }
    }
    call.only_result(totals)
}

fn on_floats(call: &Call<'_>, a: f64, b: f64, count: usize) -> Option<f64> {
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
        Op::Mod if call.node.flag("fmod") || a % b * b > 0.0 => a % b,
        Op::Mod if a % b == 0.0 => 0f64.copysign(b),
        Op::Mod => a % b + b,
        _ => return None,
    })
}

fn on_integers(call: &Call<'_>, a: i64, b: i64, _: usize) -> Option<i64> {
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
        Op::Mod => match a.checked_rem(b)? {
            rest if rest != 0 && (rest < 0) != (b < 0) && !call.node.flag("fmod") => rest + b,
            rest => rest,
        },
        Op::And | Op::BitwiseAnd => a & b,
        Op::Or | Op::BitwiseOr => a | b,
        Op::Xor | Op::BitwiseXor => a ^ b,
        Op::BitShift => {
            match (call.node.string("direction")?, (0..call.dtype(0)?.bits() as i64).contains(&b)) {
                ("LEFT", true) => a << b,
                ("LEFT", false) => 0,
                (_, true) => a >> b,
                (_, false) => a >> 63,
            }
        }
        _ => return None,
    })
}

fn map_integers(call: &Call<'_>) -> Option<Vec<Tensor>> {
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

fn map_floats(call: &Call<'_>) -> Option<Vec<Tensor>> {
    let node = call.node;
    let [alpha, beta, gamma, lambda, bias] = ["alpha", "beta", "gamma", "lambd", "bias"]
        .map(|name| f64::from(node.float(name).unwrap_or(0.0)));
    let negative = |x: f64, otherwise: f64| if x < 0.0 { otherwise } else { x };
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
        Op::Elu => negative(x, alpha * x.exp_m1()),
        Op::Erf => libm::erf(x),
        Op::Exp => x.exp(),
        Op::Expm1 => x.exp_m1(),
        Op::Floor => x.floor(),
        Op::HardSigmoid => (alpha * x + beta).clamp(0.0, 1.0),
        Op::IsInf => f64::from(
            x.is_infinite()
                && node.flag(if x < 0.0 { "detect_negative" } else { "detect_positive" }),
        ),
        Op::IsNaN => f64::from(x.is_nan()),
        Op::LeakyRelu => negative(x, alpha * x),
        Op::Log => x.ln(),
        Op::Log1p => x.ln_1p(),
        Op::Neg => -x,
        Op::Reciprocal => x.recip(),
        Op::Relu => negative(x, 0.0),
        Op::Round => x.round_ties_even(),
        Op::Selu => gamma * negative(x, alpha * x.exp_m1()),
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
        _ => 0.0,
    };
    call.only_result(call.array::<f64>(0)?.into_iter().map(map))
}
