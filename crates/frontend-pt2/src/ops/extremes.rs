//! Maxima and minima along axes.
//!
//! In PyTorch any NaN makes the result NaN, while ONNX Runtime skips a NaN or not, depending on its
//! position. So NaN is looked for separately, but only where the model can make one.

use graphlathe_ir::{DType, Op, attrs};

use super::rule::{Many, One, Rule, many, one};
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[
    one("amax", |c| values(c, MAXIMUM)),
    one("amin", |c| values(c, MINIMUM)),
    many("aminmax", |c| Ok(vec![values(c, MINIMUM)?, values(c, MAXIMUM)?])),
    many("max", |c| of_any_overload(c, MAXIMUM)),
    many("min", |c| of_any_overload(c, MINIMUM)),
    one("argmax", |c| position(c, MAXIMUM)),
    one("argmin", |c| position(c, MINIMUM)),
];

/// The operators that find a maximum, or those that find a minimum.
#[derive(Clone, Copy)]
pub struct Extreme {
    elementwise: Op,
    reduction: Op,
    position: Op,
}

pub const MAXIMUM: Extreme =
    Extreme { elementwise: Op::Max, reduction: Op::ReduceMax, position: Op::ArgMax };
pub const MINIMUM: Extreme =
    Extreme { elementwise: Op::Min, reduction: Op::ReduceMin, position: Op::ArgMin };

/// The extreme over `axes`, or NaN if there is one among the elements.
pub fn extreme<'a>(x: Val<'a>, kind: Extreme, axes: &[i64], keep: bool) -> Val<'a> {
    let plain = x.reduce(kind.reduction, axes, keep);
    if x.bounds().nan { x.apply(Op::IsNaN).any(axes, keep).choose(f64::NAN, plain) } else { plain }
}

fn values<'a>(c: &Call<'a>, kind: Extreme) -> One<'a> {
    Ok(extreme(c.typed(0)?, kind, &c.reduced_axes()?, c.flag("keepdim")?))
}

/// Of two tensors, of all elements, or along an axis with the positions.
fn of_any_overload<'a>(c: &Call<'a>, kind: Extreme) -> Many<'a> {
    if let Some(other) = c.opt_typed("other")? {
        return Ok(vec![c.typed(0)?.combine(kind.elementwise, other)]);
    }
    Ok(vec![values(c, kind)?, position(c, kind)?])
}

/// Along the axis `dim`, or else among all elements.
fn position<'a>(c: &Call<'a>, kind: Extreme) -> One<'a> {
    let x = c.val(0)?;
    let axis = c.axis(0)?;
    let keep = c.flag("keepdim")?;
    if c.has("dim") && x.rank() > 0 {
        return Ok(position_along(x, kind, axis, keep));
    }
    let position = position_along(x.flat(), kind, 0, false);
    Ok(if keep { position.unsqueeze_ends(x.rank(), 0) } else { position })
}

/// The position of the first NaN, or else of the first extreme.
fn position_along<'a>(x: Val<'a>, kind: Extreme, axis: i64, keep: bool) -> Val<'a> {
    let find = |op: Op, x: Val<'a>| {
        x.builder.emit(op, vec![x.into()], attrs![axis = axis, keepdims = i64::from(keep)])
    };
    let plain = find(kind.position, x);
    if !x.bounds().nan {
        return plain;
    }
    let is_nan = x.apply(Op::IsNaN);
    is_nan.any(&[axis], keep).choose(find(Op::ArgMax, is_nan.cast(DType::I32)), plain)
}
