//! The steps of the pass, in order.

use std::sync::Arc;

use graphlathe_check::{Checker, behind_custom_operators};
use graphlathe_ir::{Model, NodeId};
use graphlathe_passes::sanitize::names;
use graphlathe_rewrite::{Context, Error, Legality};

use crate::apply::apply;
use crate::candidates::LowOrFp32;
use crate::classify::Classifier;
use crate::error::Error as PrecisionError;
use crate::flow::Flow;
use crate::limits::CalibratedOptions;
use crate::options::{LowPrecision, PrecisionOptions};
use crate::placement::place;
use crate::plan::Plan;
use crate::prepare::prepare;
use crate::ranges::Ranges;
use crate::report::PrecisionReport;
use crate::rule::PrecisionRule;
use crate::{PASS, interface, masks, plan_pins, rescale};

/// What the pass needs and a pipeline's text cannot give it. A checker or a plan is required.
#[derive(Default)]
pub struct Resources<'a, 'c> {
    /// Runs the model for measurements.
    pub checker: Option<&'a mut Checker<'c>>,
    /// A caller's own rules. They come before the built-in ones.
    pub rules: &'a [Arc<dyn PrecisionRule>],
    /// Takes the place of calibration and of the rules.
    pub plan: Option<&'a Plan>,
    /// The error that the conversion is known to have without a search, as a share of the
    /// tolerance. If it is given, the pass searches for more nodes to keep in fp32.
    pub error_to_repair: Option<f64>,
}

/// What one call of the pass did.
pub struct Converted {
    /// Which precision each node got, and why.
    pub report: PrecisionReport,
    /// Whether the plan was made under rules that gave other nodes, and had to be fitted to these.
    pub plan_was_fitted: bool,
}

/// What the samples or a plan say about a model.
struct Calibration {
    ranges: Ranges,
    /// The nodes that custom operators keep from being run.
    unchecked: Vec<NodeId>,
    /// Whether the samples were made up.
    generated_inputs: bool,
}

/// Converts the main graph of `model`, which is in canonical form.
pub(crate) fn convert(
    model: &mut Model,
    context: &mut Context<'_>,
    options: &PrecisionOptions,
    resources: &mut Resources<'_, '_>,
) -> Result<Converted, Error> {
    prepare(model, options, context)?;

    let Calibration { mut ranges, unchecked, generated_inputs } =
        calibrate(model, &context.legality, resources)?;
    let options = &CalibratedOptions { options: options.clone(), generated_inputs };
    let peaks = ranges.measurements(&model.graph);
    ranges.bound_the_rest(&model.graph);

    if options.precision == LowPrecision::Fp16 {
        masks::fit_to_fp16(&mut model.graph, &mut ranges, options, context);
        rescale::shrink_streams(&mut model.graph, &mut ranges, options, context);
    }
    interface::narrow(&mut model.graph, &mut ranges, options)?;
    names::name_nodes(&mut model.graph, true);

    let graph = &model.graph;
    let flow = &Flow::new(graph, &context.legality, options);
    let ranges = &ranges;
    let mut plan_was_fitted = false;
    let mut pins = match resources.plan {
        Some(plan) => {
            let planned = plan_pins::read(plan, graph, flow, context)?;
            plan_was_fitted = planned.was_fitted;
            planned.pins
        }
        None => {
            Classifier { graph, ranges, options, rules: resources.rules }.pins(flow, &unchecked)
        }
    };
    if let Some(error) = resources.error_to_repair
        && let Some(checker) = &mut resources.checker
    {
        pins =
            LowOrFp32::new(model, flow, ranges, options, pins).search(error, checker, context)?;
    }
    let forms = place(graph, flow, &pins);

    let mut report = PrecisionReport::new(graph, flow, &pins, &forms, options, peaks);
    apply(&mut model.graph, flow, ranges, &forms, options);
    report.count_casts(&model.graph);
    context.keep_wide_above(options.weight_bytes_max);
    context.count(PASS, report.low_nodes);
    Ok(Converted { report, plan_was_fitted })
}

/// Takes the ranges of values from the plan if there is one, and else measures them.
fn calibrate(
    model: &Model,
    legality: &Legality,
    resources: &mut Resources<'_, '_>,
) -> Result<Calibration, Error> {
    let graph = &model.graph;
    let mut ranges = Ranges::of_weights(graph);
    if let Some(plan) = resources.plan {
        ranges.restore(graph, &plan.peaks);
        let generated_inputs = plan.generated_inputs;
        return Ok(Calibration { ranges, unchecked: Vec::new(), generated_inputs });
    }
    let Some(checker) = &mut resources.checker else {
        return Err(PrecisionError::NeedsSamples.into());
    };
    let unchecked = if checker.is_partial()? { behind_custom_operators(graph) } else { Vec::new() };
    ranges.measure(model, checker, legality)?;
    Ok(Calibration { ranges, unchecked, generated_inputs: checker.has_generated_inputs() })
}
