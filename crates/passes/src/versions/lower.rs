//! From the newest version of an operator to the target's, where one node can keep the meaning.

use graphlathe_ir::dialect::{STANDARD, Schema};
use graphlathe_ir::{AttrValue, DType, Graph, Node, NodeId, Op, Tensor, ValueId};
use graphlathe_rewrite::{Legality, Matching};

use super::draft::{Draft, Form, Input, moves};
use super::lift::{OLD_HAMMING, OLD_MVN_EPSILON, has_short_mask, spans_last_axis};

/// Values that an attribute gained after it was introduced, and the version that brought each.
const LATER_VALUES: &[(Op, &str, &str, i64)] = &[
    (Op::Pad, "mode", "wrap", 19),
    (Op::Resize, "coordinate_transformation_mode", "half_pixel_symmetric", 19),
    (Op::ScatterElements, "reduction", "max", 18),
    (Op::ScatterElements, "reduction", "min", 18),
    (Op::ScatterElements, "reduction", "mean", 29),
    (Op::ScatterND, "reduction", "max", 18),
    (Op::ScatterND, "reduction", "min", 18),
    (Op::ScatterND, "reduction", "mean", 29),
];

/// Whether the target has one node for a canonical node.
pub fn is_native(graph: &Graph, node: NodeId, legality: &Legality) -> bool {
    lower(graph, node, legality).is_ok()
}

/// `None` for a node that can stay as it is; an error says what the target's version lacks.
pub fn lower(graph: &Graph, id: NodeId, legality: &Legality) -> Result<Option<Draft>, String> {
    let node = &graph[id];
    let Some(own) = node.op.schema().filter(|schema| schema.dialect.domain == STANDARD) else {
        return Ok(None);
    };
    if !own.is_newest() || own.deprecated {
        let legal = (own.since..=own.until).contains(&legality.opset());
        return if legal {
            Ok(None)
        } else {
            Err(format!("no later version means what version {} does here", own.since))
        };
    }
    let name = match (own.op, legality.opset()) {
        (Op::Resize, ..10) => Op::Upsample,
        (Op::ScatterElements, ..11) => Op::Scatter,
        (name, _) => name,
    };
    let schema = legality.schema(name).ok_or("it has no such operator")?;
    let data = node.input(name.data_input()).and_then(|x| graph[x].ty.dtype());
    if let Some(dtype) = data.filter(|&dtype| legality.lacks(name, dtype)) {
        return Err(format!("it has no such operator for {dtype}"));
    }
    if schema == own && name != Op::Split {
        return Ok(None);
    }
    let mut draft = Draft::new(graph, id, schema);
    keep_meaning(graph, id, &mut draft)?;
    for moved in moves(name).filter(|moved| schema.since < moved.since) {
        if let Some(value) = draft.take_input(moved.input) {
            let argument = as_attribute(graph, value, moved.form);
            draft.set_attribute(
                moved.attribute,
                argument.ok_or_else(|| format!("it needs constant {}", moved.attribute))?,
            );
            // Lists with no element cannot be told from none, and mean the same as attributes.
            draft.attributes.retain(|a| {
                a.name != moved.attribute
                    || a.value != AttrValue::Ints(Vec::new())
                    || name == Op::Unsqueeze
            });
        }
    }
    draft.attributes.retain(|attribute| {
        schema.attribute(&attribute.name).is_some()
            || !is_neutral(graph, node, own, &attribute.name)
    });
    draft.check(graph, id).map(Some)
}

fn as_attribute(graph: &Graph, value: ValueId, form: Form) -> Option<AttrValue> {
    Some(match form {
        Form::Ints => AttrValue::Ints(graph.known_ints(value)?),
        Form::Int | Form::IntVector => AttrValue::Int(*graph.ints(value)?.first()?),
        Form::Element | Form::Float => {
            let number = graph.item(value).filter(|&number| f64::from(number as f32) == number);
            AttrValue::Float(number? as f32)
        }
        Form::Floats => AttrValue::Floats(graph.constant(value)?.to_vec()?),
    })
}

