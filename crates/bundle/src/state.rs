//! The first value of each state, in a safetensors file keyed by `MODEL/PORT`.

use std::collections::HashMap;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Bytes, DType, Name, Tensor};
use itertools::Itertools;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{Pipeline, Port, Problems};

/// The element types that LEAPP has.
const TYPES: [(DType, Dtype); 10] = [
    (DType::Bool, Dtype::BOOL),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
];

/// Whether a port may have this type.
pub fn can_hold(dtype: DType) -> bool {
    TYPES.iter().any(|(own, _)| *own == dtype)
}

/// The tensors of a safetensors file, sorted by name.
pub fn decode(bytes: &[u8]) -> Result<Feeds, String> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| format!("it is not a safetensors file: {error}"))?;
    let tensor = |(name, view): (&str, TensorView<'_>)| {
        let known = TYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) = known.ok_or_else(|| format!("{name:?} has the type {}", view.dtype()))?;
        let tensor = Tensor::from_bytes(*dtype, view.shape(), Bytes::copy_from_slice(view.data()));
        Ok((Name::new(name), tensor.map_err(|error| format!("{name:?}: {error}"))?))
    };
    file.iter().sorted_by_key(|(name, _)| *name).map(tensor).collect()
}

/// The inverse of [`decode`].
pub fn encode(values: &Feeds) -> Result<Vec<u8>, String> {
    let bytes = values.iter().map(|(_, tensor)| tensor.bytes()).collect_vec();
    let mut views = Vec::new();
    for ((name, tensor), bytes) in values.iter().zip(&bytes) {
        let known = TYPES.iter().find(|(own, _)| *own == tensor.dtype());
        let (_, dtype) =
            known.ok_or_else(|| format!("{name:?} has the type {}", tensor.dtype()))?;
        let view = TensorView::new(*dtype, tensor.shape().to_vec(), bytes);
        views.push((name.as_str(), view.map_err(|error| error.to_string())?));
    }
    safetensors::serialize(views, None).map_err(|error| error.to_string())
}

/// Checks that each value has its port's type and shape.
pub fn check(pipeline: &Pipeline, values: &Feeds) -> Result<(), Problems> {
    let stages = pipeline.stages().iter();
    let ports = stages.flat_map(|stage| stage.inputs.iter().map(|port| (stage.key(port), port)));
    let ports: HashMap<_, _> = ports.collect();
    let mut problems = Vec::new();
    for (key, value) in values {
        let Some(port) = ports.get(key.as_str()) else { continue };
        let given = value.ty();
        let taken = port.ty();
        if given != taken {
            problems
                .push(format!("the initial value of {key:?} is {given}, but the port is {taken}"));
        }
    }
    Problems::check(problems)
}

/// What a state starts from if it has no initial value.
pub fn zeros(port: &Port) -> Result<Tensor, String> {
    let len = port.dtype.byte_len(port.shape.iter().product()).unwrap_or_default();
    Tensor::from_bytes(port.dtype, &port.shape, vec![0; len].into())
        .map_err(|error| format!("{:?}: {error}", port.name))
}
