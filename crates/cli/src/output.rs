//! Standard output, as text or as JSON.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use graphlathe::ReportFile;

use crate::failure::Failure;

pub struct Output {
    pub json: bool,
    pub stream: BufWriter<Box<dyn Write>>,
}

impl Output {
    pub fn new(json: bool) -> Output {
        Output { json, stream: BufWriter::with_capacity(1 << 16, Box::new(io::stdout().lock())) }
    }

    /// Writes `data` with `--json`, and `text` without.
    pub fn report(
        &mut self,
        data: &impl serde::Serialize,
        text: impl Display,
    ) -> Result<(), Failure> {
        if !self.json {
            return Ok(write!(self.stream, "{text}")?);
        }
        serde_json::to_writer_pretty(&mut self.stream, data).map_err(io::Error::from)?;
        Ok(writeln!(self.stream)?)
    }

    /// Writes a report that is its own text.
    pub fn show(&mut self, report: &(impl serde::Serialize + Display)) -> Result<(), Failure> {
        self.report(report, report)
    }
}

#[derive(clap::Args)]
pub struct TableArgs {
    /// Also write the report to a .csv, .json or .xlsx file
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

impl TableArgs {
    pub fn file<'a>(
        &self,
        spared: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Option<ReportFile>, Failure> {
        Ok(self
            .output
            .as_ref()
            .map(|path| ReportFile::new(path, ReportFile::TABLES, spared))
            .transpose()?)
    }
}
