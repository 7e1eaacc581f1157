//! One run of a pipeline with its check, and a second if the first misses that check.

use super::Compiler;
use crate::Error;
use crate::report::{Report, Summary};
use graphlathe_check::{Checker, Tolerances};
use graphlathe_ir::{Model, Op};
use graphlathe_precision as precision;
use graphlathe_precision::{Conversion, LowPrecision, Plan, PrecisionOptions};
use graphlathe_rewrite::manager::{Hook, PassManager, PassRecord, Pipeline, Size, announce};
use graphlathe_rewrite::{Context, Note};
use std::time::Instant;

/// The relative L2 error that `verify` allows rewrites that keep the precision.
pub(crate) const EXACT_TOLERANCE: f64 = 1e-4;

/// Folding into half weights rounds them anew, so results that multiply in a half type get its tolerance.
pub(crate) fn same_precision_tolerances<'a>(
    results: impl IntoIterator<Item = &'a Model>,
) -> Tolerances {
    let mut types = Vec::new();
    for Model { graph, .. } in results {
        let products = graph.walk().into_iter().filter(|&node| {
            matches!(graph[node].op.id(), Op::Conv | Op::ConvTranspose | Op::Gemm | Op::MatMul)
        });
        types.extend(products.filter_map(|node| graph[graph[node].output(0)?].ty.dtype()));
    }
    let halves = [LowPrecision::Bf16, LowPrecision::Fp16];
    match halves.into_iter().find(|half| types.contains(&half.dtype())) {
        Some(half) => PrecisionOptions::new(half).tolerances(false),
        None => Tolerances::new(EXACT_TOLERANCE, &[]),
    }
}

/// One model, and what is to be done with it.
pub(super) struct Run<'a> {
    pub pipeline: Pipeline,
    pub precision: Option<PrecisionOptions>,
    pub plan: Option<&'a Plan>,
    pub checker: Option<Checker<'a>>,
}

const UNSTABLE: &str = "this model quantizes its activations at run time, where the smallest change can flip a \
    rounding and move the output by several percent; little of it can be converted, so convert its fp32 original";

impl Compiler<'_> {
    pub(super) fn run_and_repair(
        &mut self,
        model: Model,
        run: &mut Run<'_>,
    ) -> Result<(Model, Report), Error> {
        let generated = run.checker.as_ref().is_some_and(Checker::has_generated_inputs);
        let aim = run
            .precision
            .as_ref()
            .filter(|_| run.plan.is_none())
            .map(|options| options.precision.aim(generated));
        let spare = aim.map(|_| model.clone());
        let unstable = aim.is_some()
            && model
                .graph
                .walk()
                .iter()
                .any(|&node| model.graph[node].op.name().starts_with("DynamicQuantize"));
        let share = |(_, report): &(Model, Report)| {
            report.check.as_ref().map_or(0.0, |check| check.strain(aim.unwrap_or(1.0)))
        };
        let mut best = self.attempt(model, run, None)?;
        let mut advice = None;
        if let Some(model) = spare.filter(|_| Some(share(&best)) > aim) {
            let repaired = self.attempt(model, run, Some(share(&best)))?;
            match repaired.1.precision.as_ref().is_some_and(|report| report.gains_nothing()) {
                false if share(&repaired) < share(&best) => best = repaired,
                false => advice = Some("keeping more nodes in fp32 did not help"),
                true => {
                    advice = Some(
                        "to do better, every matrix product and convolution would have to stay fp32",
                    )
                }
            }
        }
        let advice = advice.into_iter().chain(unstable.then_some(UNSTABLE)).map(String::from);
        match best.1.check.take_if(|check| !check.passed()) {
            Some(check) => Err(Error::Miss { check: Box::new(check), advice: advice.collect() }),
            None => {
                best.1.findings.notes.extend(advice.map(Note::from));
                Ok(best)
            }
        }
    }

    fn attempt(
        &mut self,
        mut model: Model,
        run: &mut Run<'_>,
        repair: Option<f64>,
    ) -> Result<(Model, Report), Error> {
        let settings = &self.settings;
        let mut target = settings.target_for(&model);
        if run.precision.is_some() {
            // A fused norm shows that its input's scale does not matter, and is spelled out again around fp32 statistics.
            target.spelled_out.push(Op::RMSNormalization);
        }
        let mut context = Context::new(target, &model);
        context.rewrites_left = settings.stop_after;
        context.skip = &settings.skip;
        context.trace = settings.trace;
        let conversion = run.precision.clone().map(|options| Conversion {
            checker: run.checker.as_mut().into(),
            rules: &self.precision_rules,
            plan: run.plan,
            repair,
            ..Conversion::new(options)
        });
        let before = Summary::of(&model);
        let mut manager = PassManager::new(&self.registry);
        manager.verify_each = settings.verify_each;
        manager.hooks = self.hooks.iter_mut().map(|hook| &mut **hook as &mut dyn Hook).collect();
        if let Some(conversion) = &conversion {
            manager.bind(precision::PASS, conversion);
        }
        manager.run(&run.pipeline, &mut model, &mut context)?;
        let mut passes = manager.records;

        let plan_was_fitted = conversion.as_ref().is_some_and(|done| done.plan_was_fitted.get());
        let mut precision = conversion.and_then(|done| done.report.into_inner());
        if let Some(precision) = &mut precision {
            precision.count_casts(&model.graph);
        }
        let mut check = None;
        if let Some(checker) = &mut run.checker {
            announce(&mut self.hooks, "check", &model)?;
            let start = Instant::now();
            checker.vary_padding(&context.findings.branching_masks)?;
            let tolerances = match &run.precision {
                Some(options) => options.tolerances(checker.has_generated_inputs()),
                None => same_precision_tolerances([&model]),
            };
            check = Some(checker.compare(&model, &tolerances)?);
            let seconds = start.elapsed().as_secs_f64();
            passes.push(PassRecord {
                pass: "check".into(),
                seconds,
                rewrites: 0,
                size: Size::of(&model),
            });
        }
        let (pipeline, after) = (run.pipeline.to_string(), Summary::of(&model));
        Ok((
            model,
            Report {
                pipeline,
                before,
                after,
                passes,
                findings: context.findings,
                plan_was_fitted,
                precision,
                check,
                plan_is_unedited: None,
                lowering: None,
                rewrites_left: context.rewrites_left,
                spelling: None,
            },
        ))
    }
}
