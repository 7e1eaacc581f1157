//! Files other than models: plans, pages, pictures and tables.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use graphlathe_files::{InputFile, Readers, StagedFile, extension};
use graphlathe_inspect::table::{Aggregate, Table, write_workbook};

use crate::Error;
use crate::error::Cause;
use crate::formats::check_spared;
use crate::neighbours::check_holds_no_weights;
use crate::source::input_files;

/// Where a report will be written. Making one checks the path, so that a mistake costs no work.
#[derive(Clone, Debug)]
pub struct ReportFile {
    path: PathBuf,
    readers: Readers,
}

impl ReportFile {
    /// The extensions that [`ReportFile::write_tables`] knows.
    pub const TABLES: &[&str] = &["csv", "json", "xlsx"];

    /// The extensions of a page.
    pub const PAGES: &[&str] = &["html", "htm"];

    /// Fails if `path` would replace one of `spared`, where a folder stands for the samples in it, or
    /// if `extensions` lists some and not its own. Nobody may read the report who may not read those.
    pub fn new<'a>(
        path: impl AsRef<Path>,
        extensions: &[&str],
        spared: impl IntoIterator<Item = &'a Path>,
    ) -> Result<ReportFile, Error> {
        let (path, spared) = (path.as_ref(), input_files(spared));
        let file = ReportFile { path: path.into(), readers: InputFile::readers(&spared) };
        if path.is_dir() {
            return Err(file.error("it is a folder"));
        }
        check_spared(path, &spared).map_err(|cause| file.error(cause))?;
        if !extensions.is_empty() && !extensions.contains(&file.extension().as_str()) {
            return Err(file.error(format!("its name must end in .{}", extensions.join(" or ."))));
        }
        check_holds_no_weights(path).map_err(|cause| file.error(cause))?;
        Ok(file)
    }

    /// The extension, in lower case.
    pub fn extension(&self) -> String {
        extension(&self.path)
    }

    /// The file appears whole or not at all.
    pub fn write(&self, contents: impl AsRef<[u8]>) -> Result<(), Error> {
        self.commit(self.stage(contents.as_ref())?)
    }

    /// Writes a report by the extension: all of it as JSON, `main` as CSV, or each of its lists as a sheet.
    pub fn write_tables(&self, report: &impl serde::Serialize, main: &Table) -> Result<(), Error> {
        match self.extension().as_str() {
            "json" => self.write(self.json(report)?),
            _ => self.write_sheets(main, Aggregate::of(report).tables()),
        }
    }

    /// Writes `main` as CSV or JSON, or as the first sheet of a workbook with the `others`.
    pub fn write_sheets(&self, main: &Table, mut others: Vec<Table>) -> Result<(), Error> {
        others.retain(|other| other.name != main.name);
        others.insert(0, main.clone());
        let mut bytes = Vec::new();
        match self.extension().as_str() {
            "xlsx" => bytes = write_workbook(&others).map_err(|error| self.error(error))?,
            "json" => bytes = self.json(main)?,
            _ => main.write_csv(&mut bytes).map_err(|error| self.error(error))?,
        }
        self.write(bytes)
    }

    pub(crate) fn json(&self, report: &impl serde::Serialize) -> Result<Vec<u8>, Error> {
        Ok((serde_json::to_string_pretty(report).map_err(|error| self.error(error))? + "\n").into())
    }

    pub(crate) fn stage(&self, contents: &[u8]) -> Result<StagedFile, Error> {
        self.stage_with(|out| out.write_all(contents))
    }

    pub(crate) fn stage_with(
        &self,
        write: impl FnOnce(&mut BufWriter<&mut File>) -> io::Result<()>,
    ) -> Result<StagedFile, Error> {
        let mut file =
            StagedFile::new(&self.path, self.readers).map_err(|error| self.error(error))?;
        file.fill(write).map_err(|error| self.error(error))?;
        Ok(file)
    }

    pub(crate) fn commit(&self, staged: StagedFile) -> Result<(), Error> {
        staged.commit().map_err(|error| self.error(error))
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::write(&self.path, cause)
    }
}
