//! Nodes of the standard domain that the standard does not define at their model's opset.
//!
//! Those of ONNX Runtime's [legacy dialect](legacy) are replaced by standard ones, with the meaning
//! that its kernels give them. The others stay opaque, and may limit the opset.

use graphlathe_ir::dialect::{self, STANDARD, Schema, legacy};
use graphlathe_ir::{
    DType, Model, Node, NodeId, Op, Operand, Operator, Tensor, Type, ValueId, attrs, op,
};
use graphlathe_rewrite::{
    Context, Contrib, Error, Matching, OrDecline, Patch, Rewrite, engine, ensure, matches,
};
use itertools::Itertools;

use crate::shapes;
use crate::versions::lift::OLD_MVN_EPSILON;

/// Replaces the legacy nodes that can be, and says whether there were any.
pub fn replace(model: &mut Model, context: &mut Context<'_>) -> Result<bool, Error> {
    let Some(opset) = model.opset() else { return Ok(false) };
    let graph = &mut model.graph;
    // They get their schemas for a while, so that types are inferred through them.
    let mut found = Vec::new();
    for node in graph.walk() {
        if let Some(schema) = schema_of(&graph[node], opset) {
            let declared = graph[node].results().map(|value| (value, graph[value].ty.clone()));
            found.push((node, declared.collect_vec()));
            graph[node].op = Operator::Known(schema);
        }
    }
    if found.is_empty() {
        return Ok(false);
    }
    shapes::establish_types(model, context)?;
    let graph = &mut model.graph;
    for (node, declared) in found {
        if !engine::once(graph, &context.legality, node, "canonicalize", standard_form) {
            graph[node].op = Operator::opaque(STANDARD, graph[node].op.name(), "");
            declared.into_iter().for_each(|(value, ty)| graph[value].ty = ty);
        }
    }
    shapes::establish_types(model, context)?;
    Ok(true)
}

/// The last opset at which an opaque node of a model at `opset` loads and keeps its meaning. After
/// it, the operator is gone or its name is that of a standard one.
pub fn last_opset(node: &Node, opset: Option<i64>) -> Option<i64> {
    let opset = opset?;
    if !is_opaque_standard(node) {
        return None;
    }
    match dialect::find(STANDARD)?.versions(node.op.name()).first() {
        Some(namesake) => Some(namesake.since - 1),
        None => Some(schema_of(node, opset)?.until),
    }
}

fn is_opaque_standard(node: &Node) -> bool {
    node.op.schema().is_none() && node.op.domain() == STANDARD
}

/// A node that does not fit the schema is a custom operator of the same name.
fn schema_of(node: &Node, opset: i64) -> Option<&'static Schema> {
    if !is_opaque_standard(node) {
        return None;
    }
    let schema = legacy::schema(node.op.name(), opset)?;
    schema.check_node(node, |_| &Type::Unknown).ok()?;
    Some(schema)
}

fn standard_form(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let result = match patch[id].op.id() {
        Op::Affine | Op::ImageScaler | Op::ParametricSoftplus | Op::Scale | Op::ScaledTanh => {
            elementwise(patch, id)?
        }
        Op::Crop => crop(patch, id)?,
        Op::DynamicSlice => renamed_if_native(patch, id, Op::Slice)?,
        Op::GivenTensorFill => given_tensor(patch, id)?,
        Op::LayerNormalization => return layer_norm(patch, id),
        Op::MeanVarianceNormalization => mean_variance(patch, id)?,
        Op::SimplifiedLayerNormalization => rms_norm(patch, id)?,
        Op::ThresholdedRelu => renamed_if_native(patch, id, Op::ThresholdedRelu)?,
        _ => return matches(false),
    };
    patch.finish(result)
}

fn elementwise(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let ([input], node) = (patch.operands(id)?, patch[id].clone());
    let factor = |name: &str| node.float(name).map(f64::from).or_no_match();
    let dtype = patch.dtype(input)?;
    // The kernels compute in f32, where a half type could overflow between two steps.
    let x = crate::halves::widen_half(patch, input)?;
    let y = match node.op.id() {
        Op::Affine => op!(patch, Add(op!(patch, Mul(x, factor("alpha")?)), factor("beta")?)),
        Op::ImageScaler => {
            let scaled = op!(patch, Mul(x, factor("scale")?));
            match node.floats("bias") {
                None | Some([]) => scaled,
                Some(bias) => {
                    let by_channel = floats(patch.dtype(x)?, &[bias.len(), 1, 1], bias)?;
                    op!(patch, Add(scaled, by_channel))
                }
            }
        }
        Op::Scale => op!(patch, Mul(x, factor("scale")?)),
        name => {
            let activation = if name == Op::ScaledTanh { Op::Tanh } else { Op::Softplus };
            let inner = op!(patch, Mul(x, factor("beta")?));
            op!(
                patch,
                Mul(patch.emit(activation, vec![inner.into()], Vec::new()), factor("alpha")?)
            )
        }
    };
    Ok(patch.cast(y, dtype))
}

