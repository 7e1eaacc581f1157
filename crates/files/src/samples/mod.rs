//! Sample inputs as people save them: npz, npy, a folder of those, or Polygraphy's JSON.

mod batching;
mod fit;
mod operators;
mod own_row;
mod rows;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use graphlathe_ir::evaluate::{Batches, EvalError, Feeds, Samples};
use graphlathe_ir::{Graph, Name, Port, Storage, Tensor, Type};

use crate::extension;
use crate::{Mapping, Problem, npy, npz};
use batching::Cutter;
pub use batching::{Batching, in_parts};

/// Sample inputs cannot be read, or do not fit the model.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the sample inputs{}: {problem}", .path.iter().map(|path| format!(" in {}", path.display())).collect::<String>())]
pub struct SampleError {
    /// Their file, unless they were in memory.
    pub path: Option<PathBuf>,
    /// What is wrong.
    pub problem: Problem,
}

/// One batch of named arrays, each in the npy format.
pub type NpyBatch<'a> = Vec<(Name, &'a [u8])>;

/// Files of sample inputs. Only one is held at a time, so a folder can be of any size.
pub struct SampleFiles {
    files: Vec<PathBuf>,
    inputs: Inputs,
    /// The batches of an only file.
    kept: Option<Vec<Feeds>>,
}

struct Inputs {
    each: Vec<Input>,
    batching: Batching,
    cutter: Cutter,
}

struct Input {
    name: Name,
    ty: Type,
    required: bool,
}

impl Inputs {
    fn of(graph: &Graph, batching: Batching) -> Inputs {
        let input = |port: &Port| Input {
            name: graph[port.value()].name.clone(),
            ty: port.declared.clone(),
            required: graph[port.value()].weight.is_none(),
        };
        let each = graph.inputs().iter().map(input).collect();
        Inputs { each, batching, cutter: Cutter::default() }
    }

    /// For batches that are read for the first time.
    fn decide_and_cut(
        &mut self,
        graph: &Graph,
        batches: Vec<Feeds>,
    ) -> Result<Vec<Feeds>, Problem> {
        if self.batching == Batching::Short {
            batches.iter().try_for_each(|feeds| self.cutter.decide(graph, feeds))?;
        }
        self.cut(batches)
    }

    fn cut(&self, batches: Vec<Feeds>) -> Result<Vec<Feeds>, Problem> {
        let mut parts = Vec::new();
        for feeds in batches {
            parts.extend(self.cutter.cut(feeds)?);
        }
        Ok(parts)
    }
}

/// Fits arrays that are in memory to the inputs of `graph`, as [`read`] does those in files.
pub fn from_npy<'a>(
    given: impl IntoIterator<Item = NpyBatch<'a>>,
    graph: &Graph,
    batching: Batching,
) -> Result<Vec<Feeds>, SampleError> {
    let mut inputs = Inputs::of(graph, batching);
    let mut all = Vec::new();
    let failed = |problem: Problem| SampleError { path: None, problem };
    for arrays in given {
        let (keys, arrays): (Vec<Name>, Vec<&[u8]>) = arrays.into_iter().unzip();
        all.extend(batches(&inputs, &keys, |index| npy::read(arrays[index])).map_err(failed)?);
    }
    if all.is_empty() {
        return Err(failed("there are none".into()));
    }
    inputs.decide_and_cut(graph, all).map_err(failed)
}

/// Checks that `path` holds inputs for `graph`. Arrays that are no input are ignored.
pub fn read(
    path: impl AsRef<Path>,
    graph: &Graph,
    batching: Batching,
) -> Result<SampleFiles, SampleError> {
    let path = path.as_ref();
    let at = |problem: Problem| SampleError { path: Some(path.into()), problem };
    let files = files(path).map_err(at)?;
    let mut samples = SampleFiles { files, inputs: Inputs::of(graph, batching), kept: None };
    let mut count = 0;
    for file in &samples.files {
        let batches = read_file(file, &samples.inputs)
            .and_then(|batches| samples.inputs.decide_and_cut(graph, batches))
            .map_err(|problem| SampleError { path: Some(file.into()), problem })?;
        count += batches.len();
        if samples.files.len() == 1 {
            samples.kept = Some(batches);
        }
    }
    if count == 0 { Err(at("it holds no samples".into())) } else { Ok(samples) }
}

impl SampleFiles {
    fn read(&self, file: &Path) -> Result<Vec<Feeds>, SampleError> {
        read_file(file, &self.inputs)
            .and_then(|batches| self.inputs.cut(batches))
            .map_err(|problem| SampleError { path: Some(file.into()), problem })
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

/// The files that are read for `path`: itself, or the samples in it if it is a folder.
pub fn files(path: &Path) -> Result<Vec<PathBuf>, Problem> {
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files =
        path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, Problem>>()?;
    let hidden = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    files.retain(|path| matches!(extension(path).as_str(), "npz" | "npy") && !hidden(path));
    files.sort();
    Ok(files)
}

fn read_file(path: &Path, inputs: &Inputs) -> Result<Vec<Feeds>, Problem> {
    let file = Mapping::open(path)?;
    // A large file is left mapped, so that only the part that is being run takes memory.
    let is_large = file.is_paged();
    match extension(path).as_str() {
        // NumPy tells the two apart by their contents too.
        "npy" | "npz" if !file.bytes().starts_with(b"PK") => {
            batches(inputs, &["arr_0".into()], |_| {
                if is_large {
                    npy::view(file.clone(), 0..file.bytes().len())
                } else {
                    npy::read(file.bytes())
                }
            })
        }
        "npy" | "npz" => {
            let mut archive = npz::Archive::open(path)?;
            let names = archive.names().to_vec();
            batches(inputs, &names, |index| {
                if is_large { archive.checked_view(index) } else { archive.read(index) }
            })
        }
        "json" => polygraphy(file.text()?, inputs),
        _ => {
            Err("sample inputs must be .npz, .npy, .json, or a folder of .npz or .npy files".into())
        }
    }
}

fn polygraphy(text: &str, inputs: &Inputs) -> Result<Vec<Feeds>, Problem> {
    #[derive(serde::Deserialize)]
    struct Array {
        /// An npy file.
        array: String,
    }
    let samples: Vec<BTreeMap<Name, Array>> = serde_json::from_str(text)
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
        let is_only_pair = required == 1 && keys.len() == 1 && input.required;
        let index = match named {
            Some(index) => index,
            None if is_only_pair => 0,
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
    fit::into_batches(arrays)
}
