//! The commands that compile a model.

use std::fmt::{self, Formatter};

use graphlathe::inspect::{ByteCount, printable};
use graphlathe::ir::evaluate::Samples;
use graphlathe::rewrite::manager::{self, Dump};
use graphlathe::samples::{self, Batching};
use graphlathe::{Compiler, Error, Job, Outcome, Task};

use crate::args::{Common, DebugArgs, DumpStyle};
use crate::failure::Failure;
use crate::hints;
use crate::output::Output;
use crate::progress::Progress;

/// `job` need not name the model's file, which `args` do.
pub fn run(job: Job, args: &Common, out: &mut Output) -> Result<(), Failure> {
    let mut job = Job {
        output: Some(args.output.clone()),
        external_data: args.external_data,
        page: args.report.clone(),
        ..job
    };
    job.inputs.extend(args.calibration.clone());
    job.inputs.extend(args.runtime.files().map(Into::into));
    match compile(job, args) {
        Ok(outcome) => show(&outcome, args, out),
        Err(mut error) => {
            let failure = Failure::of_model(&args.input, &error);
            if let Error::Miss { rejected, .. } = &mut error
                && let Some(rejected) = rejected.take()
            {
                let (model, mut report) = *rejected;
                report.spell_remedies(hints::spell);
                // The miss is what the status must tell, even if nobody reads the report.
                let _ = show(&Outcome { model, source: None, report, output: None }, args, out);
            }
            Err(failure)
        }
    }
}

fn show(outcome: &Outcome, args: &Common, out: &mut Output) -> Result<(), Failure> {
    out.report(outcome, fmt::from_fn(|f| write_text(f, outcome, &args.debug)))
}

fn compile(job: Job, args: &Common) -> Result<Outcome, Error> {
    let mut progress = Progress::start(args.debug.dump.is_none());
    progress.show("read");
    let (model, source) = graphlathe::load(&args.input)?;
    let mut settings = args.settings.0.clone();
    if let Task::ApplyPlan(plan) = &job.task {
        settings.restore(plan)?;
    }
    let mut samples = None;
    if let Some(path) = &args.calibration {
        let shaped = settings.with_fixed_shapes(&model)?;
        samples = Some(samples::read(path, &shaped.graph, Batching::Short)?);
    }
    let runtime = args.runtime.runtime();
    let style = |style| match style {
        DumpStyle::Ir => manager::DumpStyle::Whole,
        DumpStyle::Diff => manager::DumpStyle::Diff,
    };
    let mut dump = args.debug.dump.map(|chosen| Dump::new(style(chosen), crate::failure::tell));

    let bar = progress.clone();
    let advance = move |step: &str, share: f64| bar.advance(step, share);
    let mut compiler = Compiler::new(&runtime);
    compiler.progress = &advance;
    compiler.settings = settings;
    compiler.samples = samples.as_ref().map(|samples| samples as &dyn Samples);
    compiler.hooks.push(&mut progress);
    compiler.hooks.extend(dump.as_mut().map(|dump| dump as &mut dyn manager::Hook));
    let mut outcome = compiler.perform(job, model, Some(&source))?;
    outcome.report.spell_remedies(hints::spell);
    // The process is about to end, and freeing a large graph piece by piece takes a while.
    std::mem::forget(std::mem::take(&mut outcome.model));
    Ok(outcome)
}

fn write_text(f: &mut Formatter<'_>, outcome: &Outcome, debug: &DebugArgs) -> fmt::Result {
    let report = &outcome.report;
    for line in &report.findings.trace {
        writeln!(f, "{}", printable(line))?;
    }
    if debug.explain {
        for layer in report.quantization.iter().flat_map(|quantization| &quantization.layers) {
            let error =
                layer.error.map(|error| format!(" (error {error:.1e})")).unwrap_or_default();
            let why = printable(&layer.why);
            writeln!(f, "{}  {} {:?}{error}: {why}", layer.form, layer.op, layer.node)?;
        }
    }
    if debug.explain
        && let Some(precision) = &report.precision
    {
        for decision in &precision.decisions {
            let chosen = decision.precision(precision.precision);
            writeln!(
                f,
                "{chosen}  {} {:?}: {}",
                decision.op,
                decision.node,
                printable(&decision.why)
            )?;
        }
    }
    if debug.timings {
        writeln!(f, "{:>9} {:>9} {:>9} {:>10}  pass", "ms", "rewrites", "nodes", "constants")?;
        for record in &report.passes {
            let constants = ByteCount(record.size.constant_bytes as u64);
            writeln!(
                f,
                "{:>9.1} {:>9} {:>9} {constants:>10}  {}",
                1e3 * record.seconds,
                record.rewrites,
                record.size.nodes,
                record.pass
            )?;
        }
    }
    write!(f, "{outcome}")
}