/// Whether leaving an attribute out changes nothing.
fn is_neutral(graph: &Graph, node: &Node, own: &Schema, name: &str) -> bool {
    let dtype = |value: Option<ValueId>| value.and_then(|value| graph[value].ty.dtype());
    let is_default =
        own.attribute(name).is_some_and(|schema| schema.default.as_ref() == node.attribute(name));
    is_default
        || match (own.op, name) {
            (_, "dilations") => {
                node.ints(name).is_some_and(|steps| steps.iter().all(|&step| step == 1))
            }
            // These apply to 8-bit floats only.
            (_, "saturate" | "round_mode") => dtype(node.output(0))
                .is_some_and(|d| d.is_float() || d.is_integer() || d.bits() != 8),
            (Op::DequantizeLinear, "output_dtype") | (Op::QuantizeLinear, "precision") => {
                node.dtype(name) == dtype(node.input(1))
            }
            (Op::QuantizeLinear, "output_dtype") => {
                node.input(2).is_some() || node.dtype(name) == Some(DType::U8)
            }
            (Op::DequantizeLinear | Op::QuantizeLinear, "axis")
            | (Op::Dropout, "seed")
            | (Op::Range, "stash_type") => true,
            (_, "noop_with_empty_axes") => {
                node.input(1).and_then(|axes| graph.ints(axes)).is_some_and(|axes| !axes.is_empty())
            }
            (Op::Reshape, "allowzero") => zeros_are_kept(graph, node),
            _ => false,
        }
}

/// Whether every 0 in a Reshape's shape would copy a 0.
fn zeros_are_kept(graph: &Graph, node: &Node) -> bool {
    let source = node.input(0).and_then(|x| graph[x].ty.shape()).unwrap_or_default();
    let kept = |(axis, size): (usize, &graphlathe_ir::Dim)| {
        size.is(-1)
            || size.bounds().0 > 0
            || source.get(axis).is_some_and(|own| size.nonzero_or(own).same_as(size))
    };
    node.input(1)
        .and_then(|shape| graph.elements(shape))
        .is_some_and(|sizes| sizes.iter().enumerate().all(kept))
}

/// Before version 22 the standard kept a last window that starts in the padding. If a pool has one,
/// these pads give it the right windows by rounding down. ONNX Runtime drops it at every version.
fn pads_without_ceiling(graph: &Graph, node: &Node) -> Option<Vec<i64>> {
    let (kernel, before, after) =
        (node.ints("kernel_shape")?, &graph[node.input(0)?].ty, &graph[node.output(0)?].ty);
    let mut pads = node.ints("pads").map_or(vec![0; 2 * kernel.len()], <[i64]>::to_vec);
    let mut dropped = false;
    for (axis, size) in kernel.iter().enumerate() {
        let along =
            |name| node.ints(name).and_then(|values| values.get(axis).copied()).unwrap_or(1);
        let (length, windows) =
            (before.shape()?.get(axis + 2)?.fixed()?, after.shape()?.get(axis + 2)?.fixed()?);
        let reach = (windows - 1)
            .checked_mul(along("strides"))?
            .checked_add((size - 1).checked_mul(along("dilations"))? + 1)?;
        let needed = reach.checked_sub(length.checked_add(*pads.get(axis)?)?)?;
        let end = pads.get_mut(axis + kernel.len())?;
        dropped |= needed < *end;
        *end = needed.max(*end);
    }
    if dropped && node.string("auto_pad") == Some("NOTSET") { Some(pads) } else { None }
}

