//! Operators on integers and truth values, for which onert has few kernels. Nothing is narrowed
//! unless it provably fits.

use graphlathe_ir::{DType, Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::bounds::BoundsTable;
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use crate::passes::kernels::DTYPES;
use crate::passes::matchers::{result_sizes, sizes};

pub const RULES: &[Rule] = &[
    Rule {
        name: "integer-arithmetic",
        roots: &[Op::Abs, Op::Div, Op::Mod, Op::Pow],
        rewrite: arithmetic,
    },
    Rule { name: "select-by-arithmetic", roots: &[Op::Where], rewrite: select },
    Rule { name: "expand-by-adding", roots: &[Op::Expand], rewrite: expand },
    Rule {
        name: "narrow-integers",
        roots: &[Op::Gather, Op::ReduceMax, Op::ReduceSum, Op::Transpose],
        rewrite: narrow,
    },
    Rule { name: "cast-by-dequantizing", roots: &[Op::Cast], rewrite: cast_bytes },
];

/// Whether an integer value, times `factor`, provably fits.
fn fits_i32(graph: &Graph, value: ValueId, factor: i64) -> bool {
    let own = BoundsTable::nearby(graph, value);
    let factor = factor as f64;
    own.low * factor >= i32::MIN.into() && own.high * factor <= i32::MAX.into()
}

/// An integer as i32, for a kernel that no runtime has in 64 bits. Other types stay.
pub fn narrowed(patch: &mut Patch<'_>, x: ValueId) -> Rewrite<ValueId> {
    if !patch.dtype(x)?.is_integer() {
        return Ok(x);
    }
    ensure(
        fits_i32(patch, x, 1),
        "no kernel takes i64, and its operand may not fit; cast that to i32",
    )?;
    Ok(patch.cast(x, DType::I32))
}

/// Computes in i32, where that provably fits, what only LiteRT has a kernel for in 64 bits.
fn narrow(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    matches(patch.dtype(x)? == DType::I64)?;
    let terms =
        if patch[node].kind() == Op::ReduceSum { sizes(patch, x)?.iter().product() } else { 1 };
    matches(fits_i32(patch, x, terms))?;
    let narrow = patch.cast(x, DType::I32);
    let y = op!(patch, Cast(patch.emit_like(node, &[(0, narrow)], Vec::new()); to = DType::I64));
    patch.finish(y)
}

fn arithmetic(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [a] = patch.operands(id)?;
    let node = patch[id].clone();
    let dtype = patch.dtype(a)?;
    matches(dtype.is_integer() && DTYPES.contains(&dtype))?;
    let y = match (node.kind(), node.input(1)) {
        (Op::Abs, _) => {
            let x = if dtype == DType::I64 { a } else { patch.cast(a, DType::I32) };
            op!(patch, Mul(x, op!(patch, Sign(x))))
        }
        (Op::Mod, Some(b)) if dtype != DType::I64 => {
            let [a, b] = [a, b].map(|x| patch.cast(x, DType::I64));
            patch.emit_like(id, &[(0, a), (1, b)], Vec::new())
        }
        (Op::Div, Some(b)) => {
            ensure(patch.rank(patch.result(id)?)? <= 4, "it has too many axes")?;
            truncating_division(patch, a, b)?
        }
        (Op::Pow, Some(exponent)) => power_by_multiplying(patch, a, exponent)?,
        _ => return Err(Declined::NoMatch),
    };
    let y = patch.cast(y, dtype);
    patch.finish(y)
}

/// The kernel rounds down, and Div toward zero.
fn truncating_division(patch: &mut Patch<'_>, a: ValueId, b: ValueId) -> Rewrite<ValueId> {
    let a = narrowed(patch, a)?;
    let b = narrowed(patch, b)?;
    let floor = circle!(patch, FLOOR_DIV(a, b));
    let is_inexact = op!(patch, Not(op!(patch, Equal(op!(patch, Mul(floor, b)), a))));
    let is_too_low = op!(patch, And(is_inexact, op!(patch, Less(floor, 0.0))));
    Ok(op!(patch, Add(floor, op!(patch, Cast(is_too_low; to = DType::I32)))))
}

fn power_by_multiplying(patch: &mut Patch<'_>, x: ValueId, exponent: ValueId) -> Rewrite<ValueId> {
    let is_small = |exponent: &f64| exponent.fract() == 0.0 && (1.0..=16.0).contains(exponent);
    let exponent = patch.item(exponent).filter(is_small);
    let exponent = exponent.or_decline("no kernel raises integers to such a power")?;
    let mut power = x;
    for _ in 1..exponent as i64 {
        power = op!(patch, Mul(power, x));
    }
    Ok(power)
}

/// Only floats have a kernel for Where.
fn select(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [condition, a, b] = patch.operands(node)?;
    let y = match patch.dtype(a)? {
        DType::Bool => {
            let otherwise = op!(patch, And(op!(patch, Not(condition)), b));
            op!(patch, Or(op!(patch, And(condition, a)), otherwise))
        }
        dtype @ (DType::I32 | DType::I64) => {
            let chosen = patch.cast(condition, dtype);
            let otherwise = op!(patch, Mul(op!(patch, Sub(1.0, chosen)), b));
            op!(patch, Add(op!(patch, Mul(chosen, a)), otherwise))
        }
        DType::I8 | DType::I16 | DType::U8 => {
            let wide =
                op!(patch, Where(condition, patch.cast(a, DType::I32), patch.cast(b, DType::I32)));
            patch.cast(wide, patch.dtype(a)?)
        }
        _ => return Err(Declined::NoMatch),
    };
    patch.finish(y)
}

/// There is no BROADCAST_TO for i64, but ADD broadcasts.
fn expand(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    matches(patch.dtype(x)? == DType::I64)?;
    let zero = patch.number(Some(DType::I32), 0.0);
    let to = result_sizes(patch, node)?;
    let y = op!(patch, Add(x, op!(patch, Cast(op!(patch, Expand(zero, to)); to = DType::I64))));
    patch.finish(y)
}

/// onert casts no bytes, as an image has them, but it dequantizes them.
fn cast_bytes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let to = patch[node].dtype("to").or_no_match()?;
    matches(matches!(patch.dtype(x)?, DType::I8 | DType::U8))?;
    let one = patch.number(Some(DType::F32), 1.0);
    let mut y = op!(patch, DequantizeLinear(x, one));
    if to.is_integer() && to.bits() < 32 {
        // Only between integers does a value wrap.
        y = patch.cast(y, DType::I32);
    }
    let y = patch.cast(y, to);
    patch.finish(y)
}
