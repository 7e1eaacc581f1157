//! Reads ONNX into the IR, losing nothing and optimising nothing. Weights are mapped, not copied.

mod diagnose;
mod files;
mod graph;
mod locations;
mod tensor;
mod thrifty;
mod types;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_files::{InputFile, Mapping};
use graphlathe_ir::dialect::NEWEST_OPSET;
use graphlathe_ir::verify::MAX_NESTING;
use graphlathe_ir::{Model, ModelInfo, Notes};
use graphlathe_onnx_wire::{ModelProto, NEWEST_IR_VERSION, StringStringEntryProto};
use prost::Message;

use files::DataFiles;
pub use locations::data_locations;
use tensor::TensorReader;

/// Why a model was not read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The bytes are not an ONNX model, or not one that this version can read.
    #[error("{0}")]
    Unreadable(String),
    /// The model is past the limit on nesting.
    #[error("its subgraphs or types nest too deep; the limit is {MAX_NESTING} levels")]
    TooDeep,
    /// A part of the model is damaged.
    #[error("{part}: {problem}")]
    Invalid {
        /// Such as a tensor, by its name.
        part: String,
        /// What is wrong with it.
        problem: String,
    },
}

/// A model, and the files beside it that its weights are views of.
pub struct Loaded {
    /// The model.
    pub model: Model,
    /// Each data file, as it is named and as it really lies.
    pub data_files: Vec<PathBuf>,
}

/// The files must not be changed in place while the model is alive. Replacing them is safe.
pub fn read_file(path: &Path) -> Result<Loaded, Error> {
    const RETRIES: usize = 10;
    for _ in 0..RETRIES {
        let before = InputFile::new(path);
        let loaded = read_once(path);
        // A writer replaces a model before its data. If the model is still there, the two belong together.
        if !before.is_replaced() {
            return loaded;
        }
    }
    read_once(path)
}

fn read_once(path: &Path) -> Result<Loaded, Error> {
    let mapping = Mapping::open(path)?;
    let bytes = Mapping::shared_bytes(&mapping);
    let mut tensors = TensorReader::new(Some(Arc::clone(&mapping)), Some(DataFiles::beside(path)?));
    let model = read(bytes, &mut tensors)?;
    mapping.release_all();
    Ok(Loaded { model, data_files: tensors.files.map(DataFiles::into_paths).unwrap_or_default() })
}

/// Reads a model that has no external data.
pub fn read_bytes(bytes: Bytes) -> Result<Model, Error> {
    read(bytes, &mut TensorReader::new(None, None))
}

fn read(bytes: Bytes, tensors: &mut TensorReader) -> Result<Model, Error> {
    let unreadable = |error| diagnose::explain(&bytes, error);
    let proto: ModelProto =
        tensors.decode(bytes.clone()).map_err(|error| unreadable(Some(error)))?;
    let main = proto.graph.ok_or_else(|| unreadable(None))?;
    let ir_version = proto.ir_version.unwrap_or(0);
    if ir_version > NEWEST_IR_VERSION {
        return Err(Error::Unreadable(format!(
            "it has IR version {ir_version}, and the newest that this graphlathe knows is {NEWEST_IR_VERSION}"
        )));
    }
    let mut opsets = graph::opsets(proto.opset_import);
    match opsets.get("") {
        Some(opset) if !(1..=NEWEST_OPSET).contains(&opset) => {
            return Err(Error::Unreadable(format!(
                "it imports opset {opset}, and this graphlathe knows opsets 1 to {NEWEST_OPSET}"
            )));
        }
        // The imports follow the graph in the file, so a cut can fall between the two.
        None if opsets.0.is_empty() && ir_version >= 3 => {
            return Err(Error::Unreadable("it imports no opset; the file may be truncated".into()));
        }
        None if opsets.0.is_empty() => opsets.set("", 1),
        _ => {}
    }
    let carried = ModelProto {
        training_info: proto.training_info,
        configuration: proto.configuration,
        ..ModelProto::default()
    };
    let info = ModelInfo {
        ir_version,
        producer_name: proto.producer_name,
        producer_version: proto.producer_version,
        domain: proto.domain,
        version: proto.model_version,
        notes: Notes {
            carried: carried.encode_to_vec().into(),
            ..notes(proto.doc_string, proto.metadata_props)
        },
    };
    let local = proto.functions.iter().map(graph::function_op).collect();
    let graph = graph::main(main, &opsets, &local, tensors)?;
    let functions =
        proto.functions.into_iter().map(|function| graph::function(function, &local, tensors));
    Ok(Model { graph, functions: functions.collect::<Result<_, _>>()?, opsets, info })
}

fn notes(doc: Bytes, metadata: Vec<StringStringEntryProto>) -> Notes {
    let entry = |entry: StringStringEntryProto| {
        (entry.key.unwrap_or_default(), entry.value.unwrap_or_default())
    };
    Notes { doc, metadata: metadata.into_iter().map(entry).collect(), ..Notes::default() }
}

fn invalid(part: impl Into<String>, problem: impl Into<String>) -> Error {
    Error::Invalid { part: part.into(), problem: problem.into() }
}