/// The changes between versions that the schemas do not show.
fn keep_meaning(graph: &Graph, id: NodeId, draft: &mut Draft) -> Result<(), String> {
    let node = &graph[id];
    let since = draft.schema.since;
    let need = |condition: bool, what: &str| {
        if condition { Ok(()) } else { Err(format!("version {since} {what}")) }
    };
    let rank = |input: usize| node.input(input).and_then(|value| graph[value].ty.rank());
    let is = |attribute: &str, values: &[&str]| {
        node.string(attribute).is_some_and(|value| values.contains(&value))
    };
    for &(op, attribute, value, first) in LATER_VALUES {
        if op == node.kind() && since < first && is(attribute, &[value]) {
            return Err(format!("version {since} has no {attribute} {value:?}"));
        }
    }
    match (draft.schema.op, since) {
        (Op::Attention, ..24) => need(!has_short_mask(graph, node), "does not pad a short mask")?,
        (Op::AveragePool | Op::MaxPool, ..22) if node.flag("ceil_mode") => {
            if let Some(pads) = pads_without_ceiling(graph, node) {
                need(
                    !node.flag("count_include_pad") || node.ints("pads") == Some(&pads),
                    "keeps a window that starts in the padding",
                )?;
                draft.set_attribute("pads", pads);
                draft.take_attribute("ceil_mode");
            }
        }
        (Op::Constant, ..12) => {
            draft.attributes = node
                .constant()
                .map_or(draft.attributes.clone(), |value| graphlathe_ir::attrs![value = value])
        }
        (Op::DFT, ..20) if node.input(2).is_none() => draft.set_attribute("axis", -2),
        (Op::Dropout, ..12) => {
            let training = draft.take_input(2).map_or(Some(0.0), |mode| graph.item(mode));
            need(training == Some(0.0), "has no training mode")?;
            need(!graph.uses_result(id, 1), "has another mask in runtimes")?;
        }
        (Op::Gemm, ..29) => need(rank(0).is_none_or(|rank| rank == 2), "takes matrices only")?,
        (Op::GridSample, ..20) => {
            need(rank(0).or(rank(1)).is_none_or(|rank| rank == 4), "takes images only")?;
            let mode = node.string("mode").unwrap_or_default();
            draft.set_attribute(
                "mode",
                if mode == "nearest" { mode.into() } else { format!("bi{mode}") }.as_str(),
            );
        }
        (Op::HammingWindow, ..29) => {
            for (name, value) in OLD_HAMMING {
                need(draft.take_attribute(name) == Some(value.into()), "has other coefficients")?;
            }
        }
        (Op::MeanVarianceNormalization, ..29) => {
            // A true version 29 has an epsilon, and a variance that does not cancel.
            let is_old = draft.take_attribute("epsilon") == Some(OLD_MVN_EPSILON.into());
            need(is_old, "computes the deviation otherwise")?;
            // The checker of `onnx` rejects the node if its axes are left to the default.
            draft.set_attribute("axes", node.ints("axes").unwrap_or_default().to_vec());
        }
        (Op::Mod, ..28) => {
            let floats = node.operands().any(|x| graph[x].ty.dtype().is_some_and(DType::is_float));
            need(node.flag("fmod") || !floats, "takes the sign of the dividend for floats")?;
        }
        (Op::QuantizeLinear | Op::DequantizeLinear, ..13) => {
            let scale = node.input(1).and_then(|scale| graph[scale].ty.fixed_shape());
            need(
                scale.is_some_and(|shape| shape.iter().all(|&size| size == 1)),
                "takes one scale only",
            )?;
        }
        (Op::Resize | Op::Upsample, ..11) => {
            need(
                is("coordinate_transformation_mode", &["asymmetric"]) && node.input(3).is_none(),
                "samples asymmetrically, by scales",
            )?;
            draft.inputs.remove(1);
            draft.attributes.retain(|attribute| attribute.name == "mode");
        }
        (Op::Resize, _) => {
            for input in (1..3).filter(|&input| since < 13 && node.input(input).is_none()) {
                *draft.input(input) = Input::Constant(Tensor::vector::<f32>(&[]));
            }
        }
        (Op::RoiAlign, ..16) => {
            need(
                is("coordinate_transformation_mode", &["output_half_pixel"]),
                "has no half-pixel mode",
            )?;
            draft.take_attribute("coordinate_transformation_mode");
        }
        (Op::Softmax | Op::LogSoftmax | Op::Hardmax, ..13) => {
            need(spans_last_axis(graph, id), "spans all axes from its own on")?;
            draft.set_attribute("axis", node.int("axis").unwrap_or(-1));
        }
        (Op::Split, 18..) if node.input(1).is_none() => {
            draft.set_attribute("num_outputs", node.outputs().len() as i64)
        }
        (Op::Split, ..18) if draft.take_attribute("num_outputs").is_some() => {
            let mut sizes = node.results().map(|part| {
                Some(
                    graph[part]
                        .ty
                        .shape()?
                        .get(graph.axis(part, node.int("axis")?).ok()? as usize)?
                        .clone(),
                )
            });
            let first = sizes.next().flatten();
            need(
                first.is_some_and(|first| {
                    sizes.all(|size| size.is_some_and(|size| size.same_as(&first)))
                }),
                "splits evenly only",
            )?;
        }
        _ => {}
    }
    Ok(())
}
