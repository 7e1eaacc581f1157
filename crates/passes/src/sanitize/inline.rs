//! Inlining of local functions.

use std::sync::Arc;

use graphlathe_ir::dialect::STANDARD;
use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Function, Graph, Model, NodeId, Op, Operator, Origin, Place, ValueId};
use graphlathe_rewrite::{Context, Error, Form};
use rustc_hash::{FxHashMap, FxHashSet};

const PASS: &str = "inline-functions";

/// Replaces every call by the function's body, and removes the functions.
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
    // Calls are inlined from the outside in, so that each passes its attributes on to those in its
    // body. This ends, since the verifier rejects recursion.
    let graph = &mut model.graph;
    let mut pending = graph.walk();
    while let Some(node) = pending.pop() {
        if let Some(function) = by_op.get(&graph[node].op) {
            pending.extend(inline(graph, node, function)?);
            context.count(PASS, 1);
        }
    }
    remove_unused_imports(model, &functions);
    context.form = Form::Raw;
    Ok(())
}

/// Removes the imports of the domains that only held the `inlined` functions.
fn remove_unused_imports(model: &mut Model, inlined: &[Function]) {
    let mut unused: FxHashSet<&str> = inlined.iter().map(|function| function.op.domain()).collect();
    unused.remove(STANDARD);
    for node in model.graph.walk() {
        unused.remove(model.graph[node].op.domain());
    }
    model.opsets.0.retain(|(domain, _)| !unused.contains(domain.as_str()));
}

/// Replaces one call, and returns the nodes that were copied from the body.
fn inline(graph: &mut Graph, call: NodeId, function: &Function) -> Result<Vec<NodeId>, Error> {
    let site = graph[call].clone();
    let label = graph.label(call).clone();
    let origin = Arc::new(Origin::merge(PASS, [graph.origin(call)]));
    let first_new_value = graph.value_capacity();
    let instance = graph.instantiate(Place::Before(call), function, &site, site.inputs(), &label);

    let mut results = instance.results;
    for (index, &output) in site.outputs().iter().enumerate() {
        let Some(output) = output else { continue };
        let Some(&Some(result)) = results.get(index) else {
            let message = format!("its function gives no output {index}");
            return Err(Diagnostics(vec![Diagnostic::at(graph, call, message)]).into());
        };
        let is_new = result.index() >= first_new_value;
        if is_new && let Some(producer) = graph.producer(result) {
            // The call's output takes the place of the body's result, and so keeps its name.
            replace_result(graph, producer, result, output);
            for repeated in results.iter_mut().filter(|other| **other == Some(result)) {
                *repeated = Some(output);
            }
        } else {
            // The function returns an argument, a weight, or the same value for a second time.
            let opset = function.opsets.get(STANDARD).unwrap_or(i64::MAX);
            let identity = Operator::at(Op::Identity, opset);
            let place = Place::Before(call);
            graph.add_node(place, identity, [Some(result)], Vec::new(), [Some(output)]);
        }
    }
    graph.remove_node(call);
    for &node in &instance.nodes {
        graph[node].origin.get_or_insert_with(|| origin.clone());
    }
    Ok(instance.nodes)
}

/// Has `node` define `new` instead of `old`, which is removed.
fn replace_result(graph: &mut Graph, node: NodeId, old: ValueId, new: ValueId) {
    let position = graph[node].outputs().iter().position(|&value| value == Some(old));
    graph.set_result(node, position.unwrap_or(0), Some(new));
    graph.replace_uses(old, new);
    graph.remove_value(old);
}
