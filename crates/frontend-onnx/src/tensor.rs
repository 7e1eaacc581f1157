//! Tensors, in each of the ways that ONNX stores them.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_files::Mapping;
use graphlathe_ir::{DType, SparseTensor, Storage, Tensor};
use graphlathe_onnx_wire::{EXTERNAL, SparseTensorProto, TensorProto};
use prost::{DecodeError, Message};

use crate::error::{Error, invalid};
use crate::files::DataFiles;
use crate::notes::notes;
use crate::releasing::ReleasingBuf;

/// Makes tensors that are views of the model's files, where it has any.
pub(crate) struct TensorReader {
    /// The model's own file.
    mapping: Option<Arc<Mapping>>,
    pub files: Option<DataFiles>,
    /// See [`ReleasingBuf::released`].
    released: usize,
}

impl TensorReader {
    pub fn new(mapping: Option<Arc<Mapping>>, files: Option<DataFiles>) -> TensorReader {
        TensorReader { mapping, files, released: 0 }
    }

    /// Decodes a message, and leaves its tensors where they lie.
    pub fn decode<M: Message + Default>(&mut self, rest: Bytes) -> Result<M, DecodeError> {
        M::decode(ReleasingBuf {
            rest,
            mapping: self.mapping.as_deref(),
            released: &mut self.released,
        })
    }

    /// Reads a tensor. Its name becomes its label unless the caller has taken it as `name`.
    pub fn dense(&mut self, mut proto: TensorProto, name: &str) -> Result<Tensor, Error> {
        let part = |proto: &TensorProto| {
            format!("tensor {:?}", if name.is_empty() { &proto.name } else { name })
        };
        let tensor = self.data(&mut proto).map_err(|problem| invalid(part(&proto), problem))?;
        Ok(tensor.with_label(proto.name.into(), notes(proto.doc_string, proto.metadata_props)))
    }

    pub fn sparse(
        &mut self,
        proto: SparseTensorProto,
        name: &str,
    ) -> Result<Arc<SparseTensor>, Error> {
        let shape = shape(&proto.dims)
            .map_err(|problem| invalid(format!("sparse tensor {name:?}"), problem))?;
        let values = self.dense(proto.values.unwrap_or_default(), name)?;
        let indices = match proto.indices {
            Some(indices) => self.dense(indices, name)?,
            None => Tensor::vector::<i64>(&[]),
        };
        Ok(Arc::new(SparseTensor { shape, values, indices }))
    }

    fn data(&mut self, proto: &mut TensorProto) -> Result<Tensor, String> {
        let dtype = DType::from_code(proto.data_type.into());
        let dtype =
            dtype.ok_or_else(|| format!("its element type {} is unknown", proto.data_type))?;
        let shape = shape(&proto.dims)?;
        if proto.segment.is_some() {
            return Err("it is stored in segments, which no runtime reads".into());
        }
        if proto.data_location == EXTERNAL {
            return self.external(proto, dtype, &shape);
        }
        let tensor = if dtype == DType::Str {
            Tensor::from_strings(&shape, std::mem::take(&mut proto.string_data))
        } else if let Some(raw) = proto.raw_data.take()
            && !raw.is_empty()
        {
            if let Some(mapping) = &self.mapping
                && let Some(range) = mapping.range_of(&raw)
            {
                Tensor::view(dtype, &shape, Arc::<Mapping>::clone(mapping), range)
            } else {
                Tensor::from_bytes(dtype, &shape, raw)
            }
        } else {
            Tensor::from_bytes(dtype, &shape, typed_field(proto, dtype).into())
        };
        tensor.map_err(|error| error.to_string())
    }

    fn external(
        &mut self,
        proto: &TensorProto,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor, String> {
        let location = external_entry(proto, "location")
            .ok_or("its data is external, but no file is named")?;
        let files = self
            .files
            .as_mut()
            .ok_or("its data is in another file, so the model must be read from a path")?;
        let mapping = files.open(&location)?;
        let count = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        let start = external_number(proto, "offset")?.unwrap_or(0);
        let length = match external_number(proto, "length")? {
            // Runtimes read a length of 0 as "what the shape needs".
            None | Some(0) => dtype.byte_len(count).unwrap_or(usize::MAX),
            Some(length) => length,
        };
        let end = start.saturating_add(length);
        let size = mapping.bytes().len();
        if end > size {
            return Err(format!(
                "its data file {location:?} is truncated: it has {size} bytes, and {end} are needed"
            ));
        }
        Tensor::view(dtype, shape, mapping, start..end).map_err(|error| error.to_string())
    }
}

/// The value of a key of a tensor's external data. If the key repeats, the last one counts.
fn external_entry<'p>(proto: &'p TensorProto, key: &str) -> Option<Cow<'p, str>> {
    let entry =
        proto.external_data.iter().rfind(|entry| entry.key.as_deref() == Some(key.as_bytes()))?;
    Some(String::from_utf8_lossy(entry.value.as_deref()?))
}

fn external_number(proto: &TensorProto, key: &str) -> Result<Option<usize>, String> {
    let Some(text) = external_entry(proto, key) else { return Ok(None) };
    match text.trim().parse() {
        Ok(number) => Ok(Some(number)),
        Err(_) => Err(format!("its data {key} {text:?} is not a size")),
    }
}

fn shape(dims: &[i64]) -> Result<Vec<usize>, String> {
    dims.iter()
        .map(|&size| usize::try_from(size).map_err(|_| format!("its shape {dims:?} is negative")))
        .collect()
}

/// The raw bytes of a tensor whose elements are in one of the numeric fields.
fn typed_field(proto: &mut TensorProto, dtype: DType) -> Vec<u8> {
    /// Takes the first `width` bytes of each value.
    fn pack<T, const N: usize>(
        values: &mut Vec<T>,
        width: usize,
        bytes: fn(T) -> [u8; N],
    ) -> Vec<u8> {
        let mut packed = Vec::with_capacity(values.len() * width);
        for value in std::mem::take(values) {
            packed.extend_from_slice(&bytes(value)[..width]);
        }
        packed
    }
    match dtype {
        DType::F32 | DType::C64 => pack(&mut proto.float_data, 4, f32::to_le_bytes),
        DType::F64 | DType::C128 => pack(&mut proto.double_data, 8, f64::to_le_bytes),
        DType::I64 => pack(&mut proto.int64_data, 8, i64::to_le_bytes),
        DType::U32 | DType::U64 => pack(&mut proto.uint64_data, dtype.bits() / 8, u64::to_le_bytes),
        // Each entry is one element here, while narrower types come as packed bytes.
        DType::F6E2M3 | DType::F6E3M2 => {
            let group = |codes: &[i32]| {
                let bits = codes.iter().rev().fold(0, |bits, code| bits << 6 | (code & 63));
                bits.to_le_bytes().into_iter().take((codes.len() * 6).div_ceil(8))
            };
            proto.int32_data.chunks(4).flat_map(group).collect()
        }
        _ => pack(&mut proto.int32_data, dtype.bits().div_ceil(8), i32::to_le_bytes),
    }
}
