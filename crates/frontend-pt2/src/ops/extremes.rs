//! Maxima and minima along axes. In PyTorch a NaN wins, and ONNX Runtime skips it or not by where it
//! stands. NaN is looked for only where the model can make one.

use graphlathe_ir::{DType, attrs};

use super::reductions::{any, axes};
use super::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[
    one("amax", |c| values(c, "Max")),
    one("amin", |c| values(c, "Min")),
    many("aminmax", |c| Ok(vec![values(c, "Min")?, values(c, "Max")?])),
    many("max", |c| of_any_overload(c, "Max")),
    many("min", |c| of_any_overload(c, "Min")),
    one("argmax", |c| position(c, "Max")),
    one("argmin", |c| position(c, "Min")),
];

/// `kind` is `Max` or `Min`.
pub fn extreme<'a>(x: Val<'a>, kind: &str, axes: &[i64], keep: bool) -> Val<'a> {
    let plain = x.reduce(&format!("Reduce{kind}"), axes, keep);
    if x.bounds().nan { any(x.apply("IsNaN"), axes, keep).choose(f64::NAN, plain) } else { plain }
}

fn values<'a>(c: &Call<'a>, kind: &str) -> One<'a> {
    Ok(extreme(c.typed(0)?, kind, &axes(c)?, c.flag("keepdim")?))
}

/// Of two tensors, of all elements, or along an axis with the positions.
fn of_any_overload<'a>(c: &Call<'a>, kind: &str) -> Many<'a> {
    if let Some(other) = c.opt_typed("other")? {
        return Ok(vec![c.typed(0)?.combine(kind, other)]);
    }
    Ok(vec![values(c, kind)?, position(c, kind)?])
}

fn position<'a>(c: &Call<'a>, kind: &str) -> One<'a> {
    let (x, axis, keep) = (c.val(0)?, c.axis(0)?, c.flag("keepdim")?);
    Ok(match c.has("dim") && x.rank() > 0 {
        true => position_along(x, kind, axis, keep),
        false => {
            position_along(x.flat(), kind, 0, false).framed(if keep { x.rank() } else { 0 }, 0)
        }
    })
}

/// That of the first NaN, or else of the first extreme.
fn position_along<'a>(x: Val<'a>, kind: &str, axis: i64, keep: bool) -> Val<'a> {
    let find = |x: Val<'a>, name: &str| {
        x.builder.emit(name, vec![x.into()], attrs![axis = axis, keepdims = i64::from(keep)], 1)[0]
    };
    let plain = find(x, &format!("Arg{kind}"));
    if !x.bounds().nan {
        return plain;
    }
    let is_nan = x.apply("IsNaN");
    any(is_nan, &[axis], keep).choose(find(is_nan.cast(DType::I32), "ArgMax"), plain)
}
