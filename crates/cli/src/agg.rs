//! The `agg` command.

use std::path::{Path, PathBuf};

use graphlathe::inspect::table::Aggregate;
use graphlathe::{Error, ReportFile};

use crate::failure::Failure;
use crate::output::Output;

#[derive(clap::Args)]
pub struct AggArgs {
    /// Reports: .json, .jsonl or .csv
    #[arg(required = true)]
    reports: Vec<PathBuf>,
    /// Write the table as .csv or .json, or all tables as an .xlsx workbook
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take the rows of this list in each report, such as passes or values
    #[arg(long, value_name = "LIST")]
    table: Option<String>,
    /// Keep only these columns, named exactly or by regular expressions
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    columns: Vec<String>,
    /// Give one row for each value of these columns, with the mean, least and greatest of each number
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    by: Vec<String>,
}

pub fn run(args: &AggArgs, out: &mut Output) -> Result<(), Failure> {
    let inputs = || args.reports.iter().map(PathBuf::as_path);
    let file = args
        .output
        .as_ref()
        .map(|path| ReportFile::new(path, ReportFile::TABLES, inputs()))
        .transpose()?;
    let mut aggregate = Aggregate::default();
    for path in inputs() {
        add(&mut aggregate, path).map_err(|cause| Error::Read { path: path.into(), cause })?;
    }
    let mut table = aggregate.table(args.table.as_deref())?;
    if !args.columns.is_empty() {
        table = table.with_columns(&[&args.by[..], &args.columns[..]].concat())?;
    }
    if !args.by.is_empty() {
        let grouped = table.grouped(&args.by)?;
        // Every table has the column "file", and nobody misses it.
        let mut left_out = table.text_columns(&args.by);
        left_out.retain(|column| *column != "file");
        if !left_out.is_empty() {
            crate::failure::tell(&format!(
                "note: these columns hold no numbers, and are left out: {left_out:?}"
            ));
        }
        table = grouped;
    }
    match file {
        Some(file) => Ok(file.write_sheets(&table, aggregate.tables())?),
        None => out.show(&table),
    }
}

fn add(
    aggregate: &mut Aggregate,
    path: &Path,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let add = match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
        "json" | "jsonl" | "ndjson" => Aggregate::add_json,
        "csv" => Aggregate::add_csv,
        _ => return Err("a report must be .json, .jsonl or .csv".into()),
    };
    Ok(add(aggregate, &path.to_string_lossy(), &std::fs::read_to_string(path)?)?)
}
