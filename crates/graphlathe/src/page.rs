//! The HTML page on a run.

use std::path::Path;

use graphlathe_inspect::html::{Page, Quantization};
use graphlathe_inspect::sbs::Criterion;
use graphlathe_ir::Model;
use itertools::Itertools;

use crate::compiler::Compiler;
use crate::inspect::{SbsOptions, side_by_side};
use crate::report::Report;

/// From the names of the files, as far as the job has any.
pub(crate) fn title(input: Option<&Path>, output: Option<&Path>) -> String {
    let names = [input, output].into_iter().flatten().filter_map(Path::file_name);
    let title = names.map(|name| name.to_string_lossy()).join(" → ");
    if title.is_empty() { "graphlathe report".into() } else { title }
}

/// Runs the original and the result side by side, for the page's plots.
pub(crate) fn of_run(
    compiler: &Compiler<'_>,
    title: String,
    [original, result]: [&Model; 2],
    report: &Report,
) -> String {
    let tolerance = report.check.as_ref().and_then(|check| Some(check.worst()?.tolerance));
    let options =
        SbsOptions { criterion: tolerance.map(Criterion::Tolerance), ..SbsOptions::default() };
    let mut comparison =
        side_by_side(compiler.evaluator, (original, result), compiler.samples, &options);

    let mut summary = report.lines();
    let mut verdict = match &report.check {
        Some(check) if !check.passed() => {
            (format!("No model was written, since {}.", check.describe_misses()), false)
        }
        Some(check) => (format!("The result passed its check: {}.", check.summary()), true),
        None => ("The result passed the verifier.".into(), true),
    };
    match &mut comparison {
        Ok(run) => match &run.report.culprit {
            Some(culprit) if report.check.is_none() && !run.report.outputs_agree => {
                verdict = (format!("In the run for this page, the two part at {culprit}."), false);
            }
            _ if !verdict.1 => {}
            _ => run.report.culprit = None,
        },
        Err(error) => {
            let why = format!("the models could not be run side by side: {error}");
            summary.push(("note".into(), format!("there are no plots, since {why}")));
        }
    }
    // With a limit on the size instead, the tolerance is one that any result meets.
    let limit = tolerance.filter(|&tolerance| tolerance < 1.0);
    let page = Page {
        title,
        verdict,
        summary,
        models: [("before", original), ("after", result)],
        comparison: comparison.as_ref().ok(),
        precision: report.precision.as_ref(),
        quantization: report
            .quantization
            .as_ref()
            .map(|report| Quantization { report, tolerance: limit }),
    };
    page.to_string()
}
