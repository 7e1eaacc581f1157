//! The commands that write a model.

use std::io::Write;
use std::path::PathBuf;

use graphlathe::ir::evaluate::Samples;
use graphlathe::passes::manager::{self, Dump, Pipeline};
use graphlathe::passes::precision::Plan;
use graphlathe::runtime::read_samples;
use graphlathe::{
    ByteCount, Compiler, Destination, Error, PrecisionOptions, Report, Saved, passes,
};

use crate::args::{Common, DebugArgs, DumpStyle};
use crate::failure::Failure;
use crate::progress::Progress;

pub enum Job {
    /// With where to save the plan.
    Optimize(Option<PrecisionOptions>, Option<PathBuf>),
    Plan(Plan),
    Convert,
    Transform(Pipeline),
}

#[derive(serde::Serialize)]
struct Outcome {
    #[serde(flatten)]
    report: Report,
    output: Saved,
}

pub fn run(job: Job, args: &Common, json: bool, out: &mut impl Write) -> Result<(), Failure> {
    let outcome = compile(job, args).map_err(|error| match error {
        Error::Compile(miss @ passes::Error::Miss { .. }) => {
            Failure::Refused(format!("{}: {miss}\nNothing was written.", args.input.display()))
        }
        _ => Failure::about(&args.input)(error),
    })?;
    if json {
        crate::write_json(out, &outcome)
    } else {
        Ok(write_text(&outcome, &args.debug, out)?)
    }
}

fn compile(job: Job, args: &Common) -> Result<Outcome, Error> {
    let progress = Progress::start(args.debug.dump.is_none());
    progress.show("reading");
    let (model, source) = graphlathe::load(&args.input)?;
    let destination =
        Destination::new(&args.output)?.external_data(args.external_data).sparing(&source)?;
    let mut settings = args.settings();
    if let Job::Plan(plan) = &job {
        settings.restore(plan)?;
    }
    let read = |path: &PathBuf| -> Result<_, Error> {
        let fixed = Compiler::with_fixed_shapes(&settings, &model)?;
        Ok(read_samples(path, &fixed.as_ref().unwrap_or(&model).graph)?)
    };
    let samples = args.calibration.as_ref().map(read).transpose()?;
    let runtime = args.runtime.runtime();
    let style = |style| {
        if let DumpStyle::Ir = style { manager::DumpStyle::Whole } else { manager::DumpStyle::Diff }
    };
    let (mut shown, mut dump) =
        (progress.clone(), args.debug.dump.map(|chosen| Dump::new(style(chosen), crate::tell)));

    let mut compiler = Compiler::new(&runtime);
    (compiler.settings, compiler.samples) =
        (settings, samples.as_ref().map(|samples| samples as &dyn Samples));
    compiler.hooks.push(&mut shown);
    compiler.hooks.extend(dump.as_mut().map(|dump| dump as &mut dyn manager::Hook));
    let planned = if let Job::Optimize(_, Some(path)) = &job {
        Some((model.clone(), path.clone()))
    } else {
        None
    };
    let (model, report) = match job {
        Job::Optimize(precision, _) => compiler.optimize(model, precision.as_ref()),
        Job::Plan(plan) => compiler.apply_plan(model, &plan),
        Job::Convert => compiler.convert(model),
        Job::Transform(pipeline) => compiler.transform(model, pipeline),
    }?;
    progress.show("writing");
    let stage = |(original, path): &(_, PathBuf)| {
        destination.check_companion(path, &source).map(|()| compiler.plan(original, &report))
    };
    let plan = planned.as_ref().map(stage).transpose()?.flatten();
    let plan = plan
        .zip(planned.as_ref())
        .map(|(plan, (_, path))| graphlathe::stage_plan(&plan, path))
        .transpose()?;
    let output = destination.save(&model)?;
    plan.map(graphlathe::StagedPlan::commit).transpose()?;
    // The process is about to end, and freeing a large graph piece by piece takes a while.
    std::mem::forget(model);
    Ok(Outcome { report, output })
}

fn write_text(
    Outcome { report, output }: &Outcome,
    debug: &DebugArgs,
    out: &mut impl Write,
) -> std::io::Result<()> {
    report.findings.trace.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    if let Some(precision) = report.findings.precision.as_ref().filter(|_| debug.explain) {
        for decision in &precision.decisions {
            let chosen = if decision.low { precision.precision.to_string() } else { "fp32".into() };
            writeln!(out, "{chosen}  {} {:?}: {}", decision.op, decision.node, decision.why)?;
        }
    }
    if debug.timings {
        writeln!(out, "{:>9} {:>9} {:>9} {:>10}  pass", "ms", "rewrites", "nodes", "constants")?;
        for record in &report.passes {
            let constants = ByteCount(record.size.constant_bytes as u64);
            writeln!(
                out,
                "{:>9.1} {:>9} {:>9} {constants:>10}  {}",
                1e3 * record.seconds,
                record.rewrites,
                record.size.nodes,
                record.pass
            )?;
        }
    }
    let data = if output.external_data { " and its data file" } else { "" };
    write!(out, "{report}")?;
    output.notes.iter().try_for_each(|note| writeln!(out, "note       {note}"))?;
    writeln!(out, "wrote      {}{data} ({})", output.path.display(), ByteCount(output.bytes))
}
