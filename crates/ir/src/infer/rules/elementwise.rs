//! Operators whose result has the shape of their operands.

use crate::infer::contents::Table;
use crate::infer::outcome::{Outcome, Stop};
use crate::infer::site::Site;
use crate::{DType, Dim, Op};

pub fn same_shape(site: &mut Site<'_>) -> Outcome {
    for output in 0..site.output_count() {
        site.copy_shape(0, output)?;
    }
    Ok(())
}

pub fn along_axis(site: &mut Site<'_>) -> Outcome {
    same_shape(site)?;
    // Old versions flatten at the axis, which may then equal the rank.
    site.axis(site.shape(0)?.len() + usize::from(site.schema.since < 11)).map(drop)
}

pub fn identity(site: &mut Site<'_>) -> Outcome {
    site.set_type(0, site.ty(0).clone());
    site.set_contents(0, site.contents(0));
    Ok(())
}

pub fn unary(site: &mut Site<'_>) -> Outcome {
    let op = site.schema.op;
    map_contents(site, |x| match op {
        Op::Abs if x.is_non_negative() => x.clone(),
        Op::Abs => x.maximum(-x.clone()),
        Op::Neg => -x.clone(),
        Op::Not => Dim::ONE - x,
        Op::Relu => x.maximum(0),
        _ => Dim::Unknown,
    })
}

fn map_contents(site: &mut Site<'_>, map: impl Fn(&Dim) -> Dim) -> Outcome {
    let dtype = site.result(0).dtype();
    let mapped =
        |contents: &[Dim]| contents.iter().map(|x| site.in_type(map(x), dtype)).collect::<Vec<_>>();
    let contents = site.contents(0).as_deref().map(mapped);
    site.set_contents(0, contents);
    site.copy_shape(0, 0)
}

pub fn cast(site: &mut Site<'_>) -> Outcome {
    let to =
        if site.schema.op == Op::CastLike { site.ty(1).dtype() } else { site.node.dtype("to") };
    if to.is_none()
        && let Some(code) = site.node.int("to")
    {
        return Err(Stop::Invalid(format!("there is no element type {code}")));
    }
    site.set_dtype(0, to);
    match (site.schema.op, to) {
        (Op::BitCast, _) => site.copy_shape(0, 0),
        (_, Some(DType::Bool)) => {
            map_contents(site, |x| truth(x.equals(&Dim::ZERO).map(|zero| !zero)))
        }
        _ if site.ty(0).dtype().is_some_and(DType::is_float) => {
            let small =
                site.shape(0).is_ok_and(|shape| Dim::product(shape).at_most(&Dim::Fixed(64)));
            let whole = |x: f64| {
                site.in_type(if x.abs() < 9e15 { Dim::Fixed(x as i64) } else { Dim::Unknown }, to)
            };
            let floats = if small { site.floats(0) } else { None };
            let contents = floats.map(|floats| floats.into_iter().map(whole).collect::<Vec<_>>());
            site.set_contents(0, contents);
            site.copy_shape(0, 0)
        }
        _ => map_contents(site, Dim::clone),
    }
}

pub fn quantization(site: &mut Site<'_>) -> Outcome {
    let stated = site.node.dtype("output_dtype");
    match site.schema.op {
        Op::QuantizeLinear | Op::MsQuantizeLinear if site.has(2) => {
            site.set_dtype(0, site.ty(2).dtype())
        }
        Op::QuantizeLinear | Op::MsQuantizeLinear => site.set_dtype(0, stated.or(Some(DType::U8))),
        Op::DequantizeLinear | Op::MsDequantizeLinear => {
            site.set_dtype(0, stated.or(site.ty(1).dtype()))
        }
        _ => {
            site.set_shape(1, [])?;
            site.set_shape(2, [])?;
        }
    }
    site.copy_shape(0, 0)
}

pub fn broadcasting(site: &mut Site<'_>) -> Outcome {
    // Before opset 7 only the second operand was broadcast, by other rules.
    if site.schema.attribute("broadcast").is_some() {
        return site.copy_shape(0, 0);
    }
    broadcast_inputs(site, 0..site.input_count())?;
    let Some(tables) =
        (0..site.input_count()).map(|input| site.table(input)).collect::<Option<Vec<Table>>>()
    else {
        return Ok(());
    };
    let op = site.schema.op;
    let dtype = site.result(0).dtype();
    // A remainder is small and valid even where its operand has wrapped around.
    if op == Op::Mod && site.may_wrap() {
        return Ok(());
    }
    let contents = site.tabulated(0, |at| {
        let operands: Vec<Dim> = tables.iter().map(|table| table.at(at)).collect::<Option<_>>()?;
        Some(site.in_type(evaluate(op, &operands)?, dtype))
    });
    site.set_contents(0, contents);
    Ok(())
}

pub fn broadcast_inputs(
    site: &mut Site<'_>,
    inputs: impl Iterator<Item = usize> + Clone,
) -> Outcome {
    let shapes = inputs.clone().map(|input| site.shape(input));
    let shape = shapes.clone().try_fold(Vec::new(), |shape, next| site.broadcast(&shape, next?))?;
    // Sharing an operand's shape saves memory on large graphs.
    match inputs.into_iter().find(|&input| site.ty(input).shape() == Some(&shape)) {
        Some(input) => site.copy_shape(input, 0),
        None => site.set_shape(0, shape),
    }
}

fn truth(value: Option<bool>) -> Dim {
    value.map_or(Dim::Unknown, |value| Dim::Fixed(value.into()))
}

fn less(a: &Dim, b: &Dim) -> Option<bool> {
    if b.at_most(a) {
        Some(false)
    } else if (a.clone() + 1).at_most(b) {
        Some(true)
    } else {
        None
    }
}

fn evaluate(op: Op, operands: &[Dim]) -> Option<Dim> {
    let positive = |a: &Dim, b: &Dim| a.is_non_negative() && b.is_non_negative();
    Some(match (op, operands) {
        (Op::Add | Op::Sum, _) => Dim::sum(operands),
        (Op::Sub, [a, b]) => a.clone() - b,
        (Op::Mul | Op::And, _) => Dim::product(operands),
        // Integer division truncates.
        (Op::Div, [Dim::Fixed(a), Dim::Fixed(b)]) => Dim::Fixed(a.checked_div(*b)?),
        (Op::Div, [a, b]) if positive(a, b) => a.floor_div(b),
        (Op::Div, [a, b]) => a.exact_div(b)?,
        (Op::Mod, [a, b]) if positive(a, b) => a.clone() - a.floor_div(b) * b,
        (Op::Min, _) => operands.iter().cloned().reduce(|a, b| a.minimum(b))?,
        (Op::Max | Op::Or, _) => operands.iter().cloned().reduce(|a, b| a.maximum(b))?,
        (Op::Equal, [a, b]) => truth(a.equals(b)),
        (Op::Less, [a, b]) | (Op::Greater, [b, a]) => truth(less(a, b)),
        (Op::GreaterOrEqual, [a, b]) | (Op::LessOrEqual, [b, a]) => {
            truth(less(a, b).map(|less| !less))
        }
        (Op::Where, [Dim::Fixed(0), _, chosen] | [Dim::Fixed(_), chosen, _]) => chosen.clone(),
        (Op::Where, [_, a, b]) if a == b => a.clone(),
        _ => return None,
    })
}
