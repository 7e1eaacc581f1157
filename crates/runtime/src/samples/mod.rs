//! Sample inputs as people save them: npz, npy, a folder of those, or Polygraphy's JSON.

mod fit;
mod npy;

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Graph, Name, Tensor};

type Problem = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", .path.display())]
pub struct SampleError {
    pub path: PathBuf,
    problem: Problem,
}

/// Reads batches of inputs for `graph`, in its types and shapes. Arrays that are no input are ignored.
pub fn read_samples(path: &Path, graph: &Graph) -> Result<Vec<Feeds>, SampleError> {
    let at = |path: &Path| {
        let path = path.to_path_buf();
        move |problem: Problem| SampleError { path, problem }
    };
    let files = if path.is_dir() { files_in(path).map_err(at(path))? } else { vec![path.into()] };
    let mut batches = Vec::new();
    for file in &files {
        batches.extend(read_file(file, graph).map_err(at(file))?);
    }
    if batches.is_empty() {
        return Err(at(path)("it holds no samples".into()));
    }
    Ok(batches)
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

fn read_file(path: &Path, graph: &Graph) -> Result<Vec<Feeds>, Problem> {
    let file = BufReader::new(File::open(path)?);
    match extension(path).as_str() {
        "npy" => {
            let mut file = Some(file);
            batches(graph, &["arr_0".into()], |_| npy::read(file.take().ok_or("it is read twice")?))
        }
        "npz" => {
            let mut archive = zip::ZipArchive::new(file)
                .map_err(|error| format!("it is not an npz archive: {error}"))?;
            let names = (0..archive.len())
                .map(|index| Ok(archive.by_index_raw(index)?.name()?.into_owned()));
            let names = names.collect::<Result<Vec<String>, Problem>>()?;
            let keys: Vec<Name> =
                names.iter().map(|name| name.strip_suffix(".npy").unwrap_or(name).into()).collect();
            batches(graph, &keys, |index| npy::read(archive.by_index(index)?))
        }
        "json" => polygraphy(file, graph),
        _ => {
            Err("sample inputs must be .npz, .npy, .json, or a folder of .npz or .npy files".into())
        }
    }
}

fn polygraphy(file: BufReader<File>, graph: &Graph) -> Result<Vec<Feeds>, Problem> {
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
        all.extend(batches(graph, &keys, |index| {
            npy::read(BASE64_STANDARD.decode(&arrays[index].array)?.as_slice())
        })?);
    }
    Ok(all)
}

/// Reads the arrays among `keys` that the graph takes.
fn batches(
    graph: &Graph,
    keys: &[Name],
    mut read: impl FnMut(usize) -> Result<Tensor, Problem>,
) -> Result<Vec<Feeds>, Problem> {
    let required =
        graph.inputs().iter().filter(|port| graph[port.value()].weight.is_none()).count();
    let mut arrays = Vec::new();
    for port in graph.inputs() {
        let input = &graph[port.value()];
        let named = keys.iter().position(|key| *key == input.name);
        // With one input and one array, the name does not matter.
        let index = match named
            .or((required == 1 && keys.len() == 1 && input.weight.is_none()).then_some(0))
        {
            Some(index) => index,
            None if input.weight.is_some() => continue,
            None => {
                return Err(format!(
                    "there is no array for the input {:?}; there are {keys:?}",
                    input.name
                )
                .into());
            }
        };
        let array = read(index).and_then(|array| fit::fit(array, &port.declared));
        arrays.push((
            input.name.clone(),
            array.map_err(|problem| format!("the array for {:?}: {problem}", input.name))?,
        ));
    }
    fit::into_batches(arrays)
}
