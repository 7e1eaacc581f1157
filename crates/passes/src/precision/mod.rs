//! Mixed precision: moves as much of an fp32 model to fp16 or bf16 as is safe.
//!
//! 1. `ranges` measures how large each value gets, and bounds those that it cannot measure.
//! 2. `masks` and `rescale` respell, exactly, what would not fit the low type.
//! 3. `classify` pins nodes to fp32 or to the low type, each for a reason; `hazards` supplies
//!    the reasons that sample data would not show.
//! 4. `placement` decides the rest by a minimum cut, so that the fewest bytes are moved.
//! 5. If a first result has missed its check, `repair` finds the nodes to widen.
//! 6. `apply` retypes values and inserts casts.

mod apply;
mod classify;
mod fingerprint;
mod flow;
mod hazards;
mod interface;
mod masks;
mod max_flow;
mod options;
mod placement;
mod plan;
mod ranges;
mod repair;
mod report;
mod rescale;
mod selector;
mod work;

use graphlathe_ir::{DType, Graph, Model};

use crate::check::behind_custom_operators;
use crate::manager::{Pass, PassInfo};
use crate::rewrite::{self, Need};
use crate::sanitize::names;
use crate::{Context, Error, opset};
use classify::Pin;
pub use fingerprint::fingerprint;
use flow::Flow;
pub use options::{LowPrecision, PrecisionOptions};
pub use plan::{Plan, PlannedNode};
use ranges::Ranges;
pub use report::{Decision, PrecisionReport, Reason};
pub use selector::{CustomPrecision, NodeFacts, PrecisionRule, Selector, Verdict};

/// The name of the pass.
pub const PASS: &str = "mixed-precision";

pub(crate) fn passes() -> Vec<PassInfo> {
    let summary =
        "Converts to fp16 or bf16 where that is safe; the result is checked on sample inputs.";
    let info =
        PassInfo::with_options(PASS, summary, PrecisionOptions::parse).canonical().essential();
    vec![options::DESCRIPTIONS.iter().fold(info, |info, (name, help)| info.option(name, help))]
}

impl Pass for PrecisionOptions {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        // Reports and plans refer to nodes and values by name.
        names::run(model, context)?;
        selector::check_all_match(&model.graph, self, context)?;
        selector::type_custom_results(&mut model.graph, self);
        raise_opset(&model.graph, self, context);
        context.target.raise_for("Cast", self.precision.dtype());
        if !context.target.allows("Cast", self.precision.dtype()) {
            return Err(Error::Refused(format!(
                "opset {} has no {}; give a higher --opset",
                context.target.opset, self.precision
            )));
        }
        if !context.target.missing.is_empty() {
            rewrite::apply(
                &mut model.graph,
                context,
                &[opset::decompose::MISSING],
                Need::Essential,
            );
            names::run(model, context)?;
        }
        let (mut ranges, mut options, mut unchecked) =
            (Ranges::of_weights(&model.graph), self.clone(), Vec::new());
        match (context.plan, &mut context.checker) {
            (Some(plan), _) => plan.restore(&model.graph, &mut ranges, &mut options),
            (None, Some(checker)) => {
                if checker.is_partial()? {
                    unchecked = behind_custom_operators(&model.graph);
                }
                ranges.measure(model, checker, &context.target)?;
                options.distrusts_samples = checker.has_generated_inputs();
            }
            (None, None) => {
                return Err(Error::Refused(format!("{PASS} needs sample inputs or a plan")));
            }
        }
        let graph = &mut model.graph;
        let peaks = ranges.measurements(graph);
        ranges.bound_the_rest(graph);
        if options.precision == LowPrecision::Fp16 {
            masks::select_instead_of_adding(graph, &mut ranges, &options, context);
            rescale::shrink_streams(graph, &mut ranges, &options, context);
        }
        interface::narrow(graph, &mut ranges, &options)?;
        names::name_nodes(graph, true);

        let flow = Flow::new(graph, &context.target, &options);
        let mut pins = match context.plan {
            Some(plan) => plan.pins(graph, &flow, context)?,
            None => classify::classify(
                graph,
                &flow,
                &ranges,
                &unchecked,
                &options,
                &context.precision_rules,
            ),
        };
        if let Some(missed) = context.repair {
            pins = repair_pins(model, (&flow, &ranges), pins, missed, &options, context)?;
        }
        let graph = &mut model.graph;
        let is_low = placement::place(graph, &flow, &pins);
        let mut report = PrecisionReport::new(graph, &flow, pins, &is_low, &options, peaks);
        apply::apply(graph, &flow, &ranges, &is_low, &options);
        report.count_casts(graph);
        context.target.max_narrowed_bytes = options.weight_bytes_max;
        context.count(PASS, report.low_nodes);
        context.findings.precision = Some(report);
        Ok(())
    }
}

/// Raises the opset as far as the operators that do the real work need for the low type.
fn raise_opset(graph: &Graph, options: &PrecisionOptions, context: &mut Context<'_>) {
    for node in graph.walk() {
        let is_f32 = graph[node].results().any(|value| graph[value].ty.dtype() == Some(DType::F32));
        if is_f32
            && work::is_heavy(graph, node)
            && !options.keep.iter().any(|selector| selector.matches(graph, node))
        {
            context.target.raise_for(graph[node].kind(), options.precision.dtype());
        }
    }
}

/// `missed` is the share of the tolerance that the result of `pins` has used.
fn repair_pins(
    model: &Model,
    (flow, ranges): (&Flow, &Ranges),
    pins: Vec<Option<Pin>>,
    missed: f64,
    options: &PrecisionOptions,
    context: &mut Context<'_>,
) -> Result<Vec<Option<Pin>>, Error> {
    let (Some(checker), target) = (&mut context.checker, &context.target) else { return Ok(pins) };
    let generated = checker.has_generated_inputs();
    let (aim, tolerances) = (options.precision.aim(generated), options.tolerances(generated));
    let mut runs = 0;
    let mut trial = |pins: &[Option<Pin>]| {
        let mut candidate = model.clone();
        apply::apply(
            &mut candidate.graph,
            flow,
            ranges,
            &placement::place(&model.graph, flow, pins),
            options,
        );
        runs += 1;
        match checker.measure(&opset::legalized(candidate, target)?, &tolerances) {
            Err(Error::Evaluation { .. }) => Ok(f64::INFINITY),
            measured => Ok(measured?.strain(aim)),
        }
    };
    let repaired = repair::repair(&model.graph, flow, &pins, missed, aim, &mut trial)?;
    context.note(format!("the first result had {:.1} times the error aimed for, and {runs} more runs found the nodes to keep in fp32", (missed / aim).min(1e4)));
    Ok(repaired)
}
