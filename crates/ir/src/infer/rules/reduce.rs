//! Reductions, normalisations with statistics, and losses.

use crate::infer::outcome::{Outcome, Stop, normal_axes, unknown_dims};
use crate::infer::site::Site;
use crate::{Dim, Op};

pub fn reduce(site: &mut Site<'_>) -> Outcome {
    let keep = site.node.flag("keepdims");
    let listed = site.argument(
        if matches!(site.schema.op, Op::ArgMax | Op::ArgMin) { "axis" } else { "axes" },
        1,
    );
    let all = matches!(listed.as_ref().map(Option::as_deref), Ok(None | Some([])));
    if all && site.node.flag("noop_with_empty_axes") {
        return site.copy_shape(0, 0);
    }
    let shape = if all && !keep { site.shape(0).unwrap_or_default() } else { site.shape(0)? };
    if keep {
        site.set_shape(
            0,
            shape
                .iter()
                .map(|dim| if dim.is(1) { Dim::ONE } else { Dim::Unknown })
                .collect::<Vec<_>>(),
        )?;
    }
    let listed = listed?.unwrap_or_default();
    let axes = match normal_axes(&listed, shape.len()) {
        _ if all => (0..shape.len()).collect(),
        Err(Stop::Unknown) if !keep && listed.len() == 1 => {
            return site.set_shape(0, unknown_dims(&Dim::Fixed(shape.len() as i64 - 1))?);
        }
        // Runtimes let a scalar be reduced along axis 0 or -1.
        Err(_) if shape.is_empty() => Vec::new(),
        axes => axes?,
    };
    site.set_shape(0, reduced(shape, keep, |axis| axes.contains(&axis)))?;
    if let Some(contents) = site.contents(0)
        && axes.len() == shape.len()
    {
        let total = match site.schema.op {
            Op::ReduceProd => Some(Dim::product(contents.iter())),
            Op::ReduceSum => Some(Dim::sum(contents.iter())),
            Op::ReduceMax => contents.iter().cloned().reduce(|a, b| a.maximum(b)),
            Op::ReduceMin => contents.iter().cloned().reduce(|a, b| a.minimum(b)),
            _ => None,
        };
        let total = total.map(|total| [site.in_type(total, site.result(0).dtype())]);
        site.set_contents(0, total);
    }
    Ok(())
}

pub fn reduced(shape: &[Dim], keep: bool, is_reduced: impl Fn(usize) -> bool) -> Vec<Dim> {
    let mut result = Vec::with_capacity(shape.len());
    for (axis, size) in shape.iter().enumerate() {
        if !is_reduced(axis) {
            result.push(size.clone());
        } else if keep {
            result.push(Dim::ONE);
        }
    }
    result
}

pub fn layer_norm(site: &mut Site<'_>) -> Outcome {
    for output in 1..3 {
        site.set_dtype(output, site.node.dtype("stash_type"));
    }
    site.copy_shape(0, 0)?;
    let shape = site.shape(0)?;
    let first = site.axis(shape.len())?;
    for output in 1..site.output_count() {
        site.set_shape(output, reduced(shape, true, |axis| axis >= first))?;
    }
    Ok(())
}

pub fn batch_norm(site: &mut Site<'_>) -> Outcome {
    site.copy_shape(0, 0)?;
    for output in 1..site.output_count() {
        site.copy_shape(3, output)?;
    }
    Ok(())
}

pub fn loss(site: &mut Site<'_>) -> Outcome {
    site.copy_shape(0, 1)?;
    if site.node.string("reduction") == Some("none") {
        site.copy_shape(1, 0)
    } else {
        site.set_shape(0, [])
    }
}
