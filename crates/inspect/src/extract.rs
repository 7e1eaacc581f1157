//! Cutting a model between named values, and editing its outputs.

use graphlathe_ir::{Graph, Model, Name, Source, ValueId};
use graphlathe_passes::run;
use itertools::Itertools;

use crate::Error;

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
    let (from, to, added) = (named(&cut.from)?, named(&cut.to)?, named(&cut.add_outputs)?);
    if let Some(&untyped) =
        from.iter().chain(&to).chain(&added).find(|&&value| graph[value].ty.leaf_dtype().is_none())
    {
        return Err(Error::Refused(format!(
            "the type of {:?} is not known, so it cannot be an input or an output",
            graph[untyped].name
        )));
    }
    if !to.is_empty() {
        let old = graph.outputs().to_vec();
        graph.retain_outputs(Graph::MAIN, |_, _| false);
        for value in to.iter().copied() {
            let old = old.iter().find(|port| port.value() == value);
            let declared = old.map_or(&graph[value].ty, |port| &port.declared).clone();
            graph.add_output(Graph::MAIN, value, declared).notes =
                old.and_then(|port| port.notes.clone());
        }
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
            let (name, ty) = (std::mem::take(&mut graph[value].name), graph[value].ty.clone());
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
        return Err(Error::Refused(format!("no output depends on {:?}", idle.name)));
    }
    if !cut.from.is_empty() || !cut.to.is_empty() {
        graph.retain_inputs(Graph::MAIN, |_, input| !input.uses().is_empty());
    }
    rename(graph, &cut.rename)?;
    run(&mut model, "infer-shapes{outputs=false},remove-dead")?;
    Ok(model)
}

/// The value of that name in the main graph, or else the one result of the node of that name.
fn named(graph: &Graph, name: &Name) -> Result<ValueId, Error> {
    let values = graph.values().filter(|&value| graph[value].name == *name).collect_vec();
    let of_node = || {
        graph
            .nodes(Graph::MAIN)
            .filter(|&node| graph[node].name == *name)
            .flat_map(|node| graph[node].results())
            .exactly_one()
            .ok()
    };
    let found =
        values.iter().copied().find(|&value| graph[value].block() == Graph::MAIN).or_else(of_node);
    found.ok_or_else(|| match values.is_empty() {
        true => Error::Refused(format!(
            "there is no value {name:?}; `graphlathe find` searches for names"
        )),
        false => {
            Error::Refused(format!("{name:?} is inside a subgraph, where a model cannot be cut"))
        }
    })
}

fn drop_outputs(graph: &mut Graph, names: &[Name]) -> Result<(), Error> {
    let outputs = graph.outputs().iter().map(|port| graph[port.value()].name.clone()).collect_vec();
    if let Some(unknown) = names.iter().find(|name| !outputs.contains(name)) {
        return Err(Error::Refused(format!(
            "there is no output {unknown:?}; there are {outputs:?}"
        )));
    }
    graph.retain_outputs(Graph::MAIN, |_, output| !names.contains(&output.name));
    match graph.outputs() {
        [] => Err(Error::Refused("no output would be left".into())),
        _ => Ok(()),
    }
}

/// All at once, so that two names can be swapped. An inner value gives up a name that is taken.
fn rename(graph: &mut Graph, renames: &[(Name, Name)]) -> Result<(), Error> {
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
        let position = old_names.iter().position(|name| name == old);
        let position = position.ok_or_else(|| {
            Error::Refused(format!("there is no input or output {old:?}; there are {old_names:?}"))
        })?;
        graph[ports[position]].name = new.clone();
    }
    match names(graph).into_iter().duplicates().next() {
        Some(twice) => {
            Err(Error::Refused(format!("two inputs or outputs would be called {twice:?}")))
        }
        None => Ok(()),
    }
}
