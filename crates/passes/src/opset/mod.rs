//! The opset converter, and the only code that knows operator versions.
//!
//! `canonicalize` lifts every node to the newest version of its operator, so that rules see one
//! form. `legalize` spells out what the target lacks and lowers the rest to the target's versions.

mod legacy;
mod runtime_gaps;

use graphlathe_ir::dialect::{MICROSOFT, NEWEST_OPSET, STANDARD, Schema};
use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Graph, Model, Node, NodeId};
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::manager::{Options, PassInfo};
use graphlathe_rewrite::{Context, Contrib, Error, Form, Legality, Target};
use itertools::Itertools;

use crate::fuse::attention_empty;
use crate::sanitize::{constants, dead_code, inline, ir_version, names, structure};
use crate::simplify::control_flow::drop_failing_blocks;
use crate::versions::{is_native, lift, lower};
use crate::{decompose, shapes};

/// Operators meant other things before this opset, and ONNX Runtime does not run them.
const OLDEST: i64 = 7;
/// A model can be taken down to this opset; below it, only back to where it came from.
const LOWEST_DOWNGRADE: i64 = 11;

pub(crate) fn passes() -> Vec<PassInfo> {
    let convert = |options: &Options| {
        let opset = options.required("to")?;
        Ok(move |model: &mut Model, context: &mut Context<'_>| {
            context.legality = context.legality.at_opset(opset);
            legalize(model, context)
        })
    };
    vec![
        PassInfo::new(
            "canonicalize",
            "Sorts, inlines and types the model, and lifts each operator to its newest version.",
            canonicalize,
        )
        .essential(),
        PassInfo::new(
            "legalize",
            "Lowers or spells out each operator for the target's opset.",
            legalize,
        )
        .canonical()
        .essential(),
        PassInfo::with_options("convert-opset", "Legalizes for another opset.", convert)
            .option("to", "the opset")
            .canonical()
            .essential(),
    ]
}

pub fn canonicalize(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if context.form == Form::Canonical {
        lift_waiting(&mut model.graph, &context.legality);
        return Ok(());
    }
    structure::drop_carried(model, context);
    inline::run(model, context)?;
    constants::run(model, context)?;
    let had_legacy = legacy::replace(model, context)?;
    if !had_legacy {
        shapes::establish_types(model, context)?;
    }
    let graph = &mut model.graph;
    let mut too_old = Vec::new();
    for node in graph.walk() {
        let Some(old) = old_version(&graph[node]) else { continue };
        if old.until < OLDEST {
            let message = format!("version {} is from before opset {OLDEST}", old.since);
            too_old.push(Diagnostic::at(graph, node, message));
        } else if !(lift::can_wait(graph, node) && is_native(graph, node, &context.legality)) {
            lift::lift(graph, node, &context.legality);
        }
    }
    Diagnostics::check(too_old).map_err(|nodes| {
        Error::Refused(format!("only `convert` without --opset takes so old a model: {nodes}"))
    })?;
    if model.opset().is_some_and(|opset| opset < OLDEST && opset == context.legality.opset()) {
        context.legality.raise_to(OLDEST);
    }
    drop_failing_blocks(&mut model.graph, context);
    limit_opset(model, &mut context.legality);
    if had_legacy {
        // The runtime's own LayerNormalization stays fused if the opset can rise for it.
        model.graph.walk().into_iter().for_each(|node| context.legality.admit(&model.graph, node));
    }
    context.form = Form::Canonical;
    Ok(())
}

/// Lifts the old versions that were left as they are for an opset which has risen since.
fn lift_waiting(graph: &mut Graph, legality: &Legality) {
    for node in graph.walk() {
        if lift::can_wait(graph, node) && !is_native(graph, node, legality) {
            lift::lift(graph, node, legality);
        }
    }
}

/// The version of a standard node that is not canonical.
fn old_version(node: &Node) -> Option<&'static Schema> {
    let schema = node.op.schema()?;
    let is_canonical = schema.is_newest() && !schema.deprecated;
    if schema.dialect.domain == STANDARD && !is_canonical { Some(schema) } else { None }
}

/// Keeps the opset from rising past a node that cannot follow.
fn limit_opset(model: &Model, legality: &mut Legality) {
    let graph = &model.graph;
    for id in graph.walk() {
        let node = &graph[id];
        let last = match old_version(node) {
            Some(_) if lift::flattens(graph, id) => None,
            Some(old) => Some(old.until),
            None => legacy::last_opset(node, model.opset()).or(runtime_gaps::last_opset(node)),
        };
        // A model that is past that opset already loses nothing more.
        if let Some(last) = last.filter(|&last| model.opset().is_none_or(|own| own <= last)) {
            legality.limit_to(last);
        }
    }
}

