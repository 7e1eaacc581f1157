//! Tensors to and from ONNX Runtime's values.

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use graphlathe_ir::evaluate::Datum;
use graphlathe_ir::{Bytes, DType, Tensor};
use ort::memory::{Allocator, MemoryInfo};
use ort::value::{
    DynTensor, DynTensorValueType, DynValue, DynValueTypeMarker, TensorElementType, ValueType,
};
use ort::{AsPointer, Error, Result};

/// The element types that both sides have.
const TYPES: [(DType, TensorElementType); 26] = {
    use TensorElementType::*;
    [
        (DType::F32, Float32),
        (DType::U8, Uint8),
        (DType::I8, Int8),
        (DType::U16, Uint16),
        (DType::I16, Int16),
        (DType::I32, Int32),
        (DType::I64, Int64),
        (DType::Str, String),
        (DType::Bool, Bool),
        (DType::F16, Float16),
        (DType::F64, Float64),
        (DType::U32, Uint32),
        (DType::U64, Uint64),
        (DType::C64, Complex64),
        (DType::C128, Complex128),
        (DType::BF16, Bfloat16),
        (DType::F8E4M3FN, Float8E4M3FN),
        (DType::F8E4M3FNUZ, Float8E4M3FNUZ),
        (DType::F8E5M2, Float8E5M2),
        (DType::F8E5M2FNUZ, Float8E5M2FNUZ),
        (DType::U4, Uint4),
        (DType::I4, Int4),
        (DType::F4E2M1, Float4E2M1),
        (DType::F8E8M0, Float8E8M0),
        (DType::U2, Uint2),
        (DType::I2, Int2),
    ]
};

/// A value that points into borrowed bytes.
pub(crate) struct Lent<'a>(DynValue, PhantomData<&'a [u8]>);

impl Deref for Lent<'_> {
    type Target = DynValue;

    fn deref(&self) -> &DynValue {
        &self.0
    }
}

/// `bytes` are the elements of `tensor`, aligned.
#[allow(unsafe_code)]
pub(crate) fn lend<'a>(tensor: &Tensor, bytes: &'a [u8]) -> Result<Lent<'a>> {
    let shape: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
    if let Some(strings) = tensor.strings() {
        let strings: Vec<_> =
            strings.iter().map(|string| String::from_utf8_lossy(string).into_owned()).collect();
        return Ok(Lent(
            ort::value::Tensor::from_string_array((shape, strings.as_slice()))?.into_dyn(),
            PhantomData,
        ));
    }
    let element = element_type(tensor.dtype())?;
    let memory = MemoryInfo::default();
    let mut value = ptr::null_mut();
    // SAFETY: the runtime checks the length against the shape, and only reads its inputs.
    // `Lent` keeps `bytes` borrowed for as long as the value, which it owns, exists.
    unsafe {
        let create = ort::api().CreateTensorWithDataAsOrtValue;
        let data = bytes.as_ptr().cast_mut().cast();
        Error::result_from_status(create(
            memory.ptr(),
            data,
            bytes.len(),
            shape.as_ptr(),
            shape.len(),
            element.into(),
            &mut value,
        ))?;
        let value = NonNull::new(value).ok_or_else(|| Error::new("it made no tensor"))?;
        Ok(Lent(DynValue::from_ptr(value, Some(&Allocator::default())), PhantomData))
    }
}

/// A value with its own copy of a numeric tensor, on the host.
#[allow(unsafe_code)]
pub(crate) fn copy(tensor: &Tensor) -> Result<DynValue> {
    let shape: Vec<i64> = tensor.shape().iter().map(|&size| size as i64).collect();
    let mut value = DynTensor::new(&Allocator::default(), element_type(tensor.dtype())?, shape)?;
    if tensor.strings().is_some() {
        return Err(Error::new("tensors of strings cannot be held"));
    }
    if !tensor.is_empty() {
        // SAFETY: the value is new, on the host, and has the tensor's type and shape.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(value.data_ptr_mut().cast(), tensor.byte_len())
        };
        tensor.read_into(0..tensor.len(), bytes);
    }
    Ok(value.into_dyn())
}

fn element_type(dtype: DType) -> Result<TensorElementType> {
    let known = TYPES.iter().find(|(own, _)| *own == dtype).map(|(_, element)| *element);
    known.ok_or_else(|| Error::new(format!("{dtype} tensors cannot be passed to it")))
}

pub(crate) fn datum(value: &DynValue) -> Result<Datum> {
    match value.dtype() {
        ValueType::Tensor { .. } => tensor(value).map(Datum::Tensor),
        ValueType::Sequence(_) => {
            let elements = value.try_extract_sequence::<DynValueTypeMarker>()?;
            elements.iter().map(datum).collect::<Result<_>>().map(Datum::Sequence)
        }
        ValueType::Map { key: TensorElementType::String, .. } => {
            map(value.try_extract_key_values::<String, f32>()?, |keys| strings(&[keys.len()], keys))
        }
        ValueType::Map { .. } => {
            map(value.try_extract_key_values::<i64, f32>()?, |keys| Ok(Tensor::vector(&keys)))
        }
        ValueType::Optional(_) => Ok(Datum::Absent),
    }
}

fn map<K: Ord>(
    mut entries: Vec<(K, f32)>,
    keys: impl FnOnce(Vec<K>) -> Result<Tensor>,
) -> Result<Datum> {
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    let (names, values): (Vec<K>, Vec<f32>) = entries.into_iter().unzip();
    Ok(Datum::Map(keys(names)?, Tensor::vector(&values)))
}

fn strings(shape: &[usize], strings: Vec<String>) -> Result<Tensor> {
    Tensor::from_strings(shape, strings.into_iter().map(Bytes::from).collect())
        .map_err(|error| Error::new(error.to_string()))
}

#[allow(unsafe_code)]
pub(crate) fn tensor(value: &DynValue) -> Result<Tensor> {
    let value = value.view().downcast::<DynTensorValueType>()?;
    if !value.memory_info().is_cpu_accessible() {
        return Err(Error::new("it is not in the host's memory"));
    }
    let shape: Vec<usize> = value.shape().iter().map(|&size| size as usize).collect();
    let (dtype, _) = TYPES
        .iter()
        .find(|(_, element)| element == value.data_type())
        .ok_or_else(|| Error::new("its type is unknown"))?;
    if *dtype == DType::Str {
        return strings(&shape, value.try_extract_strings()?.1);
    }
    let bytes = match dtype.byte_len(shape.iter().product()).unwrap_or(0) {
        0 => Bytes::new(),
        // SAFETY: the tensor is in host memory, and has the size of its shape.
        len => Bytes::copy_from_slice(unsafe {
            std::slice::from_raw_parts(value.data_ptr().cast(), len)
        }),
    };
    Tensor::from_bytes(*dtype, &shape, bytes).map_err(|error| Error::new(error.to_string()))
}
