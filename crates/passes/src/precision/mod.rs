//! Mixed precision: moves as much of an fp32 model to fp16 or bf16 as is safe.
//!
//! 1. [`ranges`] measures how large each value gets, and bounds those that it cannot measure.
//! 2. [`masks`] respells added attention masks, so that they survive a narrow type.
//! 3. [`classify`] pins nodes to fp32 or to the low type, each for a reason; [`hazards`] supplies
//!    the reasons that sample data would not show.
//! 4. [`placement`] decides the rest by a minimum cut, so that the fewest bytes are moved.
//! 5. [`apply`] retypes values and inserts casts.

mod apply;
mod classify;
mod flow;
mod hazards;
mod masks;
mod max_flow;
mod options;
mod placement;
mod ranges;
mod report;

use graphlathe_ir::{Graph, Model};

use crate::manager::{Pass, PassInfo};
use crate::{Context, Error};
use flow::Flow;
pub use options::{LowPrecision, NodeFacts, PrecisionOptions, PrecisionRule, Selector, Verdict};
use ranges::Ranges;
pub use report::{Decision, PrecisionReport, Reason};

/// The name of the pass.
pub const PASS: &str = "mixed-precision";

pub(crate) fn passes() -> Vec<PassInfo> {
    let summary =
        "Converts to fp16 or bf16 where that is safe. Needs sample inputs; the result is checked.";
    let info =
        PassInfo::with_options(PASS, summary, PrecisionOptions::parse).canonical().essential();
    vec![options::DESCRIPTIONS.iter().fold(info, |info, (name, help)| info.option(name, help))]
}

impl Pass for PrecisionOptions {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        let low = self.precision.dtype();
        self.check_selectors(&model.graph)?;
        raise_opset(&model.graph, self, context);
        let target = context.target.clone();
        let checker = context.checker.as_mut().ok_or_else(|| {
            Error::Refused(
                "a change of precision is checked on sample inputs; give them with --calibration"
                    .into(),
            )
        })?;
        let unchecked = if checker.is_partial()? {
            crate::check::behind_custom_operators(&model.graph)
        } else {
            Vec::new()
        };
        let mut ranges = Ranges::measure(model, checker, &target)?;
        let graph = &mut model.graph;
        if self.precision == LowPrecision::Fp16 {
            masks::select_instead_of_adding(graph, &mut ranges, self, context);
        }
        let flow = Flow::new(graph, &context.target, low);
        let pins =
            classify::classify(graph, &flow, &ranges, &unchecked, self, &context.precision_rules);
        let is_low = placement::place(graph, &flow, &pins);
        let mut report = PrecisionReport::new(graph, &flow, pins, &is_low, self);
        report.casts = apply::apply(graph, &flow, &ranges, &is_low, low);
        context.count(PASS, report.low_nodes);
        context.findings.precision = Some(report);
        Ok(())
    }
}

/// Raises the opset as far as the operators that do the real work need for the low type.
fn raise_opset(graph: &Graph, options: &PrecisionOptions, context: &mut Context<'_>) {
    for node in graph.walk() {
        let is_f32 = graph[node]
            .results()
            .any(|value| graph[value].ty.dtype() == Some(graphlathe_ir::DType::F32));
        if is_f32
            && flow::is_heavy(graph, node)
            && !options.keep.iter().any(|selector| selector.matches(graph, node))
        {
            context.target.raise_for(graph[node].kind(), options.precision.dtype());
        }
    }
}