fn legalize(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    // The runtime's own attention operators take empty tensors.
    let spells_out_contrib =
        context.legality.target().contrib == Contrib::None && model.opsets.get(MICROSOFT).is_some();
    let pads_attention = spells_out_contrib || attention_empty::is_wanted(context);
    legalize_nodes(model, context, pads_attention)
}

fn legalize_nodes(
    model: &mut Model,
    context: &mut Context<'_>,
    pads_attention: bool,
) -> Result<(), Error> {
    let opset = context.legality.opset();
    let lowest = model.opset().unwrap_or(LOWEST_DOWNGRADE).clamp(OLDEST, LOWEST_DOWNGRADE);
    if !(lowest..=NEWEST_OPSET).contains(&opset) {
        return Err(Error::Refused(format!(
            "this model converts to opsets {lowest} to {NEWEST_OPSET}, not to {opset}"
        )));
    }
    let own_opset = model.opset();
    // What `canonicalize` left for the opset that the target had then.
    if own_opset != Some(opset) {
        legacy::replace(model, context)?;
    }
    let graph = &mut model.graph;
    lift_waiting(graph, &context.legality);
    let mut rules = vec![decompose::RULE, runtime_gaps::RULE];
    if pads_attention {
        rules.extend_from_slice(attention_empty::RULES);
    }
    let declines = engine::apply(graph, context, &rules, Need::Essential);
    // What was spelled out may have raised the opset.
    let opset = context.legality.opset();
    let mut legality = context.legality.clone();
    if legality.target().has_fallback {
        legality =
            legality.with_target(Target { missing: Vec::new(), ..legality.target().clone() });
        note_fallbacks(graph, context);
    }
    let mut failures = Vec::new();
    for node in graph.walk() {
        let lowered = match legacy::last_opset(&graph[node], own_opset) {
            Some(last) if last < opset => Err(format!(
                "it is not a standard operator, and has its meaning up to opset {last}"
            )),
            _ if legality.target().rejects_contrib(&graph[node]) => {
                Err("it is not a standard operator".into())
            }
            _ => lower::lower(graph, node, &legality),
        };
        match lowered {
            Ok(Some(draft)) => draft.apply(graph, node),
            Ok(None) => {}
            Err(reason) => {
                let more = declines
                    .get(&node)
                    .map(|(_, more)| format!(", and it cannot be spelled out: {more}"));
                failures.push(Diagnostic::at(graph, node, reason + &more.unwrap_or_default()));
            }
        }
        let domain = graph[node].op.domain();
        if domain == STANDARD || model.opsets.get(domain).is_none() {
            let version = graph[node].op.schema().map_or(1, |schema| schema.since);
            model.opsets.set(domain, if domain == STANDARD { opset } else { version });
        }
    }
    Diagnostics::check(failures).map_err(|nodes| Error::Inexpressible { opset, nodes })?;
    if let Some(old) = own_opset
        && old < opset
    {
        runtime_gaps::note_unloadable(graph, old, context);
    }
    // What computed the arguments that have become attributes.
    dead_code::remove_dead(graph);
    names::name_nodes(graph, false);
    names::name_blocks(graph);
    if model.opset().is_some() {
        model.opsets.set(STANDARD, opset);
    }
    if legality.target().contrib == Contrib::None {
        model.opsets.0.retain(|(domain, _)| domain != MICROSOFT);
    }
    model.info.ir_version = model.info.ir_version.max(ir_version::needed(model).0);
    context.findings.opset_raised_for = context.legality.raised_for().map(String::from);
    context.form = Form::Typed;
    Ok(())
}

fn note_fallbacks(graph: &Graph, context: &mut Context<'_>) {
    let gap = |node: NodeId| {
        let op = graph[node].kind();
        let dtype = graph[graph[node].input(op.data_input())?].ty.dtype()?;
        if context.legality.lacks(op, dtype) { Some(format!("{op} on {dtype}")) } else { None }
    };
    let gaps = graph.walk().into_iter().filter_map(gap).unique().join(", ");
    if !gaps.is_empty() {
        context
            .note(format!("the target has no kernel for these, which will run on the CPU: {gaps}"));
    }
}

/// A canonical model, made legal on the side.
pub fn legalized(mut model: Model, legality: &Legality) -> Result<Model, Error> {
    legalize_nodes(&mut model, &mut Context::with_legality(legality.clone()), true).map(|()| model)
}
