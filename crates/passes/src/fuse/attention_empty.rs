//! Attention over nothing. Products take empty tensors, and ONNX Runtime's attention operators do not.
//!
//! Each axis that may be empty is padded to one position, and the result is cut back. Without keys
//! that gives the zeros that a product over nothing gives. This is done last, so that it does not
//! stand between the operator and what other rules take into it. `legalize` does it for a pipeline
//! that leaves the pass out.

use graphlathe_ir::{DType, Dim, Model, NodeId, Op, Tensor, Type, ValueId, op};
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::{Context, Error, Matching, OrDecline, Patch, Rewrite, Rule, matches};
use itertools::Itertools;

use crate::simplify;
use crate::versions::is_native;

const NAME: &str = "pad-empty-attention";
const ATTENTIONS: &[Op] = &[Op::Attention, Op::MsAttention, Op::MsMultiHeadAttention];

pub const RULES: &[Rule] = &[
    Rule { name: NAME, roots: ATTENTIONS, rewrite: pad },
    Rule { name: NAME, roots: &[Op::ReduceMax], rewrite: any_of_none },
];

/// An Attention that the model came with has always failed on empty tensors, and is left as it is.
pub fn is_wanted(context: &Context<'_>) -> bool {
    context.findings.rewrites.contains_key("attention")
}

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if is_wanted(context) {
        engine::apply(&mut model.graph, context, RULES, Need::Essential);
    }
    if context.findings.rewrites.contains_key(NAME) {
        simplify::tidy(model, context)?;
    }
    Ok(())
}

/// Whether these operands need padding. A text without any token is not provided for: padding
/// would slow every language model down, and the runtime ends such a run with an error.
pub fn may_be_empty(patch: &Patch<'_>, [q, k, v]: [ValueId; 3]) -> Rewrite<bool> {
    let (q, k, v) = (patch.shape(q)?, patch.shape(k)?, patch.shape(v)?);
    let (length, known) = (q.len().checked_sub(2).or_no_match()?, patch.known_sizes());
    matches(k.len() == q.len() && v.len() == q.len())?;
    let has_rows = q[..=length].iter().chain(v.last()).all(|size| has_elements(patch, size));
    let has_keys = known.is_positive(&k[length]) || q[length].at_most(&k[length]);
    let has_head = known.is_positive(&k[length + 1]) || k[length + 1].same_as(&v[length + 1]);
    Ok(!(has_rows && has_keys && has_head))
}

fn has_elements(patch: &Patch<'_>, size: &Dim) -> bool {
    let known = patch.known_sizes();
    let follows_inputs = known.follows_from_inputs(size) && size.is_positive_where(&|_| true);
    known.is_positive(size) || (follows_inputs && counts_tokens(patch, size))
}

/// Whether `size` depends on an axis of an input of indices.
fn counts_tokens(patch: &Patch<'_>, size: &Dim) -> bool {
    let symbols = size.symbols();
    let types = patch.inputs().iter().map(|port| &patch[port.value()].ty);
    let indices = types.filter(|ty| matches!(ty.dtype(), Some(DType::I32 | DType::I64)));
    indices.flat_map(Type::leaf_dims).flat_map(Dim::symbols).any(|axis| symbols.contains(&axis))
}

fn pad(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = patch[id].clone();
    // Where the queries, keys, values and mask are. The packed form projects all from one input.
    let (positions, mask) = match node.kind() {
        Op::MsMultiHeadAttention => ([0, 1, 2], Some(5)),
        Op::Attention => ([0, 1, 2], Some(3)),
        _ => ([0, 0, 0], None),
    };
    let is_known = |position: usize| position < 3 || Some(position) == mask;
    let mut others = (0..node.inputs().len()).filter(|&position| !is_known(position));
    matches(others.all(|position| node.input(position).is_none()) && node.outputs().len() == 1)?;
    let [Some(q), Some(k), Some(v)] = positions.map(|position| node.input(position)) else {
        return matches(false);
    };
    // What the target lacks is spelled out again.
    matches(is_native(patch, id, patch.legality))?;
    matches(may_be_empty(patch, [q, k, v])?)?;

    let mut amounts = Vec::new();
    let mut inputs = Vec::new();
    for position in positions.into_iter().dedup().chain(mask) {
        let Some(x) = node.input(position) else { continue };
        inputs.push((position, padded(patch, x, &mut amounts)?));
    }
    let result = patch.emit_like_all(id, &inputs, Vec::new())[0];

    let mut ends = op!(patch, Shape(q));
    let shape = patch.shape(patch.result(id)?)?;
    let width = shape.last().or_no_match()?;
    if !patch.shape(q)?.last().is_some_and(|own| own.same_as(width)) {
        let width = match width.fixed() {
            Some(width) => patch.add_constant(Tensor::vector(&[width])),
            None => patch.size(v, -1),
        };
        ends = op!(patch, Concat(op!(patch, Shape(q; end = -1)), width; axis = 0));
    }
    let cut = op!(patch, Slice(result, vec![0; shape.len()], ends));
    // This changes nothing, but shows later inference what the sizes are.
    let cut = op!(patch, Reshape(cut, ends; allowzero = 1));
    patch.finish(cut)
}

/// `x` with one position on each empty axis: zero, or for a mask, visible. `amounts` holds the pads
/// of the operands so far, which are often of one shape.
fn padded(
    patch: &mut Patch<'_>,
    x: ValueId,
    amounts: &mut Vec<(ValueId, ValueId)>,
) -> Rewrite<ValueId> {
    let shape = patch.shape(x)?;
    if shape.iter().all(|size| size.bounds().0 > 0) {
        return Ok(x);
    }
    let pads = match amounts.iter().find(|(other, _)| patch.same_shape(*other, x)) {
        Some(&(_, pads)) => pads,
        None => {
            let sizes = op!(patch, Shape(x));
            let missing = op!(patch, Sub(op!(patch, Max(sizes, [1])), sizes));
            op!(patch, Concat(vec![0; shape.len()], missing; axis = 0))
        }
    };
    amounts.push((x, pads));
    if patch.dtype(x)? != DType::Bool {
        return Ok(op!(patch, Pad(x, pads)));
    }
    let visible = patch.number(Some(DType::Bool), 1.0);
    Ok(op!(patch, Pad(x, pads, visible)))
}

/// The test for the live rows of a mask. The runtime takes no maximum of no booleans.
fn any_of_none(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [mask] = patch.operands(node)?;
    matches(patch.dtype(mask)? == DType::Bool)?;
    let is_of_tokens =
        |size: &Dim| patch.known_sizes().follows_from_inputs(size) && counts_tokens(patch, size);
    let is_filled = |size: &Dim| has_elements(patch, size) || is_of_tokens(size);
    matches(!patch.shape(mask)?.iter().all(is_filled))?;
    let numbers = patch.cast(mask, DType::I32);
    let most = patch.emit_like(node, &[(0, numbers)], Vec::new());
    let zero = patch.number(Some(DType::I32), 0.0);
    let any = op!(patch, Greater(most, zero));
    patch.finish(any)
}
