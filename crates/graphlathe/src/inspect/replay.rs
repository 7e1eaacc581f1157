//! Folders that each hold one node, its inputs and its expected output.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use graphlathe_files::{InputFile, Readers, StagedFolder, npz};
use graphlathe_inspect::sbs::{Case, Choice, SideBySide};
use graphlathe_ir::evaluate::Evaluator;
use itertools::Itertools;

use crate::Error;
use crate::error::Cause;
use crate::source::input_files;

/// The cause of the [`Error::Read`] for a folder in which [`CaseFiles::find`] finds nothing.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it holds no case to replay")]
pub struct NoCases;

/// The files of one case.
#[derive(Clone, Debug)]
pub struct CaseFiles {
    /// The node as a model.
    pub model: PathBuf,
    /// The reference's values for its inputs.
    pub inputs: PathBuf,
    /// The reference's value for its output.
    pub expected: PathBuf,
}

impl CaseFiles {
    fn in_folder(folder: &Path) -> CaseFiles {
        let [model, inputs, expected] =
            ["model.onnx", "inputs.npz", "expected.npz"].map(|name| folder.join(name));
        CaseFiles { model, inputs, expected }
    }

    /// The case that `folder` is, or those that it holds.
    pub fn find(folder: &Path) -> Result<Vec<CaseFiles>, Error> {
        let find = || -> Result<_, Cause> {
            let inner: Vec<_> = folder.read_dir()?.map_ok(|entry| entry.path()).try_collect()?;
            let cases = std::iter::once(folder.into())
                .chain(inner.into_iter().sorted())
                .map(|folder: PathBuf| CaseFiles::in_folder(&folder));
            let cases = cases.filter(|case| case.expected.is_file()).collect_vec();
            if cases.is_empty() { Err(NoCases.into()) } else { Ok(cases) }
        };
        find().map_err(|cause| Error::read(folder, cause))
    }
}

/// Where cases will be written. Making one checks the path, so that a mistake costs no work.
#[derive(Clone, Debug)]
pub struct CaseFolder {
    path: PathBuf,
    readers: Readers,
}

impl CaseFolder {
    /// The folder must be new or empty.
    pub fn new(path: impl AsRef<Path>) -> Result<CaseFolder, Error> {
        let path = path.as_ref();
        let folder = CaseFolder { path: path.into(), readers: Readers::Everyone };
        graphlathe_files::entry(path).map_err(|error| folder.error(error))?;
        let is_empty = path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if path.exists() && !is_empty {
            return Err(folder.error("it exists, and is not an empty folder"));
        }
        Ok(folder)
    }

    /// Cases hold real weights and samples. Nobody may read them who may not read all of `inputs`.
    pub fn as_private_as<'a>(self, inputs: impl IntoIterator<Item = &'a Path>) -> CaseFolder {
        CaseFolder { readers: InputFile::readers(&input_files(inputs)), ..self }
    }

    /// Writes a folder for each chosen node, all or none, and returns their paths.
    pub fn write(
        &self,
        comparison: &SideBySide,
        evaluator: &dyn Evaluator,
        choice: &Choice,
    ) -> Result<Vec<PathBuf>, Error> {
        let rows = comparison.choose(choice)?;
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let staged = StagedFolder::new(&self.path).map_err(|error| self.error(error))?;
        let mut written = Vec::new();
        comparison.replay(evaluator, &rows, |case: Case| {
            // No other text of the model's goes into a path.
            let op: String = comparison.report.values[case.row]
                .op
                .chars()
                .filter(char::is_ascii_alphanumeric)
                .take(40)
                .collect();
            let name = format!("{:05}-{op}", case.row);
            written.push(self.path.join(&name));
            write_case(&case, &staged.path(&name)).map_err(|cause| self.error(cause))
        })?;
        staged.commit(self.readers).map_err(|error| self.error(error))?;
        Ok(written)
    }

    fn error(&self, cause: impl Into<Cause>) -> Error {
        Error::write(&self.path, cause)
    }
}

fn write_case(case: &Case, folder: &Path) -> Result<(), Cause> {
    let files = CaseFiles::in_folder(folder);
    fs::create_dir(folder)?;
    crate::save(&case.model, &files.model)?;
    for (path, arrays) in
        [(files.inputs, &case.inputs[..]), (files.expected, std::slice::from_ref(&case.expected))]
    {
        let mut out = BufWriter::new(File::create(path)?);
        npz::write(&mut out, arrays.iter().map(|(name, tensor)| (name.as_str(), tensor)))?;
        out.into_inner().map_err(|error| error.into_error())?;
    }
    Ok(())
}
