//! What a kernel is given, and the ways in which it reads operands and makes results.

use graphlathe_ir::{DType, Graph, Node, NodeId, Tensor, Type};
use ndarray::{ArrayD, Dimension, IxDyn};

use super::number::Number;

/// The most elements of an operand or a result that a kernel computes on.
pub const MAX_ELEMENTS: usize = 1 << 20;

/// The results of a node. `None` if its types or values are not supported.
pub type Results = Option<Vec<Tensor>>;
/// Computes one operator, or several alike.
pub type Kernel = fn(&Call<'_>) -> Results;

/// Makes a [`Kernel`] of a function that is generic over [`Number`]. The first input decides whether
/// it computes on floats or on integers.
macro_rules! on_floats_or_integers {
    ($kernel:ident) => {
        |call| if call.is_float(0) { $kernel::<f64>(call) } else { $kernel::<i64>(call) }
    };
}
pub(super) use on_floats_or_integers;

/// A node with its constant inputs and the inferred types of its results.
pub struct Call<'a> {
    pub node: &'a Node,
    pub inputs: Vec<Option<Tensor>>,
    results: Vec<&'a Type>,
}

impl<'a> Call<'a> {
    /// `None` unless all inputs are constant or absent.
    pub fn new(graph: &'a Graph, node: NodeId) -> Option<Call<'a>> {
        let node = &graph[node];
        let mut inputs = Vec::new();
        for &input in node.inputs() {
            inputs.push(match input {
                Some(value) => Some(graph.constant(value)?),
                None => None,
            });
        }
        let results = node.outputs().iter().map(|&output| match output {
            Some(value) => &graph[value].ty,
            None => &Type::Unknown,
        });
        Some(Call { node, inputs, results: results.collect() })
    }

    /// The most elements that an operand or a result is known to have. An empty axis counts as 1,
    /// since a kernel may still loop over the others.
    pub fn most_elements(&self) -> usize {
        let count =
            |shape: &[usize]| shape.iter().map(|&size| size.max(1)).fold(1, usize::saturating_mul);
        let operands = self.inputs.iter().flatten().map(|tensor| count(tensor.shape()));
        let results = self.results.iter().filter_map(|ty| Some(count(&ty.fixed_shape()?)));
        operands.chain(results).max().unwrap_or(0)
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

    /// The shape of a result.
    pub fn shape(&self, result: usize) -> Option<Vec<usize>> {
        self.results.get(result)?.fixed_shape()
    }

    /// The element type of a result.
    pub fn dtype(&self, result: usize) -> Option<DType> {
        self.results.get(result)?.dtype()
    }

    /// An axis of the first input, counted from the front.
    pub fn axis(&self, axis: i64) -> Option<usize> {
        from_front(axis, self.input(0)?.shape().len())
    }

    /// The attribute `axis`, counted from the front of the first input.
    pub fn own_axis(&self) -> Option<usize> {
        self.axis(self.node.int("axis")?)
    }

    /// A result from its elements in order.
    pub fn result<T: Number>(
        &self,
        index: usize,
        values: impl IntoIterator<Item = T>,
    ) -> Option<Tensor> {
        let shape = self.shape(index)?;
        let values: Vec<T> = values.into_iter().collect();
        if shape.iter().product::<usize>() != values.len() {
            return None;
        }
        T::write(self.dtype(index)?, &shape, values)
    }

    /// Like [`Call::result`], as a kernel with one result returns it.
    pub fn only_result<T: Number>(&self, values: impl IntoIterator<Item = T>) -> Results {
        Some(vec![self.result(0, values)?])
    }

    /// For each element of an input, its position among the elements of all inputs. Operators that
    /// only move data rearrange these, and so work for every element type.
    pub fn positions(&self, input: usize) -> Option<ArrayD<usize>> {
        let first: usize = self.inputs.get(..input)?.iter().flatten().map(Tensor::len).sum();
        let tensor = self.input(input)?;
        ArrayD::from_shape_vec(IxDyn(tensor.shape()), (first..first + tensor.len()).collect()).ok()
    }

    /// A tensor of the elements at `positions`, which [`Call::positions`] has numbered. A position
    /// past all inputs gives zero.
    pub fn pick(&self, shape: &[usize], positions: impl Iterator<Item = usize>) -> Option<Tensor> {
        let dtype = self.dtype(0)?;
        if dtype.bits() < 8 {
            return None;
        }
        let width = dtype.bits() / 8;
        let mut elements = Vec::new();
        for tensor in self.inputs.iter().flatten() {
            if tensor.dtype() == dtype {
                elements.extend_from_slice(&tensor.bytes());
            } else {
                // Indices and sizes are never picked, but they have positions too.
                elements.resize(elements.len() + tensor.len() * width, 0);
            }
        }
        let position_of_zero = elements.len() / width;
        elements.resize(elements.len() + width, 0);
        let element =
            |position: usize| &elements[position.min(position_of_zero) * width..][..width];
        let bytes: Vec<u8> = positions.flat_map(element).copied().collect();
        Tensor::from_bytes(dtype, shape, bytes.into()).ok()
    }

    /// The only result. `position` says for each of its coordinates where the element comes from.
    pub fn pick_each(&self, position: impl Fn(&[usize]) -> Option<usize>) -> Results {
        let shape = self.shape(0)?;
        let coordinates = ndarray::indices(IxDyn(&shape)).into_iter();
        let positions: Vec<_> =
            coordinates.map(|at| position(at.slice())).collect::<Option<_>>()?;
        Some(vec![self.pick(&shape, positions.into_iter())?])
    }
}

/// An index or an axis that may count from the back, counted from the front. `None` if it is out of
/// range.
pub fn from_front(index: i64, size: usize) -> Option<usize> {
    let index = if index < 0 { index + size as i64 } else { index };
    if (0..size as i64).contains(&index) { Some(index as usize) } else { None }
}
