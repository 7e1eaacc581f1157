//! PyTorch's type promotion: the element type that an operator computes in.

use std::ops::RangeInclusive;

use graphlathe_ir::DType;

use crate::build::Val;
use crate::call::{Arg, Call, Lowered};

/// How much an operand's type counts, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    Number,
    ScalarTensor,
    Tensor,
}

/// The categories of element types, from lowest to highest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Category {
    Bool,
    Integer,
    Float,
}

fn category(dtype: DType) -> Category {
    match dtype {
        DType::Bool => Category::Bool,
        _ if dtype.is_float() => Category::Float,
        _ => Category::Integer,
    }
}

/// An operand's type. These are ordered by priority first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct OperandType {
    priority: Priority,
    dtype: DType,
}

impl OperandType {
    fn of(arg: &Arg<'_>) -> OperandType {
        let priority = match arg {
            Arg::Tensor(value, _) if value.rank() > 0 => Priority::Tensor,
            Arg::Tensor(..) => Priority::ScalarTensor,
            _ => Priority::Number,
        };
        let dtype = match arg {
            Arg::Tensor(value, _) | Arg::Symbol(value) => value.dtype(),
            Arg::Bool(_) => DType::Bool,
            Arg::Int(_) => DType::I64,
            _ => DType::F64,
        };
        OperandType { priority, dtype }
    }
}

/// The type that PyTorch promotes the first two arguments to. The one of lower priority decides
/// only if its type is of a higher category.
pub fn promoted(c: &Call<'_>) -> Option<DType> {
    let a = OperandType::of(c.arg(0)?);
    let b = OperandType::of(c.arg(1)?);
    let major = a.max(b);
    let minor = a.min(b);
    Some(if major.priority == minor.priority {
        join(major.dtype, minor.dtype)
    } else if category(minor.dtype) <= category(major.dtype) {
        major.dtype
    } else if minor.priority == Priority::Number && minor.dtype.is_float() {
        // A Python float counts as PyTorch's default type.
        DType::F32
    } else {
        minor.dtype
    })
}

/// The narrowest type that holds both.
pub fn join(a: DType, b: DType) -> DType {
    match (a.min(b), a.max(b)) {
        (DType::F16, DType::BF16) => DType::F32,
        (DType::U8, DType::I8) => DType::I16,
        _ => std::cmp::max_by_key(a, b, |&dtype| (category(dtype), dtype.bits())),
    }
}

/// The first two arguments, in the type that PyTorch computes in.
pub fn operands<'a>(c: &Call<'a>) -> Lowered<(Val<'a>, Val<'a>)> {
    let mut dtype = c.dtype();
    // PyTorch does not round a number or a scalar tensor to a half type before it computes.
    let is_beyond_f16 = |position: usize| c.arg(position).is_some_and(is_scalar_beyond_f16);
    if dtype == DType::F16 && (is_beyond_f16(0) || is_beyond_f16(1)) {
        dtype = DType::F32;
    }
    // An in-place operator computes in the promoted type too, and only then narrows.
    if let Some(promoted) = promoted(c)
        && promoted.is_float() == dtype.is_float()
        && promoted.bits() > dtype.bits()
    {
        dtype = promoted;
    }
    Ok((c.val(0)?.cast(dtype), c.val(1)?.cast(dtype)))
}

/// Whether this is a number or a scalar tensor that may lie outside the normal range of f16.
fn is_scalar_beyond_f16(arg: &Arg<'_>) -> bool {
    const F16_NORMAL: RangeInclusive<f64> = 6.2e-5..=65504.0;
    match arg {
        Arg::Float(number) => number.is_normal() && !F16_NORMAL.contains(&number.abs()),
        Arg::Int(number) => number.unsigned_abs() > 65504,
        Arg::Tensor(x, _) => x.rank() == 0 && x.dtype() != DType::F16,
        Arg::Symbol(_) => true,
        _ => false,
    }
}

/// The first three arguments, in the type that holds them all. An in-place operator narrows only
/// its result, and a half type is computed in f32.
pub fn three_operands<'a>(c: &Call<'a>) -> Lowered<[Val<'a>; 3]> {
    let operands = [c.val(0)?, c.val(1)?, c.val(2)?];
    let with_axes = operands.iter().filter(|x| x.rank() > 0).map(|x| x.dtype());
    let dtype = with_axes.fold(c.dtype(), join);
    Ok(operands.map(|x| x.cast(if dtype.is_half() { DType::F32 } else { dtype })))
}
