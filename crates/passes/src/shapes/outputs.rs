//! The declared types of outputs, from inferred ones.
//!
//! Inference gives each axis of an input a symbol of its own, even where the model gives several
//! axes one label. Declared types are written in the model's labels.

use graphlathe_ir::infer::{is_fresh, label_of};
use graphlathe_ir::{Dim, Graph, Name, Type};
use rustc_hash::FxHashMap;

/// The label of each input axis whose symbol has another name, by that symbol.
type Labels = FxHashMap<Name, Dim>;

/// Replaces the declared types of outputs by inferred ones, in the names that the interface has.
pub fn refine_outputs(graph: &mut Graph) {
    let labels = labels_of_symbols(graph);
    for block in graph.blocks() {
        for index in 0..graph[block].outputs().len() {
            let port = &graph[block].outputs()[index];
            if let Some(refined) = refined_type(&port.declared, &graph[port.value()].ty, &labels) {
                graph[block].outputs_mut()[index].declared = refined;
            }
        }
    }
}

fn labels_of_symbols(graph: &Graph) -> Labels {
    let mut labels = Labels::default();
    for port in graph.inputs() {
        let inferred = graph[port.value()].ty.leaf_dims();
        for (size, label) in inferred.iter().zip(port.declared.leaf_dims()) {
            if label_of(label).is_some()
                && let Some(symbol) = size.as_symbol()
            {
                labels.entry(symbol.clone()).or_insert_with(|| label.clone());
            }
        }
    }
    labels.retain(|symbol, label| label.as_symbol() != Some(symbol));
    labels
}

/// `None` unless inference has found both the element type and the rank.
fn refined_type(declared: &Type, inferred: &Type, labels: &Labels) -> Option<Type> {
    let leaf = inferred.leaf()?;
    if leaf.dtype.is_none() || leaf.shape.is_none() {
        return None;
    }
    let declared_axes = if declared.rank() == inferred.rank() { declared.leaf_dims() } else { &[] };
    let mut declared_axes = declared_axes.iter();
    let refined = inferred.map_dims(|axis| refined_axis(axis, declared_axes.next(), labels));
    // A declared sequence or optional stays one.
    let container = if *declared == Type::Unknown { inferred } else { declared };
    Some(container.map_leaf(|_| refined.leaf().cloned().unwrap_or_default()))
}

fn refined_axis(inferred: &Dim, declared: Option<&Dim>, labels: &Labels) -> Dim {
    let fallback = match declared {
        Some(name) if name.as_symbol().is_some() => name,
        _ => inferred,
    };
    let is_made_up = inferred.as_symbol().is_some_and(|symbol| is_fresh(symbol));
    if is_made_up {
        return fallback.clone();
    }
    // Axes that share a label may differ in size, so arithmetic on several of them could be untrue
    // once it is written in that label. A broadcast of them is still one of those axes.
    let labelled = inferred.substitute(&|symbol| labels.get(symbol).cloned());
    let relabelled_symbols =
        inferred.symbols().iter().filter(|&symbol| labels.contains_key(symbol)).count();
    let is_broadcast_of_one_label = labelled.as_symbol().is_some()
        && inferred.broadcast_operands().iter().all(|size| size.as_symbol().is_some());
    if relabelled_symbols <= 1 || is_broadcast_of_one_label { labelled } else { fallback.clone() }
}
