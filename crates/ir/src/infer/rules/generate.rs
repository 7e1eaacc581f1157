//! Operators that make a tensor from sizes, attributes or chance.

use crate::infer::contents::contents_of;
use crate::infer::outcome::{Outcome, Stop, normal_axis, require};
use crate::infer::site::Site;
use crate::{AttrValue, DType, Dim, Op};

pub fn constant(site: &mut Site<'_>) -> Outcome {
    if let Some(AttrValue::Sparse(sparse)) = site.node.given("sparse_value") {
        site.set_type(0, sparse.ty());
        return Ok(());
    }
    let tensor = site.node.constant().ok_or_else(|| Stop::Invalid("it has no value".into()))?;
    site.set_type(0, tensor.ty());
    site.set_contents(0, contents_of(&tensor));
    Ok(())
}

pub fn constant_of_shape(site: &mut Site<'_>) -> Outcome {
    let value = site.node.tensor("value");
    site.set_dtype(0, Some(value.map_or(DType::F32, |value| value.dtype())));
    site.set_shape(0, site.vector(0)?)?;
    if let Some(contents) = value.and_then(contents_of) {
        site.tabulate(0, |_| contents.first().cloned());
    }
    Ok(())
}

pub fn shape(site: &mut Site<'_>) -> Outcome {
    if site.schema.op == Op::Size {
        site.set_shape(0, [])?;
        site.set_contents(0, Some([Dim::product(site.shape(0)?)]));
        return Ok(());
    }
    site.set_shape(0, [Dim::Unknown])?;
    let shape = site.shape(0)?;
    let rank = shape.len() as i64;
    let clamp = |end: i64| (if end < 0 { end + rank } else { end }).clamp(0, rank) as usize;
    let start = site.node.int("start").map_or(0, clamp);
    let end = site.node.int("end").map_or(shape.len(), clamp);
    let part = shape.get(start..end).unwrap_or_default();
    site.set_contents(0, Some(part));
    site.set_shape(0, [Dim::Fixed(part.len() as i64)])
}

pub fn range(site: &mut Site<'_>) -> Outcome {
    let start = whole_number(site, 0);
    let limit = whole_number(site, 1);
    let delta = if site.has(2) { whole_number(site, 2) } else { Dim::ONE };
    require(!delta.is(0), || "its step is 0".into())?;
    let has_ends = start.is_known() && limit.is_known();
    let count = match delta {
        Dim::Fixed(1..) if has_ends => (limit - &start).ceil_div(&delta).maximum(0),
        Dim::Fixed(_) if has_ends => (start.clone() - limit).ceil_div(-delta.clone()).maximum(0),
        _ => float_count(site).map_or(Dim::Unknown, Dim::Fixed),
    };
    site.set_shape(0, [count])?;
    site.tabulate(0, |at| Some(start.clone() + delta.clone() * at[0] as i64));
    Ok(())
}

/// An integer input, or an f32 or f64 one that is a whole constant or was cast from a known integer.
fn whole_number(site: &Site<'_>, input: usize) -> Dim {
    let graph = site.graph;
    let is_float = matches!(site.ty(input).dtype(), Some(DType::F32 | DType::F64));
    let value = match site.node.input(input) {
        Some(value) if is_float => value,
        _ => return site.scalar(input),
    };
    let constant = graph
        .constant(value)
        .and_then(|tensor| tensor.item())
        .filter(|number| number.fract() == 0.0);
    let cast = graph.producer(value).filter(|&node| graph[node].op.id() == Op::Cast);
    let source = || graph[graph[cast?].input(0)?].contents.as_deref()?.first().cloned();
    let number = constant.map(|number| Dim::Fixed(number as i64)).or_else(source);
    match number.unwrap_or(Dim::Unknown) {
        Dim::Fixed(number) if number.unsigned_abs() > 1 << f32::MANTISSA_DIGITS => Dim::Unknown,
        number if site.ty(input).dtype() == Some(DType::F32) => {
            number.rounded_to_bits(&Dim::Fixed(f32::MANTISSA_DIGITS.into()))
        }
        number => number,
    }
}

/// `None` where runtimes that divide in f32 and in f64 could disagree.
fn float_count(site: &Site<'_>) -> Option<i64> {
    let [start, limit, delta] = [0, 1, 2].map(|input| site.floats(input)?.first().copied());
    let span = limit? - start?;
    let delta = delta?;
    let count = (span / delta).ceil();
    let count_in_f32 = f64::from((span as f32 / delta as f32).ceil());
    if count.is_finite() && count == count_in_f32 { Some(count.max(0.0) as i64) } else { None }
}

pub fn like(site: &mut Site<'_>) -> Outcome {
    site.set_dtype(0, site.node.dtype("dtype").or(site.ty(0).dtype()));
    site.copy_shape(0, 0)
}

pub fn from_attributes(site: &mut Site<'_>) -> Outcome {
    site.set_dtype(0, site.node.dtype("dtype").or(site.node.dtype("output_dtype")));
    site.set_shape(0, site.argument("shape", usize::MAX)?.ok_or(Stop::Unknown)?)
}

pub fn multinomial(site: &mut Site<'_>) -> Outcome {
    site.set_dtype(0, site.node.dtype("dtype"));
    let [batch, _] = site.dims(0)?;
    site.set_shape(0, [batch.clone(), site.int("sample_size")?.into()])
}

pub fn one_hot(site: &mut Site<'_>) -> Outcome {
    let mut shape = site.shape(0)?.to_vec();
    let depth = match site.floats(1).as_deref() {
        Some([depth]) => Dim::Fixed(*depth as i64),
        _ => site.scalar(1),
    };
    shape.insert(normal_axis(site.int("axis")?, shape.len() + 1)?, depth);
    site.set_shape(0, shape)
}

pub fn image(site: &mut Site<'_>) -> Outcome {
    let channels = if site.node.string("pixel_format") == Some("Grayscale") { 1 } else { 3 };
    site.set_shape(0, [Dim::Unknown, Dim::Unknown, Dim::Fixed(channels)])
}
