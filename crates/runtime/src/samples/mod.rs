//! Sample inputs as people save them: npz, npy, a folder of those, or Polygraphy's JSON.

mod fit;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use graphlathe_files::{Problem, npy, npz};
use graphlathe_ir::evaluate::{Batches, EvalError, Feeds, Samples};
use graphlathe_ir::{Graph, Name, Port, Tensor, Type};

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", .path.display())]
pub struct SampleError {
    pub path: PathBuf,
    problem: Problem,
}

/// Files of sample inputs. Only one is held at a time, so a folder can be of any size.
pub struct SampleFiles {
    files: Vec<PathBuf>,
    inputs: Inputs,
    /// The batches of an only file.
    kept: Option<Vec<Feeds>>,
}

/// A longer batch is checked in parts, since activations take far more memory than inputs.
const MAX_BATCH: usize = 16;

struct Inputs {
    each: Vec<Input>,
    max_batch: usize,
}

struct Input {
    name: Name,
    ty: Type,
    required: bool,
}

/// Checks that `path` holds inputs for `graph`. Arrays that are no input are ignored.
pub fn read_samples(path: &Path, graph: &Graph) -> Result<SampleFiles, SampleError> {
    open(path, graph, MAX_BATCH)
}

/// Like [`read_samples`], but a long batch is not cut up.
pub fn read_whole_batches(path: &Path, graph: &Graph) -> Result<SampleFiles, SampleError> {
    open(path, graph, usize::MAX)
}

fn open(path: &Path, graph: &Graph, max_batch: usize) -> Result<SampleFiles, SampleError> {
    let at = |problem: Problem| SampleError { path: path.into(), problem };
    let input = |port: &Port| Input {
        name: graph[port.value()].name.clone(),
        ty: port.declared.clone(),
        required: graph[port.value()].weight.is_none(),
    };
    let files = if path.is_dir() { files_in(path).map_err(at)? } else { vec![path.into()] };
    let mut samples = SampleFiles {
        files,
        inputs: Inputs { each: graph.inputs().iter().map(input).collect(), max_batch },
        kept: None,
    };
    let mut count = 0;
    for file in &samples.files {
        let batches = samples.read(file)?;
        count += batches.len();
        samples.kept = (samples.files.len() == 1).then_some(batches);
    }
    if count == 0 { Err(at("it holds no samples".into())) } else { Ok(samples) }
}

impl SampleFiles {
    fn read(&self, file: &Path) -> Result<Vec<Feeds>, SampleError> {
        read_file(file, &self.inputs).map_err(|problem| SampleError { path: file.into(), problem })
    }
}

impl Samples for SampleFiles {
    fn batches(&self) -> Batches<'_> {
        let read = |file: &PathBuf| match self.read(file) {
            Ok(batches) => batches.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(EvalError::Unavailable(error.to_string()))],
        };
        self.kept.as_ref().map_or_else(
            || Box::new(self.files.iter().flat_map(read)) as Batches<'_>,
            Samples::batches,
        )
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>, Problem> {
    let mut files =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, Problem>>()?;
    let hidden = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    files.retain(|path| matches!(extension(path).as_str(), "npz" | "npy") && !hidden(path));
    files.sort();
    Ok(files)
}

fn read_file(path: &Path, inputs: &Inputs) -> Result<Vec<Feeds>, Problem> {
    let file = BufReader::new(File::open(path)?);
    match extension(path).as_str() {
        "npy" => {
            let mut file = Some(file);
            batches(inputs, &["arr_0".into()], |_| {
                npy::read(file.take().ok_or("it is read twice")?)
            })
        }
        "npz" => {
            let mut archive = npz::Archive::open(path)?;
            let names = archive.names().to_vec();
            batches(inputs, &names, |index| archive.read(index))
        }
        "json" => polygraphy(file, inputs),
        _ => {
            Err("sample inputs must be .npz, .npy, .json, or a folder of .npz or .npy files".into())
        }
    }
}

fn polygraphy(file: BufReader<File>, inputs: &Inputs) -> Result<Vec<Feeds>, Problem> {
    #[derive(serde::Deserialize)]
    struct Array {
        /// An npy file.
        array: String,
    }
    let samples: Vec<BTreeMap<Name, Array>> = serde_json::from_reader(file)
        .map_err(|error| format!("it is not a list of inputs as Polygraphy saves them: {error}"))?;
    let mut all = Vec::new();
    for sample in samples {
        let (keys, arrays): (Vec<Name>, Vec<Array>) = sample.into_iter().unzip();
        all.extend(batches(inputs, &keys, |index| {
            npy::read(BASE64_STANDARD.decode(&arrays[index].array)?.as_slice())
        })?);
    }
    Ok(all)
}

/// Reads the arrays among `keys` that are inputs.
fn batches(
    inputs: &Inputs,
    keys: &[Name],
    mut read: impl FnMut(usize) -> Result<Tensor, Problem>,
) -> Result<Vec<Feeds>, Problem> {
    let required = inputs.each.iter().filter(|input| input.required).count();
    let mut arrays = Vec::new();
    for input in &inputs.each {
        let named = keys.iter().position(|key| *key == input.name);
        // With one input and one array, the name does not matter.
        let index =
            match named.or((required == 1 && keys.len() == 1 && input.required).then_some(0)) {
                Some(index) => index,
                None if !input.required => continue,
                None => {
                    return Err(format!(
                        "there is no array for the input {:?}; there are {keys:?}",
                        input.name
                    )
                    .into());
                }
            };
        let array = read(index).and_then(|array| fit::fit(array, &input.ty));
        arrays.push((
            input.name.clone(),
            array.map_err(|problem| format!("the array for {:?}: {problem}", input.name))?,
        ));
    }
    fit::into_batches(arrays, inputs.max_batch)
}
