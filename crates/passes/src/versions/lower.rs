//! From the newest version of an operator to the target's, where one node can keep the meaning.

use graphlathe_ir::dialect::{STANDARD, Schema};
use graphlathe_ir::{AttrValue, DType, Graph, Node, NodeId, Op, ValueId};
use graphlathe_rewrite::{Legality, Matching};

use super::arguments::moved_after;
use super::draft::Draft;
use super::lower_meaning::keep_meaning;

/// Whether the target has one node for a canonical node.
pub fn is_native(graph: &Graph, node: NodeId, legality: &Legality) -> bool {
    lower(graph, node, legality).is_ok()
}

/// The node at the target's version, or `None` if it can stay as it is. An error says what the
/// target's version lacks.
pub fn lower(graph: &Graph, id: NodeId, legality: &Legality) -> Result<Option<Draft>, String> {
    let node = &graph[id];
    let Some(own) = node.op.schema() else { return Ok(None) };
    if own.dialect.domain != STANDARD {
        return Ok(None);
    }
    let is_canonical = own.is_newest() && !own.deprecated;
    if !is_canonical {
        if (own.since..=own.until).contains(&legality.opset()) {
            return Ok(None);
        }
        return Err(format!("no later version means what version {} does here", own.since));
    }
    let schema = schema_for(graph, node, legality)?;
    // The canonical Split may leave out `num_outputs`, which even the newest version requires.
    if schema == own && own.op != Op::Split {
        return Ok(None);
    }
    let mut draft = Draft::new(graph, id, schema);
    keep_meaning(graph, id, &mut draft)?;
    move_inputs_to_attributes(graph, &mut draft)?;
    // An attribute that the version lacks and that matters stays, so that the check names it.
    draft.attributes.retain(|attribute| {
        schema.attribute(&attribute.name).is_some()
            || !has_no_effect(graph, node, own, &attribute.name)
    });
    draft.check(graph, id).map(Some)
}

/// The target's version of the node's operator, or of that operator's predecessor.
fn schema_for(graph: &Graph, node: &Node, legality: &Legality) -> Result<&'static Schema, String> {
    let op = match (node.op.id(), legality.opset()) {
        (Op::Resize, ..10) => Op::Upsample,
        (Op::ScatterElements, ..11) => Op::Scatter,
        (op, _) => op,
    };
    let schema = legality.schema(op).ok_or("it has no such operator")?;
    if let Some(data) = node.input(op.data_input())
        && let Some(dtype) = graph[data].ty.dtype()
        && legality.lacks(op, dtype)
    {
        return Err(format!("it has no such operator for {dtype}"));
    }
    Ok(schema)
}

fn move_inputs_to_attributes(graph: &Graph, draft: &mut Draft) -> Result<(), String> {
    let op = draft.schema.op;
    for argument in moved_after(op, draft.schema.since) {
        let Some(input) = draft.take_input(argument.input) else { continue };
        let Some(value) = argument.to_attribute(graph, input) else {
            return Err(format!("it needs constant {}", argument.attribute));
        };
        // As an attribute an empty list means the same as none, but Unsqueeze must have its axes.
        let is_empty = matches!(&value, AttrValue::Ints(list) if list.is_empty());
        if is_empty && op != Op::Unsqueeze {
            draft.take_attribute(argument.attribute);
        } else {
            draft.set_attribute(argument.attribute, value);
        }
    }
    Ok(())
}

/// Whether leaving out the attribute `name` changes nothing.
fn has_no_effect(graph: &Graph, node: &Node, own: &Schema, name: &str) -> bool {
    if let Some(formal) = own.attribute(name)
        && formal.default.as_ref() == node.attribute(name)
    {
        return true;
    }
    let dtype_of = |value: Option<ValueId>| graph[value?].ty.dtype();
    match (own.op, name) {
        (_, "dilations") => {
            node.ints(name).is_some_and(|steps| steps.iter().all(|&step| step == 1))
        }
        // These apply to results in 8-bit floats only.
        (_, "saturate" | "round_mode") => dtype_of(node.output(0))
            .is_some_and(|dtype| dtype.is_float() || dtype.is_integer() || dtype.bits() != 8),
        // Without these, the type of the scale counts.
        (Op::DequantizeLinear, "output_dtype") | (Op::QuantizeLinear, "precision") => {
            node.dtype(name) == dtype_of(node.input(1))
        }
        // Without it, the type is that of the zero point, or else u8.
        (Op::QuantizeLinear, "output_dtype") => {
            node.input(2).is_some() || node.dtype(name) == Some(DType::U8)
        }
        (Op::DequantizeLinear | Op::QuantizeLinear, "axis")
        | (Op::Dropout, "seed")
        | (Op::Range, "stash_type") => true,
        (_, "noop_with_empty_axes") => {
            node.input(1).and_then(|axes| graph.ints(axes)).is_some_and(|axes| !axes.is_empty())
        }
        (Op::Reshape, "allowzero") => zeros_copy_zeros(graph, node),
        _ => false,
    }
}

/// Whether every 0 in a Reshape's shape would copy a 0 from its input, so that it does not matter
/// which of the two a 0 means.
fn zeros_copy_zeros(graph: &Graph, node: &Node) -> bool {
    let Some(sizes) = node.input(1).and_then(|shape| graph.elements(shape)) else { return false };
    let source = node.input(0).and_then(|x| graph[x].ty.shape()).unwrap_or_default();
    sizes.iter().enumerate().all(|(axis, size)| {
        let (least, _) = size.bounds();
        let is_never_zero = size.is(-1) || least > 0;
        is_never_zero || source.get(axis).is_some_and(|own| size.nonzero_or(own).same_as(size))
    })
}
