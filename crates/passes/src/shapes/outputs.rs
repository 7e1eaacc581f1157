//! The declared types of outputs, from inferred ones.

use graphlathe_ir::infer::{is_fresh, label_of};
use graphlathe_ir::{Dim, Graph, Name, Type};
use rustc_hash::FxHashMap;

/// Replaces the declared types of outputs by inferred ones, in the names that the interface has.
pub fn refine_outputs(graph: &mut Graph) {
    let labels = labels_of_symbols(graph);
    for block in graph.blocks() {
        for index in 0..graph[block].outputs().len() {
            let port = &graph[block].outputs()[index];
            let (declared, inferred) = (&port.declared, &graph[port.value()].ty);
            if inferred.leaf().is_none_or(|leaf| leaf.dtype.is_none() || leaf.shape.is_none()) {
                continue;
            }
            let has_rank = declared.rank() == inferred.rank();
            let mut names = if has_rank { declared.leaf_dims() } else { &[] }.iter();
            let refined = inferred.map_dims(|dim| refined_axis(dim, names.next(), &labels));
            let container = if *declared == Type::Unknown { inferred } else { declared };
            graph[block].outputs_mut()[index].declared =
                container.map_leaf(|_| refined.leaf().cloned().unwrap_or_default());
        }
    }
}

/// The label of each input axis whose symbol has another name.
fn labels_of_symbols(graph: &Graph) -> FxHashMap<Name, Dim> {
    let axes = graph
        .inputs()
        .iter()
        .flat_map(|port| graph[port.value()].ty.leaf_dims().iter().zip(port.declared.leaf_dims()));
    let mut labels = FxHashMap::default();
    for (size, label) in axes.filter(|(_, label)| label_of(label).is_some()) {
        if let Some(symbol) = size.as_symbol() {
            labels.entry(symbol.clone()).or_insert_with(|| label.clone());
        }
    }
    labels.retain(|symbol, label| label.as_symbol() != Some(symbol));
    labels
}

fn refined_axis(inferred: &Dim, declared: Option<&Dim>, labels: &FxHashMap<Name, Dim>) -> Dim {
    let name = declared.filter(|dim| dim.as_symbol().is_some());
    if inferred.as_symbol().is_some_and(|symbol| is_fresh(symbol)) {
        return name.unwrap_or(inferred).clone();
    }
    // Axes that share a label may differ, so arithmetic on that label could be untrue.
    let labelled = inferred.substitute(&|symbol| labels.get(symbol).cloned());
    let relabelled =
        inferred.symbols().iter().filter(|&symbol| labels.contains_key(symbol)).count();
    let is_one_axis = inferred.broadcast_operands().iter().all(|size| size.as_symbol().is_some());
    if relabelled <= 1 || (is_one_axis && labelled.as_symbol().is_some()) {
        labelled
    } else {
        name.unwrap_or(inferred).clone()
    }
}
