//! Tensors to and from Rust numbers.

use half::{bf16, f16};

use super::{Data, Tensor, TensorError};
use crate::DType;

#[cfg(target_endian = "big")]
compile_error!("tensor data is little-endian and is read as it lies in memory");

/// A Rust type that holds one element of a [`DType`].
pub trait Element: bytemuck::Pod {
    /// The element type of a tensor of these.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}

elements!(
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64
);

impl Tensor {
    /// A copy of `values`, which must be as many as `shape` has elements.
    pub fn from_slice<T: Element>(shape: &[usize], values: &[T]) -> Result<Tensor, TensorError> {
        Tensor::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values).to_vec().into())
    }

    /// For values whose count follows from the shape; otherwise use [`Tensor::from_slice`].
    ///
    /// # Panics
    /// If `shape` does not have as many elements as `values`.
    pub fn new<T: Element>(shape: &[usize], values: impl IntoIterator<Item = T>) -> Tensor {
        let values: Vec<T> = values.into_iter().collect();
        assert_eq!(shape.iter().product::<usize>(), values.len(), "the shape must fit the values");
        let bytes = bytemuck::cast_slice(&values).to_vec();
        Tensor::unchecked(T::DTYPE, shape, Data::Owned(bytes.into()))
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Tensor {
        Tensor::new(&[], [value])
    }

    /// A tensor of rank 1, with a copy of `values`.
    pub fn vector<T: Element>(values: &[T]) -> Tensor {
        Tensor::new(&[values.len()], values.iter().copied())
    }

    /// Converts as Cast does. `None` unless `dtype` is bool or has an [`Element`].
    pub fn from_f64s(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = f64>,
    ) -> Option<Tensor> {
        let values = values.into_iter();
        Some(match dtype {
            DType::F16 => Tensor::new(shape, values.map(f16::from_f64)),
            DType::BF16 => Tensor::new(shape, values.map(bf16::from_f64)),
            DType::F32 => Tensor::new(shape, values.map(|x| x as f32)),
            DType::F64 => Tensor::new(shape, values),
            DType::U64 => Tensor::new(shape, values.map(|x| x as u64)),
            DType::Bool => {
                Tensor::integers(dtype, shape, &mut values.map(|x| i64::from(x != 0.0)))?
            }
            _ => Tensor::integers(dtype, shape, &mut values.map(|x| x as i64))?,
        })
    }

    /// Converts as Cast does. `None` unless `dtype` is bool or has an [`Element`].
    pub fn from_i64s(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = i64>,
    ) -> Option<Tensor> {
        match dtype {
            DType::F32 => Some(Tensor::new(shape, values.into_iter().map(|x| x as f32))),
            _ if dtype.is_float() => {
                Tensor::from_f64s(dtype, shape, values.into_iter().map(|x| x as f64))
            }
            _ => Tensor::integers(dtype, shape, &mut values.into_iter()),
        }
    }

    fn integers(
        dtype: DType,
        shape: &[usize],
        values: &mut dyn Iterator<Item = i64>,
    ) -> Option<Tensor> {
        let bits = match (dtype, dtype.bits()) {
            (DType::Bool, _) => Tensor::new(shape, values.map(|x| u8::from(x != 0))),
            _ if !dtype.is_integer() => return None,
            (_, 8) => Tensor::new(shape, values.map(|x| x as u8)),
            (_, 16) => Tensor::new(shape, values.map(|x| x as u16)),
            (_, 32) => Tensor::new(shape, values.map(|x| x as u32)),
            (_, 64) => Tensor::new(shape, values),
            _ => return None,
        };
        Some(Tensor::unchecked(dtype, shape, bits.0.data.clone()))
    }

    /// The elements, if they are of type `T`.
    pub fn to_vec<T: Element>(&self) -> Option<Vec<T>> {
        (self.dtype() == T::DTYPE).then(|| self.release_after(|| decode(&self.bytes(), |x: T| x)))
    }

    /// The elements of a bool tensor or one of whole-byte integers, if they all fit.
    pub fn to_i64s(&self) -> Option<Vec<i64>> {
        if !self.dtype().is_integer() && self.dtype() != DType::Bool {
            return None;
        }
        self.release_after(|| integers(self.dtype(), &self.bytes()))
    }

    /// The elements of a bool tensor or one that has an [`Element`].
    pub fn to_f64s(&self) -> Option<Vec<f64>> {
        self.release_after(|| self.read_f64s(0..self.len()))
    }

    /// The first `count` of what [`Tensor::to_f64s`] gives, or all if there are fewer.
    pub fn head(&self, count: usize) -> Option<Vec<f64>> {
        self.release_after(|| self.read_f64s(0..self.len().min(count)))
    }

    /// A range of what [`Tensor::to_f64s`] gives. Its pages stay until [`Tensor::release`].
    pub fn read_f64s(&self, elements: std::ops::Range<usize>) -> Option<Vec<f64>> {
        let bytes = self.read(elements);
        Some(match self.dtype() {
            DType::F16 => decode(&bytes, f16::to_f64),
            DType::BF16 => decode(&bytes, bf16::to_f64),
            DType::F32 => decode(&bytes, |x: f32| f64::from(x)),
            DType::F64 => decode(&bytes, |x: f64| x),
            DType::U64 => decode(&bytes, |x: u64| x as f64),
            dtype => integers(dtype, &bytes)?.into_iter().map(|x| x as f64).collect(),
        })
    }

    /// The value of a tensor with one element, of any rank.
    pub fn item(&self) -> Option<f64> {
        if self.len() == 1 { self.to_f64s()?.pop() } else { None }
    }
}

fn integers(dtype: DType, bytes: &[u8]) -> Option<Vec<i64>> {
    Some(match dtype {
        DType::Bool => decode(bytes, |x: u8| i64::from(x != 0)),
        DType::U8 => decode::<u8, _>(bytes, i64::from),
        DType::I8 => decode::<i8, _>(bytes, i64::from),
        DType::U16 => decode::<u16, _>(bytes, i64::from),
        DType::I16 => decode::<i16, _>(bytes, i64::from),
        DType::U32 => decode::<u32, _>(bytes, i64::from),
        DType::I32 => decode::<i32, _>(bytes, i64::from),
        DType::I64 => decode(bytes, |x: i64| x),
        DType::U64 => {
            decode(bytes, |x: u64| i64::try_from(x).ok()).into_iter().collect::<Option<_>>()?
        }
        _ => return None,
    })
}

/// Mapped bytes are mostly misaligned, so they are never cast to a slice of `T`.
fn decode<T: Element, U>(bytes: &[u8], map: impl Fn(T) -> U) -> Vec<U> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).map(map).collect()
}
