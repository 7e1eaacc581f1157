//! Sequences and optionals. A sequence's element type holds for each of its elements.

use std::sync::Arc;

use itertools::Itertools;

use crate::infer::outcome::{Outcome, Stop};
use crate::infer::site::Site;
use crate::{AttrValue, DType, Dim, Op, Type};

fn element_type<'a>(site: &Site<'a>, input: usize) -> &'a Type {
    site.ty(input).inner().unwrap_or(site.ty(input))
}

pub fn build(site: &mut Site<'_>) -> Outcome {
    let parts = match site.schema.op {
        Op::SequenceConstruct => site.input_count(),
        Op::SequenceInsert => 2,
        Op::SequenceErase => 1,
        _ => 0,
    };
    let element =
        (0..parts).map(|input| element_type(site, input).clone()).reduce(|a, b| a.join(&b));
    let empty = || Type::of(site.node.dtype("dtype").or(Some(DType::F32)), None);
    site.set_type(0, Type::Sequence(Arc::new(element.unwrap_or_else(empty))));
    Ok(())
}

pub fn element(site: &mut Site<'_>) -> Outcome {
    let is_plain =
        site.schema.op == Op::OptionalGetElement && !matches!(site.ty(0), Type::Optional(_));
    let ty = if is_plain { site.ty(0) } else { element_type(site, 0) };
    site.set_type(0, ty.clone());
    Ok(())
}

pub fn split(site: &mut Site<'_>) -> Outcome {
    let whole = site.ty(0);
    let set = |site: &mut Site<'_>, shape: Option<Vec<Dim>>| {
        site.set_type(0, Type::Sequence(Arc::new(whole.with_shape(shape.map(Into::into)))));
    };
    set(site, None);
    let mut shape = site.shape(0)?.to_vec();
    let axis = site.axis(shape.len())?;
    if site.has(1) && !site.node.flag("keepdims") {
        // The standard ignores the flag here, and ONNX Runtime may drop the axis.
        return Err(Stop::Unknown);
    }
    if site.has(1) {
        let size = site.contents(1).and_then(|sizes| sizes.iter().all_equal_value().ok().cloned());
        // One size for all parts leaves a shorter last part, unless it divides the axis.
        let even =
            |size: &Dim| site.ty(1).rank() == Some(1) || shape[axis].exact_div(size).is_some();
        shape[axis] = size.filter(even).unwrap_or(Dim::Unknown);
    } else if site.node.flag("keepdims") {
        shape[axis] = Dim::ONE;
    } else {
        shape.remove(axis);
    }
    set(site, Some(shape));
    Ok(())
}

pub fn concat(site: &mut Site<'_>) -> Outcome {
    let element = element_type(site, 0);
    site.set_dtype(0, element.dtype());
    let mut shape = element.shape().ok_or(Stop::Unknown)?.to_vec();
    if site.node.flag("new_axis") {
        shape.insert(site.axis(shape.len() + 1)?, Dim::Unknown);
    } else {
        let axis = site.axis(shape.len())?;
        shape[axis] = Dim::Unknown;
    }
    site.set_shape(0, shape)
}

pub fn optional(site: &mut Site<'_>) -> Outcome {
    let inner = match site.node.given("type") {
        Some(AttrValue::Type(ty)) if !site.has(0) => ty,
        _ => site.ty(0),
    };
    site.set_type(0, Type::Optional(Arc::new(inner.clone())));
    Ok(())
}
