//! What kernels compute on: floats as f64, integers and truth values as i64, and positions.

use graphlathe_ir::{DType, Graph, Node, NodeId, Tensor, Type};
use ndarray::{ArrayD, IxDyn};

/// `None` if the types or values are not supported.
pub type Kernel = fn(&Call<'_>) -> Option<Vec<Tensor>>;

/// A type that kernels compute in.
pub trait Number: Copy + PartialOrd + 'static {
    const ZERO: Self;
    const ONE: Self;
    fn read(tensor: &Tensor) -> Option<Vec<Self>>;
    fn write(dtype: DType, shape: &[usize], values: Vec<Self>) -> Option<Tensor>;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// Runtimes disagree about NaN, so it is left to them.
    fn larger(self, other: Self) -> Option<Self> {
        Some(if self.partial_cmp(&other)?.is_lt() { other } else { self })
    }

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
        let fits = |(low, high): (i128, i128)| {
            values
                .iter()
                .all(|&value| value.trunc() >= low as f64 && value.trunc() < (high + 1) as f64)
        };
        if !dtype.integer_range().is_none_or(fits) {
            return None;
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

/// A node with its constant inputs and the inferred types of its results.
pub struct Call<'a> {
    pub node: &'a Node,
    pub inputs: Vec<Option<Tensor>>,
    results: Vec<&'a Type>,
}

impl<'a> Call<'a> {
    pub fn new(graph: &'a Graph, node: NodeId) -> Option<Call<'a>> {
        let node = &graph[node];
        let inputs = node
            .inputs()
            .iter()
            .map(|input| input.map_or(Some(None), |value| graph.constant(value).map(Some)));
        let results = node
            .outputs()
            .iter()
            .map(|output| output.map_or(&Type::Unknown, |value| &graph[value].ty));
        Some(Call { node, inputs: inputs.collect::<Option<_>>()?, results: results.collect() })
    }

    /// The most elements that an operand or a result is known to have, or that its axes span.
    pub fn largest(&self) -> usize {
        let span = |shape: &[usize]| {
            shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size.max(1)))
        };
        let results =
            self.results.iter().filter_map(|ty| ty.fixed_shape()).map(|shape| span(&shape));
        self.inputs
            .iter()
            .flatten()
            .map(|tensor| span(tensor.shape()))
            .chain(results)
            .max()
            .unwrap_or(0)
    }

    pub fn input(&self, index: usize) -> Option<&Tensor> {
        self.inputs.get(index)?.as_ref()
    }

    pub fn is_float(&self, input: usize) -> bool {
        self.input(input).is_some_and(|tensor| tensor.dtype().is_float())
    }

    pub fn array<T: Number>(&self, input: usize) -> Option<ArrayD<T>> {
        let tensor = self.input(input)?;
        ArrayD::from_shape_vec(tensor.shape(), T::read(tensor)?).ok()
    }

    /// An input's elements, broadcast to the shape of the first result.
    pub fn broadcast<T: Number>(&self, input: usize) -> Option<Vec<T>> {
        Some(self.array::<T>(input)?.broadcast(self.shape(0)?)?.iter().copied().collect())
    }

    pub fn ints(&self, input: usize) -> Option<Vec<i64>> {
        self.input(input)?.to_i64s()
    }

    pub fn shape(&self, result: usize) -> Option<Vec<usize>> {
        self.results.get(result)?.fixed_shape()
    }

    pub fn dtype(&self, result: usize) -> Option<DType> {
        self.results.get(result)?.dtype()
    }

    /// An axis of the first input, counted from the front.
    pub fn axis(&self, axis: i64) -> Option<usize> {
        wrapped(axis, self.input(0)?.shape().len())
    }

    pub fn own_axis(&self) -> Option<usize> {
        self.axis(self.node.int("axis")?)
    }

    /// A result from its elements in order.
    pub fn result<T: Number>(
        &self,
        index: usize,
        values: impl IntoIterator<Item = T>,
    ) -> Option<Tensor> {
        let (shape, values): (_, Vec<T>) = (self.shape(index)?, values.into_iter().collect());
        if shape.iter().product::<usize>() != values.len() {
            return None;
        }
        T::write(self.dtype(index)?, &shape, values)
    }

    pub fn only_result<T: Number>(
        &self,
        values: impl IntoIterator<Item = T>,
    ) -> Option<Vec<Tensor>> {
        Some(vec![self.result(0, values)?])
    }

    /// For each element of an input, its position among the elements of all inputs. Operators that
    /// only move data rearrange these, and so work for every element type.
    pub fn positions(&self, input: usize) -> Option<ArrayD<usize>> {
        let first: usize = self.inputs.get(..input)?.iter().flatten().map(Tensor::len).sum();
        let tensor = self.input(input)?;
        ArrayD::from_shape_vec(IxDyn(tensor.shape()), (first..first + tensor.len()).collect()).ok()
    }

    /// The elements at `positions`, in `shape`. A position past all inputs gives zero.
    pub fn pick(
        &self,
        shape: &[usize],
        positions: impl IntoIterator<Item = usize>,
    ) -> Option<Tensor> {
        let dtype = self.dtype(0)?;
        if dtype.bits() < 8 {
            return None;
        }
        let width = dtype.bits() / 8;
        let mut pool = Vec::new();
        for tensor in self.inputs.iter().flatten() {
            if tensor.dtype() == dtype {
                pool.extend_from_slice(&tensor.bytes())
            } else {
                pool.resize(pool.len() + tensor.len() * width, 0)
            }
        }
        pool.resize(pool.len() + width, 0);
        let last = pool.len() / width - 1;
        let bytes: Vec<u8> = positions
            .into_iter()
            .flat_map(|position| &pool[position.min(last) * width..][..width])
            .copied()
            .collect();
        Tensor::from_bytes(dtype, shape, bytes.into()).ok()
    }

    /// The only result, from the position that each of its coordinates takes its element from.
    pub fn pick_each(&self, position: impl Fn(&[usize]) -> Option<usize>) -> Option<Vec<Tensor>> {
        let shape = self.shape(0)?;
        let positions: Option<Vec<_>> = ndarray::indices(IxDyn(&shape))
            .into_iter()
            .map(|at| position(ndarray::Dimension::slice(&at)))
            .collect();
        Some(vec![self.pick(&shape, positions?)?])
    }
}

/// An index or axis that may count from the back.
pub fn wrapped(index: i64, size: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + size as i64 } else { index })
        .ok()
        .filter(|&index| index < size)
}
