//! Replaces each standard operator that is left by one of Circle's, or says why there is none.

mod rules;

use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Graph, Model, NodeId, Op, ValueId};
use graphlathe_rewrite::engine::{self, Declines, Need};
use graphlathe_rewrite::{Context, Error};
use itertools::Itertools;

use super::{fit, infinities};
use crate::opcode::{DOMAIN, DOMAIN_VERSION};
use crate::passes::kernels::{DTYPES, kernel};
use crate::passes::quantize::parameters_of;
use crate::passes::refusal::Refusal;

/// Operators that are constants unless their arguments are computed, or that select by value.
const SIZED_BY_DATA: [Op; 5] =
    [Op::Compress, Op::NonMaxSuppression, Op::NonZero, Op::Range, Op::Unique];

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    infinities::keep(graph, context);
    // These have little left to do, but they say why they declined.
    let mut declines = engine::apply(graph, context, &fit::rules(), Need::Essential);
    engine::apply(graph, context, rules::FUSING, Need::Essential);
    for (node, reason) in engine::apply(graph, context, &[rules::ONE_FOR_ONE], Need::Essential) {
        declines.entry(node).or_insert(reason);
    }
    model.opsets.set(DOMAIN, DOMAIN_VERSION);
    let obstacles = graph.nodes(Graph::MAIN).filter_map(|node| obstacle(graph, node, &declines));
    Diagnostics::check(obstacles.collect()).map_err(|nodes| Refusal::Inexpressible { nodes }.into())
}

/// Why a node has no form in Circle. One that only inherits a dynamic shape is not at fault.
fn obstacle(graph: &Graph, id: NodeId, declines: &Declines) -> Option<Diagnostic> {
    let node = &graph[id];
    let is_left_to_quantize = || parameters_of(graph, id).is_ok();
    if node.op.domain() == DOMAIN || is_left_to_quantize() {
        return None;
    }
    let is_dynamic = |value: ValueId| graph[value].ty.fixed_shape().is_none();
    let is_known = kernel(node.kind()).is_some() || declines.contains_key(&id);
    let inherits_shape = node.operands().any(|x| is_dynamic(x) && graph.producer(x).is_some());
    if is_known && inherits_shape {
        return None;
    }

    let mut dtypes = node.operands().chain(node.results()).filter_map(|x| graph[x].ty.dtype());
    let mut reason = if !is_known && !SIZED_BY_DATA.contains(&node.kind()) {
        "it has no such operator".into()
    } else if let Some(dtype) = dtypes.find(|dtype| !DTYPES.contains(dtype)) {
        format!("it has no tensors of {dtype}")
    } else if node.results().any(is_dynamic) {
        "the shape of its result depends on data".into()
    } else if let Some((_, reason)) = declines.get(&id) {
        reason.to_string()
    } else {
        "it has no such form of the operator".into()
    };
    if let Some(origin) = &node.origin
        && origin.rule.is_some()
    {
        reason += &format!(" (it stands for {})", origin.ops.iter().join(", "));
    }
    Some(Diagnostic::at(graph, id, reason))
}
