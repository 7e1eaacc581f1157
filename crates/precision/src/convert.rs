//! The steps of the pass, in order.

use graphlathe_ir::Model;
use graphlathe_passes::opset;
use graphlathe_passes::sanitize::names;
use graphlathe_rewrite::{Context, Error, Legality};

use crate::apply::apply;
use crate::candidates::{OpenUnits, Repairs};
use crate::classify::Classifier;
use crate::error::Error as PrecisionError;
use crate::flow::Flow;
use crate::limits::CalibratedOptions;
use crate::options::PrecisionOptions;
use crate::placement::place;
use crate::precision::LowPrecision;
use crate::prepare::prepare;
use crate::ranges::Ranges;
use crate::report::PrecisionReport;
use crate::resources::{Resources, Retry};
use crate::unchecked::Unchecked;
use crate::weights::{self, MIN_STORED_ELEMENTS};
use crate::{PASS, interface, masks, plan_pins, rescale};

/// What one call of the pass did.
pub struct Converted {
    /// Which precision each node got, and why.
    pub report: PrecisionReport,
    /// Whether the plan was made under rules that gave other nodes, and had to be fitted to these.
    pub plan_was_fitted: bool,
    /// What searches have decided, for a further one.
    pub repairs: Repairs,
}

/// What the samples or a plan say about a model.
struct Calibration {
    ranges: Ranges,
    unchecked: Unchecked,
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

    let arithmetic = &context.legality.target().arithmetic.clone();
    if options.precision == LowPrecision::Fp16 && !arithmetic.only_stores_halves {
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
        None => Classifier { graph, ranges, options, arithmetic, rules: resources.rules }
            .pins(flow, &unchecked),
    };
    let mut repairs = Repairs::default();
    if let (Some(retry), Some(checker)) = (resources.retry, &mut resources.checker) {
        checker.replace_unstable_original(|| {
            Ok(opset::legalized(model.clone(), &context.legality)?)
        })?;
        if let Retry::Search(earlier) = retry {
            repairs = earlier.clone();
            repairs.pin(graph, flow, &mut pins);
        }
        let choices = OpenUnits::new(model, flow, ranges, options, &pins);
        repairs.extend(match retry {
            Retry::Search(_) => {
                let own = || options.tolerances(generated_inputs);
                let tolerances = resources.tolerances.clone().unwrap_or_else(own);
                choices.search(checker, &context.legality, &tolerances, &repairs)?
            }
            Retry::Fp32 => choices.all_fp32(),
        });
        repairs.pin(graph, flow, &mut pins);
    }
    let mut forms = place(graph, flow, &pins);
    weights::store_unpinned(graph, flow, ranges, options, &pins, &mut forms);

    let mut report = PrecisionReport::new(graph, flow, &pins, &forms, options, peaks);
    report.only_stores = arithmetic.only_stores_halves;
    apply(&mut model.graph, flow, ranges, &forms, options);
    report.count_casts(&model.graph);
    context.settle_weight_types(options.weight_bytes_max, MIN_STORED_ELEMENTS);
    context.count(PASS, report.low_nodes);
    Ok(Converted { report, plan_was_fitted, repairs })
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
        // The plan's own peaks decide. This only derives the inputs for the check.
        if let Some(checker) = &mut resources.checker
            && plan.has_envelope()
        {
            Ranges::of_weights(graph).measure(model, checker, legality)?;
        }
        let generated_inputs = plan.generated_inputs;
        return Ok(Calibration { ranges, unchecked: Unchecked::default(), generated_inputs });
    }
    let Some(checker) = &mut resources.checker else {
        return Err(PrecisionError::NeedsSamples(PASS).into());
    };
    let calibration = ranges.measure(model, checker, legality)?;
    let unchecked = Unchecked::new(graph, &calibration, checker.is_partial()?);
    Ok(Calibration { ranges, unchecked, generated_inputs: checker.has_generated_inputs() })
}
