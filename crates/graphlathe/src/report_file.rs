//! Files other than models: plans, pages, pictures and tables.

use std::io::Write;
use std::path::{Path, PathBuf};

use graphlathe_files::StagedFile;
use graphlathe_inspect::table::{Aggregate, Table, write_workbook};

use crate::Error;
use crate::files::{Cause, entry, extension};

/// Where a report will be written. Making one checks the path, so that a mistake costs no work.
#[derive(Clone, Debug)]
pub struct ReportFile(PathBuf);

impl ReportFile {
    /// The extensions that [`ReportFile::write_tables`] knows.
    pub const TABLES: &[&str] = &["csv", "json", "xlsx"];

    /// The extensions of a page.
    pub const PAGES: &[&str] = &["html", "htm"];

    /// Fails if `path` would replace one of `spared`, or if `extensions` lists some and not its own.
    pub fn new<'a>(
        path: impl AsRef<Path>,
        extensions: &[&str],
        spared: impl IntoIterator<Item = &'a Path>,
    ) -> Result<ReportFile, Error> {
        let file = ReportFile(path.as_ref().into());
        let own = entry(&file.0).map_err(|error| file.error(error))?;
        let mut spared =
            spared.into_iter().flat_map(|path| [entry(path), path.canonicalize()]).flatten();
        match () {
            () if file.0.is_dir() => Err(file.error("it is a folder")),
            () if spared.any(|other| other == own) => {
                Err(file.error("that is a file of the model, or another input"))
            }
            () if !extensions.is_empty() && !extensions.contains(&file.extension().as_str()) => {
                Err(file.error(format!("its name must end in .{}", extensions.join(" or ."))))
            }
            () => Ok(file),
        }
    }

    /// The extension, in lower case.
    pub fn extension(&self) -> String {
        extension(&self.0)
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
        StagedFile::written(&self.0, |out| out.write_all(contents))
            .map_err(|error| self.error(error))
    }

    pub(crate) fn commit(&self, staged: StagedFile) -> Result<(), Error> {
        staged.commit().map_err(|error| self.error(error))
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::Write { path: self.0.clone(), cause: cause.into() }
    }
}
