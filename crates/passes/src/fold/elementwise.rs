//! Elementwise kernels. Floats are computed in f64 and rounded once; integers wrap around.

use graphlathe_ir::Tensor;
use itertools::izip;

use super::array::{Call, Kernel, Number};

pub fn kernel(op: &str) -> Option<Kernel> {
    Some(match op {
        "Cast" => |call| {
            if call.is_float(0) {
                call.only_result(call.array::<f64>(0)?)
            } else {
                call.only_result(call.array::<i64>(0)?)
            }
        },
        "BitCast" => |call| {
            Some(vec![
                Tensor::from_bytes(
                    call.dtype(0)?,
                    &call.shape(0)?,
                    call.input(0)?.bytes().into_owned().into(),
                )
                .ok()?,
            ])
        },
        "Where" => choose,
        "Clip" => |call| if call.is_float(0) { clip::<f64>(call) } else { clip::<i64>(call) },
        "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" => {
            |call| if call.is_float(0) { compare::<f64>(call) } else { compare::<i64>(call) }
        }
        "Add" | "And" | "BitShift" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" | "Div" | "Max"
        | "Mean" | "Min" | "Mod" | "Mul" | "Or" | "PRelu" | "Pow" | "Sub" | "Sum" | "Xor" => {
            |call| {
                if call.is_float(0) || call.is_float(1) {
                    combine(call, on_floats)
                } else {
                    combine(call, on_integers)
                }
            }
        }
        "Abs" | "BitwiseNot" | "Neg" | "Not" | "Relu" | "Sign" => {
            |call| if call.is_float(0) { map_floats(call) } else { map_integers(call) }
        }
        "Acos" | "Acosh" | "Asin" | "Asinh" | "Atan" | "Atanh" | "Ceil" | "Cos" | "Cosh"
        | "Elu" | "Erf" | "Exp" | "Expm1" | "Floor" | "HardSigmoid" | "IsInf" | "IsNaN"
        | "LeakyRelu" | "Log" | "Log1p" | "Reciprocal" | "Round" | "Selu" | "Shrink"
        | "Sigmoid" | "Sin" | "Sinh" | "Softplus" | "Softsign" | "Sqrt" | "Tan" | "Tanh"
        | "ThresholdedRelu" => map_floats,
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
        "Equal" => T::eq,
        "Greater" => T::gt,
        "GreaterOrEqual" => T::ge,
        "Less" => T::lt,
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
        "Add" | "Sum" => a + b,
        "Sub" => a - b,
        "Mul" => a * b,
        "Div" => a / b,
        "Pow" => a.powf(b),
        "Max" => a.larger(b)?,
        "Min" => a.smaller(b)?,
        "Mean" => (a * count as f64 + b) / (count + 1) as f64,
        "PRelu" if a < 0.0 => a * b,
        "PRelu" => a,
        "Mod" if call.node.flag("fmod") || a % b * b > 0.0 => a % b,
        "Mod" if a % b == 0.0 => 0f64.copysign(b),
        "Mod" => a % b + b,
        _ => return None,
    })
}

fn on_integers(call: &Call<'_>, a: i64, b: i64, _: usize) -> Option<i64> {
    Some(match call.node.kind() {
        "Add" => a.wrapping_add(b),
        "Sub" => a.wrapping_sub(b),
        "Mul" => a.wrapping_mul(b),
        "Div" => a.checked_div(b)?,
        // Runtimes go through floats, which hold this much exactly.
        "Pow" => {
            a.checked_pow(b.try_into().ok()?).filter(|power| power.unsigned_abs() < 1 << 31)?
        }
        "Max" => a.max(b),
        "Min" => a.min(b),
        "PRelu" if a < 0 => a.wrapping_mul(b),
        "PRelu" => a,
        "Mod" => match a.checked_rem(b)? {
            rest if rest != 0 && (rest < 0) != (b < 0) && !call.node.flag("fmod") => rest + b,
            rest => rest,
        },
        "And" | "BitwiseAnd" => a & b,
        "Or" | "BitwiseOr" => a | b,
        "Xor" | "BitwiseXor" => a ^ b,
        "BitShift" => {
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
        "Abs" => i64::wrapping_abs,
        "BitwiseNot" => |x| !x,
        "Neg" => i64::wrapping_neg,
        "Not" => |x| 1 - x,
        "Relu" => |x| x.max(0),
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
        "Abs" => x.abs(),
        "Acos" => x.acos(),
        "Acosh" => x.acosh(),
        "Asin" => x.asin(),
        "Asinh" => x.asinh(),
        "Atan" => x.atan(),
        "Atanh" => x.atanh(),
        "Ceil" => x.ceil(),
        "Cos" => x.cos(),
        "Cosh" => x.cosh(),
        "Elu" => negative(x, alpha * x.exp_m1()),
        "Erf" => libm::erf(x),
        "Exp" => x.exp(),
        "Expm1" => x.exp_m1(),
        "Floor" => x.floor(),
        "HardSigmoid" => (alpha * x + beta).clamp(0.0, 1.0),
        "IsInf" => f64::from(
            x.is_infinite()
                && node.flag(if x < 0.0 { "detect_negative" } else { "detect_positive" }),
        ),
        "IsNaN" => f64::from(x.is_nan()),
        "LeakyRelu" => negative(x, alpha * x),
        "Log" => x.ln(),
        "Log1p" => x.ln_1p(),
        "Neg" => -x,
        "Reciprocal" => x.recip(),
        "Relu" => negative(x, 0.0),
        "Round" => x.round_ties_even(),
        "Selu" => gamma * negative(x, alpha * x.exp_m1()),
        "Shrink" if x < -lambda => x + bias,
        "Shrink" if x > lambda => x - bias,
        "Sigmoid" => 1.0 / (1.0 + (-x).exp()),
        "Sign" if x != 0.0 => x.signum(),
        "Sin" => x.sin(),
        "Sinh" => x.sinh(),
        "Softplus" => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        "Softsign" => x / (1.0 + x.abs()),
        "Sqrt" => x.sqrt(),
        "Tan" => x.tan(),
        "Tanh" => x.tanh(),
        "ThresholdedRelu" if x > alpha => x,
        _ => 0.0,
    };
    call.only_result(call.array::<f64>(0)?.into_iter().map(map))
}