fn floats(dtype: DType, shape: &[usize], values: &[f32]) -> Rewrite<Tensor> {
    let count = shape.iter().copied().try_fold(1, usize::checked_mul);
    matches(count == Some(values.len()))?;
    Tensor::from_f64s(dtype, shape, values.iter().copied().map(f64::from)).or_no_match()
}

/// `scale` is the height and width of the result, and overrides the right and bottom borders.
fn crop(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let border = node.ints("border").or_no_match()?;
    matches(border.iter().all(|&width| width >= 0))?;
    let [left, top, right, bottom] = <[i64; 4]>::try_from(border).ok().or_no_match()?;
    let ends = match node.ints("scale") {
        None | Some([]) => [bottom, right].map(|cut| if cut == 0 { i64::MAX } else { -cut }),
        Some(&[height, width]) => [top.saturating_add(height), left.saturating_add(width)],
        Some(_) => return None.or_no_match(),
    };
    Ok(op!(patch, Slice(x, [top, left], ends, [2, 3])))
}

fn given_tensor(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let node = patch[id].clone();
    matches(node.input(0).is_none() && node.given("extra_shape").is_none())?;
    let sizes = node.ints("shape").or_no_match()?.iter().map(|&size| usize::try_from(size));
    let shape: Vec<usize> = sizes.try_collect().ok().or_no_match()?;
    let dtype = patch[patch.result(id)?].ty.dtype().unwrap_or(DType::F32);
    let tensor = floats(dtype, &shape, node.floats("values").or_no_match()?)?;
    Ok(patch.add_constant(tensor))
}

/// The standard operator that has the same inputs and attributes.
fn renamed(patch: &mut Patch<'_>, id: NodeId, name: Op, results: usize) -> Vec<ValueId> {
    let node = patch[id].clone();
    let inputs = node.inputs().iter().copied().map(Operand::from).collect();
    patch.emit_results(name, inputs, node.attributes().to_vec(), results)
}

/// Up to opset 9, the legacy operator may be the only way to say it.
fn renamed_if_native(patch: &mut Patch<'_>, id: NodeId, name: Op) -> Rewrite<ValueId> {
    let result = renamed(patch, id, name, 1)[0];
    matches(patch.legality.opset() > 9 || is_native(patch, result))?;
    Ok(result)
}

fn layer_norm(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let count = patch[id].outputs().len();
    let results = renamed(patch, id, Op::LayerNormalization, count);
    patch.finish_all(&results.into_iter().map(Some).collect_vec())
}

/// It loads at every opset and is faster than its parts, so it is treated as com.microsoft's are.
fn rms_norm(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let result = renamed(patch, id, Op::RMSNormalization, 1)[0];
    let is_wanted = patch.legality.target().contrib == Contrib::None || is_native(patch, result);
    ensure(is_wanted, "the opset has no such standard operator")?;
    Ok(result)
}

fn is_native(patch: &Patch<'_>, result: ValueId) -> bool {
    patch
        .producer(result)
        .is_some_and(|node| crate::versions::is_native(patch, node, patch.legality))
}

fn mean_variance(patch: &mut Patch<'_>, id: NodeId) -> Rewrite<ValueId> {
    let ([x], node) = (patch.operands(id)?, patch[id].clone());
    let mut axes =
        if node.int("across_channels") == Some(1) { vec![0, 1, 2, 3] } else { vec![0, 2, 3] };
    if let Ok(rank) = patch.rank(x) {
        axes.retain(|&axis| axis < rank);
    }
    if node.int("normalize_variance") != Some(1) {
        return Ok(op!(patch, Sub(x, op!(patch, ReduceMean(x, axes)))));
    }
    let attributes = attrs![axes = axes, epsilon = OLD_MVN_EPSILON];
    Ok(patch.emit(Op::MeanVarianceNormalization, vec![x.into()], attributes))
}
