//! Fuses activations into the operators before them, and merges reshapes that follow each other.

use graphlathe_ir::{Graph, Node, NodeId, Op, ValueId, attrs};
use graphlathe_rewrite::{Declined, Matching, OrDecline, Patch, Rewrite, Rule, matches};

use super::matchers::is_f32;
use crate::opcode::{NO_ACTIVATION, Opcode};

pub const RULES: &[Rule] = &[
    Rule { name: "fuse-activation", roots: &[Op::Other], rewrite: activation },
    Rule { name: "merge-circle-reshapes", roots: &[Op::Other], rewrite: merge_reshapes },
];

/// How far an activation is carried back through data movement.
const MAX_DEPTH: usize = 4;

fn activation(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [x] = patch.operands(node)?;
    let Some(activation @ (Opcode::RELU | Opcode::RELU6)) = Opcode::of(&patch[node]) else {
        return Err(Declined::NoMatch);
    };
    matches(is_f32(patch, x) && can_fuse_into(patch, x, MAX_DEPTH))?;
    let y = fuse_into(patch, x, activation)?;
    patch.finish(y)
}

/// The operands whose elements `node` moves, if that is all that it does.
fn moved_operands(node: &Node) -> Option<Vec<ValueId>> {
    match Opcode::of(node)? {
        Opcode::DEPTH_TO_SPACE | Opcode::RESHAPE | Opcode::STRIDED_SLICE | Opcode::TRANSPOSE => {
            Some(vec![node.input(0)?])
        }
        Opcode::CONCATENATION => Some(node.operands().collect()),
        _ => None,
    }
}

/// Whether all of `value` comes from operators that have no activation yet, and goes nowhere else.
fn can_fuse_into(graph: &Graph, value: ValueId, depth: usize) -> bool {
    let Some(node) = graph.producer(value) else { return false };
    if graph.only_consumer(value).is_none() {
        return false;
    }
    match moved_operands(&graph[node]) {
        Some(parts) => depth > 0 && parts.into_iter().all(|x| can_fuse_into(graph, x, depth - 1)),
        None => graph[node].string("activation") == Some(NO_ACTIVATION),
    }
}

/// Computes `value` anew, with `activation` applied by the operators that it comes from.
fn fuse_into(patch: &mut Patch<'_>, value: ValueId, activation: Opcode) -> Rewrite<ValueId> {
    let node = patch.producer(value).or_no_match()?;
    patch.absorb(node);
    let Some(parts) = moved_operands(&patch[node]) else {
        return Ok(patch.emit_like(node, &[], attrs![activation = activation.name()]));
    };
    let mut operands = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        operands.push((index, fuse_into(patch, part, activation)?));
    }
    Ok(patch.emit_like(node, &operands, Vec::new()))
}

fn merge_reshapes(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(Opcode::of(&patch[node]) == Some(Opcode::RESHAPE))?;
    let [x] = patch.operands(node)?;
    let result = patch.result(node)?;
    // An output needs a node of its own.
    if patch[x].ty == patch[result].ty && !patch.is_output(result) {
        return patch.finish(x);
    }
    let inner = Opcode::RESHAPE.producing(patch, x).or_no_match()?;
    let [source] = patch.operands(inner)?;
    let merged = patch.emit_like(node, &[(0, source)], Vec::new());
    patch.finish(merged)
}
