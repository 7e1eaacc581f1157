//! The model around the graphs: its versions, opsets and metadata.

use bytes::Bytes;
use graphlathe_ir::dialect::{NEWEST_OPSET, STANDARD};
use graphlathe_ir::{Model, ModelInfo, Opsets};
use graphlathe_onnx_wire::{ModelProto, NEWEST_IR_VERSION, OperatorSetIdProto};

use crate::error::Error;
use crate::notes::notes_carrying;
use crate::tensor::TensorReader;
use crate::{diagnose, graph};

/// From this IR version on, a model must import its opsets.
const IMPORTS_SINCE: i64 = 3;

pub(crate) fn read(bytes: Bytes, tensors: &mut TensorReader) -> Result<Model, Error> {
    let proto: ModelProto =
        tensors.decode(bytes.clone()).map_err(|error| diagnose::explain(&bytes, Some(error)))?;
    let main = proto.graph.ok_or_else(|| diagnose::explain(&bytes, None))?;
    let ir_version = proto.ir_version.unwrap_or(0);
    if ir_version > NEWEST_IR_VERSION {
        return Err(Error::IrVersion { version: ir_version });
    }
    let opsets = model_opsets(proto.opset_import, ir_version)?;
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
        notes: notes_carrying(proto.doc_string, proto.metadata_props, &carried),
    };
    let function_ops = proto.functions.iter().map(graph::function_op).collect();
    let graph = graph::main(main, &opsets, &function_ops, tensors)?;
    let functions = proto
        .functions
        .into_iter()
        .map(|function| graph::function(function, &function_ops, tensors));
    Ok(Model { graph, functions: functions.collect::<Result<_, _>>()?, opsets, info })
}

fn model_opsets(imports: Vec<OperatorSetIdProto>, ir_version: i64) -> Result<Opsets, Error> {
    let mut opsets = graph::opsets(imports);
    if opsets.0.is_empty() {
        // The imports follow the graph in the file, so a cut can fall between the two.
        if ir_version >= IMPORTS_SINCE {
            return Err(Error::NoOpset);
        }
        opsets.set(STANDARD, 1);
    }
    match opsets.get(STANDARD) {
        Some(opset) if !(1..=NEWEST_OPSET).contains(&opset) => Err(Error::Opset { opset }),
        _ => Ok(opsets),
    }
}
