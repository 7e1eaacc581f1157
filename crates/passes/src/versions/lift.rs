//! From any version of an operator to the newest, with the same meaning.

use graphlathe_ir::dialect::Schema;
use graphlathe_ir::{AttrValue, Graph, NodeId, Op, Operator};
use graphlathe_rewrite::{Legality, Matching, engine};

use super::arguments::moved_after;
use super::batched_scan::{is_batched_scan, replace_by_nested_scans};
use super::differences::{OLD_HAMMING, OLD_MVN_EPSILON, is_flattening_softmax};
use super::draft::{Draft, Input};
use super::lift_rules::{nearest_mode_of_version_10, rule_for};

/// Whether a node is best left at its old version while the opset has that version. Lifted, it
/// would be several nodes, which nothing puts together again.
pub fn is_costly(graph: &Graph, node: NodeId) -> bool {
    is_flattening_softmax(graph, node) || is_batched_scan(graph, node)
}

/// Replaces a node by canonical ones. One that no newer version can express stays as it is.
pub fn lift(graph: &mut Graph, node: NodeId, legality: &Legality) {
    let Some(old) = graph[node].op.schema() else { return };
    if is_batched_scan(graph, node) {
        replace_by_nested_scans(graph, node);
    } else if let Some(rule) = rule_for(graph, node, old) {
        engine::once(graph, legality, node, "canonicalize", rule);
    } else if let Some(draft) = as_one_node(graph, node, old) {
        draft.apply(graph, node);
    }
}

/// The node at the newest version; `None` if that cannot mean the same.
fn as_one_node(graph: &Graph, id: NodeId, old: &Schema) -> Option<Draft> {
    let op = match old.op {
        Op::Scatter => Op::ScatterElements,
        Op::Upsample => Op::Resize,
        op => op,
    };
    let mut draft = Draft::new(graph, id, Operator::from(op).schema()?);
    move_to_inputs(graph, id, old, &mut draft)?;
    keep_meaning(graph, id, old, &mut draft)?;
    draft.check(graph, id).ok()
}

/// Turns the attributes that have become inputs into constants.
fn move_to_inputs(graph: &Graph, id: NodeId, old: &Schema, draft: &mut Draft) -> Option<()> {
    let node = &graph[id];
    for argument in moved_after(old.op, old.since) {
        let mut value = draft.take_attribute(argument.attribute);
        // DFT's default axis changed with the move, so the old default has to be stated.
        if old.op == Op::DFT && value.is_none() {
            value = node.attribute(argument.attribute).cloned();
        }
        let Some(value) = value else { continue };
        let input = match &value {
            // As an attribute, an empty list meant the same as none.
            AttrValue::Ints(axes) if axes.is_empty() && old.op == Op::Squeeze => Input::Absent,
            _ => Input::Constant(argument.to_input(graph, node, &value)?),
        };
        draft.set_input(argument.input, input);
    }
    Some(())
}

/// Makes up for the changes between versions that the schemas do not show. `None` if it cannot.
fn keep_meaning(graph: &Graph, id: NodeId, old: &Schema, draft: &mut Draft) -> Option<()> {
    let node = &graph[id];
    match (old.op, old.since) {
        (Op::BatchNormalization, ..14) => {
            let is_training = node.outputs().len() > 1;
            if is_training {
                return None;
            }
            draft.take_attribute("spatial");
        }
        // Runtimes give another mask for the old versions.
        (Op::Dropout, ..12) if graph.uses_result(id, 1) => return None,
        (Op::GridSample, ..20) => {
            // "bilinear" and "bicubic" have become "linear" and "cubic".
            draft.set_attribute("mode", node.string("mode")?.trim_start_matches("bi"));
        }
        (Op::HammingWindow, ..29) => {
            for (name, value) in OLD_HAMMING {
                draft.set_attribute(name, value);
            }
        }
        (Op::MeanVarianceNormalization, ..29) => draft.set_attribute("epsilon", OLD_MVN_EPSILON),
        (Op::Resize | Op::Upsample, ..11) => {
            // The region of interest now comes before the scales.
            draft.inputs.insert(1, Input::Absent);
            draft.set_attribute("coordinate_transformation_mode", "asymmetric");
            if node.string("mode") == Some("nearest") {
                let rounding = match old.op {
                    Op::Upsample => "floor",
                    _ => nearest_mode_of_version_10(graph, id)?,
                };
                draft.set_attribute("nearest_mode", rounding);
            }
        }
        (Op::Resize, _) => {
            if node.string("coordinate_transformation_mode") == Some("tf_half_pixel_for_nn") {
                return None;
            }
            // An empty tensor was the way to leave out the region, the scales or the sizes.
            for index in 1..4 {
                if let Some(input) = node.input(index)
                    && graph[input].ty.fixed_shape().is_some_and(|shape| shape == [0])
                {
                    draft.set_input(index, Input::Absent);
                }
            }
        }
        (Op::RoiAlign, ..16) => {
            draft.set_attribute("coordinate_transformation_mode", "output_half_pixel");
        }
        // The default axis has changed.
        (Op::Softmax | Op::LogSoftmax | Op::Hardmax, ..13) => {
            draft.set_attribute("axis", node.int("axis")?);
        }
        _ => {}
    }
    Some(())
}
