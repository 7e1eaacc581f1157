//! The commands that only read.

use std::io::Write;
use std::path::Path;

use graphlathe::Error;
use graphlathe::ir::evaluate::Samples;
use graphlathe::ir::text::{self, Detail};
use graphlathe::passes::manager::Registry;
use graphlathe::runtime::read_samples;

use crate::args::{PrintArgs, ValidateArgs};
use crate::failure::Failure;
use crate::progress::Progress;
use crate::write_json;

pub fn passes(json: bool, out: &mut impl Write) -> Result<(), Failure> {
    let registry = Registry::default();
    if json {
        return write_json(out, &registry.passes());
    }
    for pass in registry.passes() {
        writeln!(out, "{:<22}{}", pass.name, pass.summary)?;
        pass.options.iter().try_for_each(|option| {
            writeln!(out, "    {:<18}{}", format!("{}=", option.name), option.help)
        })?;
        if pass.rules.len() > 1 {
            writeln!(out, "    {:<18}{}", "rules:", pass.rules.join(", "))?;
        }
    }
    Ok(())
}

pub fn validate(args: &ValidateArgs, json: bool, out: &mut impl Write) -> Result<(), Failure> {
    let compare = || -> Result<_, Error> {
        let ((reference, _), (candidate, _)) =
            (graphlathe::load(&args.reference)?, graphlathe::load(&args.candidate)?);
        let graph = &graphlathe::stricter(&reference, &candidate).graph;
        let samples = args.inputs.as_ref().map(|path| read_samples(path, graph)).transpose()?;
        let progress = Progress::start(true);
        progress.show("running both models");
        graphlathe::validate(
            &args.runtime.runtime(),
            (&reference, &candidate),
            samples.as_ref().map(|samples| samples as &dyn Samples),
            &args.tolerance,
        )
    };
    let comparison = compare()?;
    if json {
        write_json(out, &comparison)?;
    } else {
        for output in &comparison.outputs {
            let verdict = if output.passed() { "ok  " } else { "MISS" };
            writeln!(
                out,
                "{verdict} {:>9.2e}  {:?} {}",
                output.error,
                output.name,
                graphlathe::describe_rows(output)
            )?;
        }
        writeln!(out, "{}", graphlathe::describe_check(&comparison))?;
    }
    let problem = match comparison.outputs.as_slice() {
        [] => "no output could be compared".into(),
        _ if comparison.passed() => return Ok(()),
        _ => comparison.describe_misses(),
    };
    Err(Failure::Refused(format!("{}: {problem}", args.candidate.display())))
}

pub fn check(path: &Path, json: bool, out: &mut impl Write) -> Result<(), Failure> {
    let report = graphlathe::check(&graphlathe::load(path)?.0);
    if json {
        write_json(out, &report)?;
    } else {
        report
            .errors
            .iter()
            .try_for_each(|error| writeln!(out, "{}: error: {error}", path.display()))?;
        report
            .warnings
            .iter()
            .try_for_each(|warning| writeln!(out, "{}: warning: {warning}", path.display()))?;
        if report.errors.is_empty() {
            writeln!(out, "{}: no errors", path.display())?;
        }
    }
    match report.errors.as_slice() {
        [] => Ok(()),
        [first, others @ ..] => {
            let more = if others.is_empty() {
                String::new()
            } else {
                format!(" (and {} more)", others.len())
            };
            Err(Failure::Refused(format!("{} is invalid: {first}{more}", path.display())))
        }
    }
}

pub fn print(args: &PrintArgs, json: bool, out: &mut impl Write) -> Result<(), Failure> {
    let (declared, _) = graphlathe::load(&args.model)?;
    // A model with errors is shown as it is, which is when one most wants to see it.
    let model =
        (!args.declared).then(|| graphlathe::with_types(&declared)).flatten().unwrap_or(declared);
    let text = text::print(&model, if args.origins { Detail::Origins } else { Detail::Outline });
    if json {
        return write_json(
            out,
            &serde_json::json!({"summary": graphlathe::Summary::of(&model), "text": text.to_string()}),
        );
    }
    Ok(write!(out, "{text}")?)
}
