//! Activations that the operator before them applies, and reshapes that selection has left in a row.

use graphlathe_ir::{Graph, NodeId, Op, ValueId, attrs};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, matches};

use super::dialect::{self, made_by};
use super::emit::is_f32;

pub const RULES: &[Rule] = &[
    Rule { name: "fuse-activation", roots: &[Op::Other], rewrite: activation },
    Rule { name: "merge-circle-reshapes", roots: &[Op::Other], rewrite: merge_reshapes },
];

/// How far an activation is carried back through data movement.
const MAX_DEPTH: usize = 4;

fn activation(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x], name) = (patch.operands(node)?, dialect::name(patch, node));
    matches(matches!(name, "RELU" | "RELU6"))?;
    matches(is_f32(patch, x) && can_take(patch, x, MAX_DEPTH))?;
    let y = activated(patch, x, name)?;
    patch.finish(y)
}

/// The operands through which an activation passes, if `node` only moves them.
fn carried(graph: &Graph, node: NodeId) -> Option<Vec<ValueId>> {
    match dialect::name(graph, node) {
        "DEPTH_TO_SPACE" | "RESHAPE" | "STRIDED_SLICE" | "TRANSPOSE" => {
            Some(vec![graph[node].input(0)?])
        }
        "CONCATENATION" => Some(graph[node].operands().collect()),
        _ => None,
    }
}

/// Whether all of `value` comes from operators that have no activation yet, and goes nowhere else.
fn can_take(graph: &Graph, value: ValueId, depth: usize) -> bool {
    let Some(node) = graph.producer(value).filter(|_| graph.only_consumer(value).is_some()) else {
        return false;
    };
    match carried(graph, node) {
        Some(parts) => depth > 0 && parts.into_iter().all(|x| can_take(graph, x, depth - 1)),
        None => graph[node].string("activation") == Some("NONE"),
    }
}

fn activated(patch: &mut Patch<'_>, value: ValueId, name: &str) -> Rewrite<ValueId> {
    let node = patch.producer(value).or_no_match()?;
    patch.absorb(node);
    let Some(parts) = carried(patch, node) else {
        return Ok(patch.emit_like(node, &[], attrs![activation = name]));
    };
    let parts = parts.into_iter().enumerate();
    let parts = parts.map(|(index, part)| Ok((index, activated(patch, part, name)?)));
    let parts = parts.collect::<Rewrite<Vec<_>>>()?;
    Ok(patch.emit_like(node, &parts, Vec::new()))
}

fn merge_reshapes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(dialect::name(patch, node) == "RESHAPE")?;
    let ([x], result) = (patch.operands(node)?, patch.result(node)?);
    // An output needs a node of its own.
    if patch[x].ty == patch[result].ty && !patch.is_output(result) {
        return patch.finish(x);
    }
    let [source] = patch.operands(made_by(patch, x, "RESHAPE").or_no_match()?)?;
    let merged = patch.emit_like(node, &[(0, source)], Vec::new());
    patch.finish(merged)
}
