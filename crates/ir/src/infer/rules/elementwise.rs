//! Operators whose result has the shape of their operands.

use crate::infer::site::{Table, require};
use crate::infer::{Outcome, Site};
use crate::{DType, Dim};

pub fn same_shape(site: &mut Site<'_>) -> Outcome {
    (0..site.output_count()).try_for_each(|output| site.copy_shape(0, output))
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
    let name = site.schema.name;
    map_contents(site, |x| match name {
        "Abs" if x.is_non_negative() => x.clone(),
        "Abs" => x.maximum(-x.clone()),
        "Neg" => -x.clone(),
        "Not" => Dim::ONE - x,
        "Relu" => x.maximum(0),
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
        if site.schema.name == "CastLike" { site.ty(1).dtype() } else { site.node.dtype("to") };
    let code = site.node.int("to").filter(|_| to.is_none());
    require(code.is_none(), || format!("there is no element type {}", code.unwrap_or_default()))?;
    site.set_dtype(0, to);
    match (site.schema.name, to) {
        ("BitCast", _) => site.copy_shape(0, 0),
        (_, Some(DType::Bool)) => {
            map_contents(site, |x| truth(x.equals(&Dim::ZERO).map(|zero| !zero)))
        }
        _ if site.ty(0).dtype().is_some_and(DType::is_float) => {
            let small =
                site.shape(0).is_ok_and(|shape| Dim::product(shape).at_most(&Dim::Fixed(64)));
            let whole = |x: f64| {
                site.in_type(if x.abs() < 9e15 { Dim::Fixed(x as i64) } else { Dim::Unknown }, to)
            };
            let floats = small.then(|| site.floats(0)).flatten();
            let contents = floats.map(|floats| floats.into_iter().map(whole).collect::<Vec<_>>());
            site.set_contents(0, contents);
            site.copy_shape(0, 0)
        }
        _ => map_contents(site, Dim::clone),
    }
}

pub fn quantization(site: &mut Site<'_>) -> Outcome {
    let stated = site.node.dtype("output_dtype");
    match site.schema.name {
        "QuantizeLinear" if site.has(2) => site.set_dtype(0, site.ty(2).dtype()),
        "QuantizeLinear" => site.set_dtype(0, stated.or(Some(DType::U8))),
        "DequantizeLinear" => site.set_dtype(0, stated.or(site.ty(1).dtype())),
        _ => (1..3).try_for_each(|output| site.set_shape(output, []))?,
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
    let (name, dtype) = (site.schema.name, site.result(0).dtype());
    // A remainder is small and valid even where its operand has wrapped around.
    if name == "Mod" && site.may_wrap() {
        return Ok(());
    }
    let contents = site.tabulated(0, |at| {
        let operands: Vec<Dim> = tables.iter().map(|table| table.at(at)).collect::<Option<_>>()?;
        Some(site.in_type(evaluate(name, &operands)?, dtype))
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
    if b.at_most(a) { Some(false) } else { (a.clone() + 1).at_most(b).then_some(true) }
}

fn evaluate(name: &str, operands: &[Dim]) -> Option<Dim> {
    let positive = |a: &Dim, b: &Dim| a.is_non_negative() && b.is_non_negative();
    Some(match (name, operands) {
        ("Add" | "Sum", _) => Dim::sum(operands),
        ("Sub", [a, b]) => a.clone() - b,
        ("Mul" | "And", _) => Dim::product(operands),
        // Integer division truncates.
        ("Div", [Dim::Fixed(a), Dim::Fixed(b)]) => Dim::Fixed(a.checked_div(*b)?),
        ("Div", [a, b]) if positive(a, b) => a.floor_div(b),
        ("Div", [a, b]) => a.exact_div(b)?,
        ("Mod", [a, b]) if positive(a, b) => a.clone() - a.floor_div(b) * b,
        ("Min", _) => operands.iter().cloned().reduce(|a, b| a.minimum(b))?,
        ("Max" | "Or", _) => operands.iter().cloned().reduce(|a, b| a.maximum(b))?,
        ("Equal", [a, b]) => truth(a.equals(b)),
        ("Less", [a, b]) | ("Greater", [b, a]) => truth(less(a, b)),
        ("GreaterOrEqual", [a, b]) | ("LessOrEqual", [b, a]) => truth(less(a, b).map(|less| !less)),
        ("Where", [Dim::Fixed(0), _, chosen] | [Dim::Fixed(_), chosen, _]) => chosen.clone(),
        ("Where", [_, a, b]) if a == b => a.clone(),
        _ => return None,
    })
}
