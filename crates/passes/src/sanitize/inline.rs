//! Inlining of local functions.

use std::sync::Arc;

use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Function, Graph, Model, NodeId, Operator, Origin, Place};
use graphlathe_rewrite::{Context, Error, Form};
use rustc_hash::FxHashMap;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let functions = std::mem::take(&mut model.functions);
    if functions.is_empty() {
        return Ok(());
    }
    for (domain, version) in functions.iter().flat_map(|function| &function.opsets.0) {
        if model.opsets.get(domain).is_none() {
            model.opsets.set(domain, *version);
        }
    }
    let by_op: FxHashMap<&Operator, &Function> =
        functions.iter().map(|function| (&function.op, function)).collect();
    let graph = &mut model.graph;
    let mut pending = graph.walk();
    while let Some(node) = pending.pop() {
        if let Some(function) = by_op.get(&graph[node].op) {
            pending.extend(inline(graph, node, function)?);
            context.count("inline-functions", 1);
        }
    }
    let used: Vec<_> = graph
        .walk()
        .into_iter()
        .map(|node| &graph[node].op)
        .filter(|op| !op.domain().is_empty())
        .collect();
    let of_functions = |domain: &str| {
        !domain.is_empty() && functions.iter().any(|function| function.op.domain() == domain)
    };
    model
        .opsets
        .0
        .retain(|(domain, _)| !of_functions(domain) || used.iter().any(|op| op.domain() == domain));
    context.form = Form::Raw;
    Ok(())
}

/// Returns the new nodes.
fn inline(
    graph: &mut Graph,
    call: NodeId,
    function: &Function,
) -> Result<Vec<NodeId>, Diagnostics> {
    let (site, label) = (graph[call].clone(), graph.label(call).clone());
    let origin = Some(Arc::new(Origin::merge("inline-functions", [graph.origin(call)])));
    let first_value = graph.value_capacity();
    let instance = graph.instantiate(Place::Before(call), function, &site, site.inputs(), &label);
    let mut results = instance.results;
    for (index, output) in
        site.outputs().iter().enumerate().filter_map(|(index, output)| Some((index, (*output)?)))
    {
        let missing = || {
            Diagnostics(vec![Diagnostic::at(
                graph,
                call,
                format!("its function gives no output {index}"),
            )])
        };
        let result = results.get(index).copied().flatten().ok_or_else(missing)?;
        match graph.producer(result).filter(|_| result.index() >= first_value) {
            // The call's result takes the place of the body's, and so keeps its name.
            Some(node) => {
                let position = graph[node]
                    .outputs()
                    .iter()
                    .position(|&value| value == Some(result))
                    .unwrap_or(0);
                graph.set_result(node, position, Some(output));
                graph.replace_uses(result, output);
                graph.remove_value(result);
                results
                    .iter_mut()
                    .filter(|other| **other == Some(result))
                    .for_each(|other| *other = Some(output));
            }
            None => {
                let copy =
                    Operator::resolve("", "Identity", function.opsets.get("").unwrap_or(i64::MAX));
                graph.add_node(
                    Place::Before(call),
                    copy,
                    [Some(result)],
                    Vec::new(),
                    [Some(output)],
                );
            }
        }
    }
    graph.remove_node(call);
    for &node in &instance.nodes {
        graph[node].origin = graph[node].origin.take().or_else(|| origin.clone());
    }
    Ok(instance.nodes)
}
