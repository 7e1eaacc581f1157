//! The opset converter, and the only code that knows operator versions.
//!
//! `canonicalize` lifts every node to the newest version of its operator, so that rules see one
//! form. `legalize` spells out what the target lacks and lowers the rest to the target's versions.

mod batched_scan;
pub(crate) mod decompose;
mod draft;
mod legacy;
mod lift;
mod lower;
mod runtime_gaps;

use graphlathe_ir::dialect::{MICROSOFT, NEWEST_OPSET, STANDARD, Schema};
use graphlathe_ir::verify::{Diagnostic, Diagnostics};
use graphlathe_ir::{Graph, Model, Node, NodeId};
use itertools::Itertools;

use crate::context::Form;
use crate::fuse::attention_empty;
use crate::manager::{Options, PassInfo};
use crate::rewrite::{self, Need};
use crate::sanitize::{constants, dead_code, inline, ir_version, names, structure};
use crate::simplify::control_flow::drop_failing_blocks;
use crate::{Context, Contrib, Error, Target, shapes};

/// Operators meant other things before this opset, and ONNX Runtime does not run them.
const OLDEST: i64 = 7;
/// A model can be taken down to this opset; below it, only back to where it came from.
const LOWEST_DOWNGRADE: i64 = 11;

pub(crate) fn passes() -> Vec<PassInfo> {
    let convert = |options: &Options| {
        let opset = options.required("to")?;
        Ok(move |model: &mut Model, context: &mut Context<'_>| {
            context.target = context.target.clone().at_opset(opset);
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

pub(crate) fn canonicalize(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if context.form == Form::Canonical {
        lift_waiting(&mut model.graph, &context.target);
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
        } else if !(lift::can_wait(graph, node) && is_native(graph, node, &context.target)) {
            lift::lift(graph, node, &context.target);
        }
    }
    Diagnostics::check(too_old).map_err(|nodes| {
        Error::Refused(format!("only `convert` without --opset takes so old a model: {nodes}"))
    })?;
    if model.opset().is_some_and(|opset| opset < OLDEST && opset == context.target.opset) {
        context.target.opset = OLDEST;
    }
    drop_failing_blocks(&mut model.graph, context);
    limit_opset(model, &mut context.target);
    if had_legacy {
        // The runtime's own LayerNormalization stays fused if the opset can rise for it.
        model.graph.walk().into_iter().for_each(|node| context.target.admit(&model.graph, node));
    }
    context.form = Form::Canonical;
    Ok(())
}

/// Lifts the old versions that were left as they are for an opset which has risen since.
fn lift_waiting(graph: &mut Graph, target: &Target) {
    for node in graph.walk() {
        if lift::can_wait(graph, node) && !is_native(graph, node, target) {
            lift::lift(graph, node, target);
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
fn limit_opset(model: &Model, target: &mut Target) {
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
            target.max_opset = target.max_opset.min(last);
        }
    }
}

fn legalize(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    // The runtime's own attention operators take empty tensors.
    let spells_out_contrib =
        context.target.contrib == Contrib::None && model.opsets.get(MICROSOFT).is_some();
    let pads_attention = spells_out_contrib || attention_empty::is_wanted(context);
    legalize_nodes(model, context, pads_attention)
}

fn legalize_nodes(
    model: &mut Model,
    context: &mut Context<'_>,
    pads_attention: bool,
) -> Result<(), Error> {
    let opset = context.target.opset;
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
    lift_waiting(graph, &context.target);
    let mut rules = vec![decompose::RULE, runtime_gaps::RULE];
    if pads_attention {
        rules.extend_from_slice(attention_empty::RULES);
    }
    let declines = rewrite::apply(graph, context, &rules, Need::Essential);
    // What was spelled out may have raised the opset.
    let (opset, mut target) = (context.target.opset, context.target.clone());
    if target.has_fallback {
        target.missing.clear();
        note_fallbacks(graph, context);
    }
    let mut failures = Vec::new();
    for node in graph.walk() {
        let lowered = match legacy::last_opset(&graph[node], own_opset) {
            Some(last) if last < opset => Err(format!(
                "it is not a standard operator, and has its meaning up to opset {last}"
            )),
            _ if is_unwanted_contrib(&graph[node], &target) => {
                Err("it is not a standard operator".into())
            }
            _ => lower::lower(graph, node, &target),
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
    if target.contrib == Contrib::None {
        model.opsets.0.retain(|(domain, _)| domain != MICROSOFT);
    }
    model.info.ir_version = model.info.ir_version.max(ir_version::needed(model).0);
    context.findings.opset_raised_for.clone_from(&context.target.raised_for);
    context.form = Form::Typed;
    Ok(())
}

fn is_unwanted_contrib(node: &Node, target: &Target) -> bool {
    target.contrib == Contrib::None && node.op.domain() == MICROSOFT
}

fn note_fallbacks(graph: &Graph, context: &mut Context<'_>) {
    let gap = |node: NodeId| {
        let op = graph[node].kind();
        let dtype = graph[graph[node].input(decompose::data_input(op))?].ty.dtype()?;
        if context.target.lacks(op, dtype) { Some(format!("{op} on {dtype}")) } else { None }
    };
    let gaps = graph.walk().into_iter().filter_map(gap).unique().join(", ");
    if !gaps.is_empty() {
        context
            .note(format!("the target has no kernel for these, which will run on the CPU: {gaps}"));
    }
}

/// Whether the target has one node for a canonical node.
pub(crate) fn is_native(graph: &Graph, node: NodeId, target: &Target) -> bool {
    lower::lower(graph, node, target).is_ok()
}

/// A canonical model, made legal on the side.
pub(crate) fn legalized(mut model: Model, target: &Target) -> Result<Model, Error> {
    legalize_nodes(&mut model, &mut Context::new(target.clone()), true).map(|()| model)
}
