//! Cutting a model between named values, and editing its outputs.

use graphlathe_ir::{Graph, Model, Name, Source, ValueId};
use graphlathe_passes::run;
use itertools::Itertools;

use crate::error::{CutError, Error};

/// What to make of a model's interface. The steps are taken in the order of the fields.
#[derive(Clone, Debug, Default)]
pub struct Cut {
    /// Values that become inputs.
    pub from: Vec<Name>,
    /// Values that take the place of the outputs.
    pub to: Vec<Name>,
    /// Values that become further outputs.
    pub add_outputs: Vec<Name>,
    /// Outputs that go.
    pub drop_outputs: Vec<Name>,
    /// Old and new names of inputs and outputs.
    pub rename: Vec<(Name, Name)>,
}

/// Removes all that the new outputs do not need; with `from` or `to`, unused inputs too.
pub fn extract(mut model: Model, cut: &Cut) -> Result<Model, Error> {
    run(&mut model, "infer-shapes{outputs=false}")?;
    let graph = &mut model.graph;
    let named = |names: &[Name]| {
        names.iter().unique().map(|name| named(graph, name)).collect::<Result<Vec<_>, _>>()
    };
    let from = named(&cut.from)?;
    let to = named(&cut.to)?;
    let added = named(&cut.add_outputs)?;
    if let Some(&untyped) =
        from.iter().chain(&to).chain(&added).find(|&&value| graph[value].ty.leaf_dtype().is_none())
    {
        return Err(CutError::UnknownType { name: graph[untyped].name.clone() }.into());
    }
    if !to.is_empty() {
        replace_outputs(graph, &to);
    }
    for value in added {
        if !graph.outputs().iter().any(|port| port.value() == value) {
            graph.add_output(Graph::MAIN, value, graph[value].ty.clone());
        }
    }
    drop_outputs(graph, &cut.drop_outputs)?;
    for value in from {
        if graph[value].source() != Source::Input {
            // Its node may have other results that are still needed, so it goes on computing this one.
            let name = std::mem::take(&mut graph[value].name);
            let ty = graph[value].ty.clone();
            let input = graph.add_input(Graph::MAIN, name, ty);
            graph.replace_uses(value, input);
        }
    }
    run(&mut model, "remove-dead")?;
    let graph = &mut model.graph;
    let inputs = graph.inputs().iter().map(|port| &graph[port.value()]);
    if let Some(idle) =
        inputs.filter(|input| input.uses().is_empty()).find(|input| cut.from.contains(&input.name))
    {
        return Err(CutError::UnusedInput { name: idle.name.clone() }.into());
    }
    if !cut.from.is_empty() || !cut.to.is_empty() {
        graph.retain_inputs(Graph::MAIN, |_, input| !input.uses().is_empty());
    }
    rename(graph, &cut.rename)?;
    run(&mut model, "infer-shapes{outputs=false},remove-dead")?;
    Ok(model)
}

/// A value that is an output already keeps its declared type and its notes.
fn replace_outputs(graph: &mut Graph, values: &[ValueId]) {
    let old = graph.outputs().to_vec();
    graph.retain_outputs(Graph::MAIN, |_, _| false);
    for &value in values {
        let old = old.iter().find(|port| port.value() == value);
        let declared = old.map_or(&graph[value].ty, |port| &port.declared).clone();
        graph.add_output(Graph::MAIN, value, declared).notes =
            old.and_then(|port| port.notes.clone());
    }
}

/// The value of that name in the main graph, or else the one result of the node of that name.
fn named(graph: &Graph, name: &Name) -> Result<ValueId, CutError> {
    let values = graph.values().filter(|&value| graph[value].name == *name).collect_vec();
    if let Some(&value) = values.iter().find(|&&value| graph[value].block() == Graph::MAIN) {
        return Ok(value);
    }
    let nodes = graph.nodes(Graph::MAIN).filter(|&node| graph[node].name == *name);
    if let Ok(result) = nodes.flat_map(|node| graph[node].results()).exactly_one() {
        return Ok(result);
    }
    if values.is_empty() {
        Err(CutError::NoSuchValue { name: name.clone() })
    } else {
        Err(CutError::InSubgraph { name: name.clone() })
    }
}

fn drop_outputs(graph: &mut Graph, names: &[Name]) -> Result<(), CutError> {
    let outputs = graph.outputs().iter().map(|port| graph[port.value()].name.clone()).collect_vec();
    if let Some(unknown) = names.iter().find(|name| !outputs.contains(name)) {
        return Err(CutError::NoSuchOutput { name: unknown.clone(), outputs });
    }
    graph.retain_outputs(Graph::MAIN, |_, output| !names.contains(&output.name));
    if graph.outputs().is_empty() {
        return Err(CutError::NoOutputLeft);
    }
    Ok(())
}

/// All at once, so that two names can be swapped. An inner value gives up a name that is taken.
fn rename(graph: &mut Graph, renames: &[(Name, Name)]) -> Result<(), CutError> {
    let ports = graph
        .inputs()
        .iter()
        .chain(graph.outputs())
        .map(|port| port.value())
        .unique()
        .collect_vec();
    let names = |graph: &Graph| ports.iter().map(|&value| graph[value].name.clone()).collect_vec();
    let old_names = names(graph);
    for (old, new) in renames {
        let Some(position) = old_names.iter().position(|name| name == old) else {
            return Err(CutError::NoSuchPort { name: old.clone(), ports: old_names });
        };
        graph[ports[position]].name = new.clone();
    }
    match names(graph).into_iter().duplicates().next() {
        Some(name) => Err(CutError::DuplicateName { name }),
        None => Ok(()),
    }
}
