//! The `graphlathe` command: arguments in, messages out.

mod args;
mod autocast;
mod bench;
mod bundle;
mod compile;
mod failure;
mod inspect;
mod progress;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::Parser;

use args::{Cli, Command};
use compile::Job;
use failure::Failure;

fn main() -> ExitCode {
    let cli = Cli::parse_from(autocast::arguments());
    let mut out = BufWriter::new(io::stdout().lock());
    let result = run(cli, &mut out);
    match out.flush().map_err(Failure::from).and(result) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run(Cli { command, json }: Cli, out: &mut impl Write) -> Result<(), Failure> {
    match command {
        Command::Optimize { common, precision } if bundle::is_named(&common.input) => {
            bundle::optimize(&common, &precision, json, out)
        }
        Command::Bundle(command) => bundle::run(command, json, out),
        Command::Optimize { common, precision } => {
            let job = match &precision.plan {
                Some(path) => Job::Plan(graphlathe::load_plan(path)?),
                None => Job::Optimize(precision.options(), precision.save_plan),
            };
            compile::run(job, &common, json, out)
        }
        Command::Autocast(args) => {
            let out: &mut dyn Write = if args.is_quiet() && !json { &mut io::sink() } else { out };
            let (common, options) = args.translate()?;
            compile::run(Job::Optimize(Some(options), None), &common, json, &mut &mut *out)
        }
        Command::Convert { common } => compile::run(Job::Convert, &common, json, out),
        Command::Transform { common, passes } => {
            compile::run(Job::Transform(passes), &common, json, out)
        }
        Command::Passes => inspect::passes(json, out),
        Command::Validate(args) => inspect::validate(&args, json, out),
        Command::Bench(args) => bench::run(&args, json, out),
        Command::Check { model } => inspect::check(&model, json, out),
        Command::Print(args) => inspect::print(&args, json, out),
    }
}

/// Writes a report as JSON.
fn write_json(out: &mut impl Write, report: &impl serde::Serialize) -> Result<(), Failure> {
    serde_json::to_writer_pretty(&mut *out, report).map_err(io::Error::from)?;
    Ok(writeln!(out)?)
}

/// Writes a line to standard error, which may be closed.
fn tell(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
