//! The commands that hold one model against another.

use std::fmt::from_fn;
use std::path::PathBuf;

use graphlathe::ReportFile;
use graphlathe::check::Tolerance;
use graphlathe::inspect::diff::Diff;
use graphlathe::inspect::sbs::{Choice, Criterion};
use graphlathe::inspect::table::Table;
use graphlathe::inspect::{self, CaseFiles, CaseFolder, Pair, Pattern, SbsOptions, with_types};
use itertools::Itertools;

use crate::args::RuntimeArgs;
use crate::failure::Failure;
use crate::output::{Output, TableArgs};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct ValidateArgs {
    /// The reference: a model, or an .npz of expected outputs. Or, alone, a folder that sbs --replay wrote
    reference: PathBuf,
    /// The model that is held against it
    candidate: Option<PathBuf>,
    /// Sample inputs, as for --calibration; without them, inputs are generated
    #[arg(long, value_name = "DATA", requires = "candidate")]
    inputs: Option<PathBuf>,
    /// The largest error of any output, PATTERN=X of some, or PATTERN=ignore [default: 1e-4; 0.01 with fp16; 0.05 with bf16, int8 or fp8; 0.25 with int4]
    #[arg(long, value_name = "X")]
    tolerance: Vec<Tolerance>,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

#[derive(clap::Args)]
pub struct SbsArgs {
    /// The reference: a model, or an .npz of recorded values
    a: PathBuf,
    /// The model that is held against it
    b: PathBuf,
    /// Sample inputs, as for --calibration; without them, inputs are generated
    #[arg(long, value_name = "DATA")]
    inputs: Option<PathBuf>,
    /// The batch to run, counted from 0 [default: the one on which the outputs differ most]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The largest relative L2 error of a value [default: 1e-4; 0.01 with fp16; 0.05 with bf16, int8 or fp8; 0.25 with int4]
    #[arg(long, value_name = "X", value_parser = bound, conflicts_with_all = ["atol", "rtol"])]
    tolerance: Option<f64>,
    /// Ask instead that each element has |b - a| <= atol + rtol * |a|
    #[arg(long, value_name = "X", value_parser = bound)]
    atol: Option<f64>,
    /// The relative part of that bound
    #[arg(long, value_name = "X", value_parser = bound)]
    rtol: Option<f64>,
    /// Let B go on from A's value here: a name, an operator or a regular expression
    #[arg(long, value_name = "NODE")]
    reset: Vec<Pattern>,
    #[command(flatten)]
    table: TableArgs,
    /// Also write a self-contained HTML page
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write the culprit as a minimal model, with inputs and expected outputs, for `validate FOLDER`
    #[arg(long, value_name = "FOLDER", help_heading = "Replay")]
    replay: Option<PathBuf>,
    /// Write instead each node whose own relative error is above this
    #[arg(long, value_name = "X", value_parser = bound, requires = "replay", help_heading = "Replay")]
    replay_above: Option<f64>,
    /// Write instead these nodes: a name, an operator or a regular expression
    #[arg(long, value_name = "NODE", requires = "replay", help_heading = "Replay")]
    replay_node: Vec<Pattern>,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

#[derive(clap::Args)]
pub struct DiffArgs {
    a: PathBuf,
    b: PathBuf,
    /// End with status 1 if the two differ
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    table: TableArgs,
}

fn bound(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|x| (0.0..f64::INFINITY).contains(x))
        .ok_or("expected a number from 0 up")
}

pub fn validate(args: &ValidateArgs, out: &mut Output) -> Result<(), Failure> {
    let cases = match &args.candidate {
        Some(candidate) => vec![(args.reference.clone(), candidate.clone(), args.inputs.clone())],
        None if args.reference.is_file() => {
            return Err(Failure::Usage("validate takes two models, or one folder of cases".into()));
        }
        None => CaseFiles::find(&args.reference)?
            .into_iter()
            .map(|case| (case.expected, case.model, Some(case.inputs)))
            .collect(),
    };
    let (runtime, progress) = (args.runtime.runtime(), Progress::start(true));
    progress.show("running both models");
    let mut results = Vec::new();
    for (reference, candidate, inputs) in &cases {
        let pair = Pair::load(reference, candidate, inputs.as_deref())?;
        results.push((
            candidate.display(),
            graphlathe::validate(&runtime, pair.models(), pair.samples(), &args.tolerance)?,
        ));
    }
    drop(progress);
    let text = from_fn(|f| {
        for (path, comparison) in &results {
            if args.candidate.is_none() {
                writeln!(f, "{path}")?;
            }
            write!(f, "{comparison}")?;
        }
        Ok(())
    });
    match (&args.candidate, results.as_slice()) {
        (Some(_), [(_, only)]) => out.report(only, text)?,
        _ => out.report(
            &results
                .iter()
                .map(|(path, check)| serde_json::json!({"model": path.to_string(), "check": check}))
                .collect_vec(),
            text,
        )?,
    }
    for (path, comparison) in &results {
        if comparison.outputs.is_empty() {
            return Err(Failure::Refused(format!("{path}: no output could be compared")));
        }
        if !comparison.passed() {
            return Err(Failure::Refused(format!("{path}: {}", comparison.describe_misses())));
        }
    }
    Ok(())
}

pub fn side_by_side(args: &SbsArgs, out: &mut Output) -> Result<(), Failure> {
    let pair = Pair::load(&args.a, &args.b, args.inputs.as_deref())?;
    let read = || pair.files().chain(args.inputs.as_deref());
    let table = args.table.file(read())?;
    let page = args
        .report
        .as_ref()
        .map(|path| ReportFile::new(path, ReportFile::PAGES, read()))
        .transpose()?;
    let folder = args.replay.as_ref().map(CaseFolder::new).transpose()?;
    let folder = folder.map(|folder| folder.as_private_as(read()));
    let elementwise =
        Criterion::Elementwise { atol: args.atol.unwrap_or(0.0), rtol: args.rtol.unwrap_or(0.0) };
    let options = SbsOptions {
        criterion: args
            .tolerance
            .map(Criterion::Tolerance)
            .or(args.atol.or(args.rtol).map(|_| elementwise)),
        reset: args.reset.clone(),
        batch: args.batch,
    };
    let (runtime, progress) = (args.runtime.runtime(), Progress::start(true));
    progress.show("running both models");
    let mut comparison = inspect::side_by_side(&runtime, pair.models(), pair.samples(), &options)?;
    if let Some(folder) = folder {
        progress.show("replaying");
        let choice = Choice { above: args.replay_above, nodes: args.replay_node.clone() };
        let note = match folder.write(&comparison, &runtime, &choice)?.as_slice() {
            [] => "there was no node to replay".into(),
            [only] => format!("wrote the case {}", only.display()),
            [first, others @ ..] => {
                format!("wrote the case {} and {} more", first.display(), others.len())
            }
        };
        comparison.report.notes.push(note);
    }
    drop(progress);
    let report = &comparison.report;
    table
        .iter()
        .try_for_each(|file| file.write_tables(report, &Table::of("values", &report.values)))?;
    page.iter().try_for_each(|file| file.write(pair.page(&comparison)))?;
    out.show(report)
}

pub fn diff(args: &DiffArgs, out: &mut Output) -> Result<(), Failure> {
    let ((a, of_a), (b, of_b)) = (graphlathe::load(&args.a)?, graphlathe::load(&args.b)?);
    let file = args.table.file(of_a.files().chain(of_b.files()))?;
    let diff = Diff::between(&with_types(a), &with_types(b));
    file.iter()
        .try_for_each(|file| file.write_tables(&diff, &Table::of("changes", &diff.changes)))?;
    out.show(&diff)?;
    if args.exit_code && !diff.same {
        let (a, b) = (args.a.display(), args.b.display());
        return Err(Failure::Refused(format!("{a} and {b} differ")));
    }
    Ok(())
}
