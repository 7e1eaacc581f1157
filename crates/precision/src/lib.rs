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
mod error;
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

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use graphlathe_check::{Checker, behind_custom_operators};
use graphlathe_ir::{DType, Graph, Model, Op};
use graphlathe_passes::opset;
use graphlathe_passes::sanitize::names;
use graphlathe_rewrite::engine::{self, Need};
use graphlathe_rewrite::manager::{Options, Pass, PassInfo};
use graphlathe_rewrite::{Context, Error};

use classify::Pin;
pub use error::Error as PrecisionError;
pub use fingerprint::fingerprint;
use flow::Flow;
pub use options::{LowPrecision, PrecisionOptions};
pub use plan::{Plan, PlannedNode};
use ranges::Ranges;
pub use report::{Decision, PrecisionReport, Reason};
pub use selector::{CustomPrecision, NodeFacts, PrecisionRule, Selector, Verdict};

/// The name of the pass.
pub const PASS: &str = "mixed-precision";

/// The pass as a registry holds it. It needs a [`Conversion`] bound in its place.
pub fn passes() -> Vec<PassInfo> {
    let summary =
        "Converts to fp16 or bf16 where that is safe; the result is checked on sample inputs.";
    let build = |options: &Options| PrecisionOptions::parse(options).map(Conversion::new);
    let info = PassInfo::with_options(PASS, summary, build).canonical().essential();
    vec![info.options_of::<PrecisionOptions>()]
}

/// One run of the pass, with what a pipeline's text cannot give it.
pub struct Conversion<'a, 'c> {
    /// What to convert to, and how.
    pub options: PrecisionOptions,
    /// Runs the model for measurements.
    pub checker: RefCell<Option<&'a mut Checker<'c>>>,
    /// A caller's own rules. They come before the built-in ones.
    pub rules: &'a [Arc<dyn PrecisionRule>],
    /// Takes the place of calibration and of the rules.
    pub plan: Option<&'a Plan>,
    /// The share of the tolerance that an earlier run's result used, if that is to be repaired.
    pub repair: Option<f64>,
    /// Set by the run.
    pub report: RefCell<Option<PrecisionReport>>,
    /// Whether the plan was made under rules that gave other nodes, and had to be fitted to these.
    pub plan_was_fitted: Cell<bool>,
}

impl Conversion<'_, '_> {
    /// A conversion with no checker, rules or plan.
    pub fn new(options: PrecisionOptions) -> Self {
        Conversion {
            options,
            checker: RefCell::default(),
            rules: &[],
            plan: None,
            repair: None,
            report: RefCell::default(),
            plan_was_fitted: Cell::default(),
        }
    }
}

impl Pass for Conversion<'_, '_> {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        let mut checker = self.checker.borrow_mut();
        // Reports and plans refer to nodes and values by name.
        names::run(model, context)?;
        selector::check_all_match(&model.graph, &self.options, context)?;
        selector::type_custom_results(&mut model.graph, &self.options);
        raise_opset(&model.graph, &self.options, context);
        context.legality.raise_for(Op::Cast, self.options.precision.dtype());
        if !context.legality.allows(Op::Cast, self.options.precision.dtype()) {
            return Err(Error::Refused(format!(
                "opset {} has no {}; give a higher --opset",
                context.legality.opset(),
                self.options.precision
            )));
        }
        if !context.legality.target().missing.is_empty() {
            engine::apply(
                &mut model.graph,
                context,
                &[graphlathe_passes::decompose::MISSING],
                Need::Essential,
            );
            names::run(model, context)?;
        }
        let (mut ranges, mut options, mut unchecked) =
            (Ranges::of_weights(&model.graph), self.options.clone(), Vec::new());
        match (self.plan, &mut *checker) {
            (Some(plan), _) => plan.restore(&model.graph, &mut ranges, &mut options),
            (None, Some(checker)) => {
                if checker.is_partial()? {
                    unchecked = behind_custom_operators(&model.graph);
                }
                ranges.measure(model, checker, &context.legality)?;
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

        let flow = Flow::new(graph, &context.legality, &options);
        let mut pins = match self.plan {
            Some(plan) => plan.pins(graph, &flow, &self.plan_was_fitted, context)?,
            None => classify::classify(graph, &flow, &ranges, &unchecked, &options, self.rules),
        };
        if let (Some(missed), Some(checker)) = (self.repair, &mut *checker) {
            pins = repair_pins(model, (&flow, &ranges), pins, missed, &options, checker, context)?;
        }
        let graph = &mut model.graph;
        let is_low = placement::place(graph, &flow, &pins);
        let mut report = PrecisionReport::new(graph, &flow, pins, &is_low, &options, peaks);
        apply::apply(graph, &flow, &ranges, &is_low, &options);
        report.count_casts(graph);
        context.keep_wide_above(options.weight_bytes_max);
        context.count(PASS, report.low_nodes);
        self.report.replace(Some(report));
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
            context.legality.raise_for(graph[node].kind(), options.precision.dtype());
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
    checker: &mut Checker<'_>,
    context: &mut Context<'_>,
) -> Result<Vec<Option<Pin>>, Error> {
    let target = &context.legality;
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
            Err(graphlathe_check::Error::Evaluation { .. }) => Ok(f64::INFINITY),
            measured => Ok(measured?.strain(aim)),
        }
    };
    let repaired = repair::repair(&model.graph, flow, &pins, missed, aim, &mut trial)?;
    context.note(format!("the first result had {:.1} times the error aimed for, and {runs} more runs found the nodes to keep in fp32", (missed / aim).min(1e4)));
    Ok(repaired)
}
