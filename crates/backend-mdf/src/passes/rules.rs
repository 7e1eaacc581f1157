//! Rewrites around what MDF's engine gets wrong.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, Tensor, op};
use graphlathe_passes::decompose::split_as_slices;
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

pub const RULES: &[Rule] = &[
    Rule { name: "split-as-slices", roots: &[Op::Split], rewrite: split_as_slices },
    Rule { name: "resize-by-scales", roots: &[Op::Resize], rewrite: resize_by_scales },
    Rule { name: "integer-depth", roots: &[Op::OneHot], rewrite: integer_depth },
    Rule { name: "draw-then-cast", roots: &[], rewrite: draw_then_cast },
    Rule { name: "fill-skipped-input", roots: &[], rewrite: fill_skipped_input },
];

/// The engine cannot leave `scales` out or pass it empty, and the runtime refuses `sizes` beside it.
fn resize_by_scales(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    matches(node.input(3).is_some() && node.given("axes").is_none())?;
    ensure(
        node.string("keep_aspect_ratio_policy") == Some("stretch"),
        "it keeps the aspect ratio",
    )?;
    let before = patch.shape(x)?;
    let after = patch.shape(patch.result(id)?)?;
    let interpolates = node.string("mode") != Some("nearest");
    let scales = before.iter().zip(&after).map(|(old, new)| scale(old, new, interpolates));
    let scales: Vec<f32> = scales.collect::<Option<_>>().or_decline("no scales give its sizes")?;
    let inputs = vec![x.into(), node.input(1).into(), Tensor::vector(&scales).into()];
    let resized = patch.emit(Op::Resize, inputs, node.attributes().to_vec());
    patch.finish(resized)
}

/// A runtime samples by `new / old` in f32, and rounds the scaled size down. If that falls short,
/// the next scale serves too, except where it could change which element is nearest.
fn scale(old: &Dim, new: &Dim, interpolates: bool) -> Option<f32> {
    const MAX_FACTOR: i64 = 32;
    let (Some(old), Some(new)) = (old.fixed(), new.fixed()) else {
        let factor = (1..=MAX_FACTOR).find(|&factor| (old.clone() * factor).same_as(new))?;
        return Some(factor as f32);
    };
    let gives_new_size = |scale: f32| (scale * old as f32) as i64 == new;
    let ratio = new as f32 / old as f32;
    if gives_new_size(ratio) {
        Some(ratio)
    } else if interpolates && gives_new_size(ratio.next_up()) {
        Some(ratio.next_up())
    } else {
        None
    }
}

/// The engine makes i64 of i32 values, and ONNX Runtime then takes only an i64 depth.
fn integer_depth(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [_, depth, values] = patch.operands(node)?;
    matches(patch.dtype(values)? == DType::I32 && patch.dtype(depth)?.is_float())?;
    let depth = patch.cast(depth, DType::I64);
    let encoded = patch.emit_like(node, &[(1, depth)], Vec::new());
    patch.finish(encoded)
}

/// The engine refuses the attribute `dtype` on operators that draw random numbers.
fn draw_then_cast(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    matches(patch[id].is_random() && patch[id].given("dtype").is_some())?;
    let node = patch[id].clone();
    let wanted = patch.dtype(patch.result(id)?)?;
    let inputs = node.operands().map(|x| patch.cast(x, DType::F32).into()).collect();
    let attributes = node.attributes().iter().filter(|given| given.name != "dtype");
    let drawn = patch.emit(node.kind(), inputs, attributes.cloned().collect());
    let converted = patch.cast(drawn, wanted);
    patch.finish(converted)
}

/// The position of an optional input that is left out before one that is given.
pub fn skipped_input(graph: &Graph, node: NodeId) -> Option<usize> {
    let inputs = graph[node].inputs();
    let last_given = inputs.iter().rposition(Option::is_some)?;
    inputs[..last_given].iter().position(Option::is_none)
}

/// The engine closes the gap, and so takes the `max` of `Clip(x, , max)` for its `min`.
fn fill_skipped_input(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let index = skipped_input(patch, node).or_no_match()?;
    let [x] = patch.operands(node)?;
    let default = match (patch[node].kind(), index) {
        (Op::Clip, 1) => {
            let limit = patch[node].input(2).or_no_match()?;
            let limited = op!(patch, Min(x, limit));
            return patch.finish(limited);
        }
        (Op::Slice, 3) => {
            let [_, starts] = patch.operands(node)?;
            let shape =
                patch[starts].ty.fixed_shape().or_decline("the number of axes is unknown")?;
            let count: usize = shape.iter().product();
            let dtype = patch.dtype(starts)?;
            patch.add_constant(Tensor::from_i64s(dtype, &[count], 0..count as i64).or_no_match()?)
        }
        (Op::Resize, 1) => patch.add_constant(Tensor::vector::<f32>(&[])),
        (Op::ConvInteger | Op::MatMulInteger, 2) => patch.number(patch[x].ty.dtype(), 0.0),
        (Op::Dropout, 1) => patch.number(Some(DType::F32), 0.5),
        (Op::NonMaxSuppression, 2) => patch.number(Some(DType::I64), 0.0),
        (Op::NonMaxSuppression, 3) => patch.number(Some(DType::F32), 0.0),
        _ => return Err(Declined::NoMatch),
    };
    let results = patch.emit_like_all(node, &[(index, default)], Vec::new());
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}
