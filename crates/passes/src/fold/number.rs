//! The two types that kernels compute in: f64 for floats, and i64 for integers and truth values.

use graphlathe_ir::{DType, Tensor};

/// A type that kernels compute in.
pub trait Number: Copy + PartialOrd + 'static {
    const ZERO: Self;
    const ONE: Self;

    /// The elements of `tensor`, if this type can hold them.
    fn read(tensor: &Tensor) -> Option<Vec<Self>>;
    /// A tensor of `values`, converted to `dtype`.
    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Option<Tensor>;
    /// Integers wrap around.
    fn plus(self, other: Self) -> Self;
    /// Integers wrap around.
    fn times(self, other: Self) -> Self;

    fn read_first(tensor: &Tensor) -> Option<Self> {
        Self::read(tensor)?.first().copied()
    }

    /// `None` with a NaN. Runtimes disagree about that, so it is left to them.
    fn larger(self, other: Self) -> Option<Self> {
        Some(if self.partial_cmp(&other)?.is_lt() { other } else { self })
    }

    /// `None` with a NaN.
    fn smaller(self, other: Self) -> Option<Self> {
        Some(if self.partial_cmp(&other)?.is_gt() { other } else { self })
    }
}

impl Number for f64 {
    const ZERO: f64 = 0.0;
    const ONE: f64 = 1.0;

    fn read(tensor: &Tensor) -> Option<Vec<f64>> {
        tensor.to_f64s()
    }

    /// A number that an integer type cannot hold has no defined result.
    fn write(dtype: DType, shape: &[usize], values: Vec<f64>) -> Option<Tensor> {
        if let Some((low, high)) = dtype.integer_range() {
            let range = low as f64..(high + 1) as f64;
            if !values.iter().all(|value| range.contains(&value.trunc())) {
                return None;
            }
        }
        Tensor::from_f64s(dtype, shape, values)
    }

    fn plus(self, other: f64) -> f64 {
        self + other
    }

    fn times(self, other: f64) -> f64 {
        self * other
    }
}

impl Number for i64 {
    const ZERO: i64 = 0;
    const ONE: i64 = 1;

    fn read(tensor: &Tensor) -> Option<Vec<i64>> {
        tensor.to_i64s()
    }

    fn write(dtype: DType, shape: &[usize], values: Vec<i64>) -> Option<Tensor> {
        Tensor::from_i64s(dtype, shape, values)
    }

    fn plus(self, other: i64) -> i64 {
        self.wrapping_add(other)
    }

    fn times(self, other: i64) -> i64 {
        self.wrapping_mul(other)
    }
}
