//! Constant tensors. Their data is a view of shared storage, an owned buffer or a deferred recipe.

mod convert;
mod deferred;
mod element;
mod magnitudes;
mod recipe;
mod residence;
mod storage;

use std::borrow::Cow;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use crate::{DType, Name, Notes, Type};
pub use element::Element;
pub use magnitudes::Magnitudes;
use recipe::Recipe;
pub use storage::Storage;

/// An immutable tensor that is cheap to clone. Elements are row-major and little-endian, and
/// those narrower than a byte are packed from the low bits up.
#[derive(Clone)]
pub struct Tensor(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    dtype: DType,
    shape: Box<[usize]>,
    data: Data,
    label: Option<Box<(Name, Notes)>>,
    partial_hash: OnceLock<u64>,
}

#[derive(Clone)]
enum Data {
    Owned(Bytes),
    View(Arc<dyn Storage>, Range<usize>),
    Strings(Arc<[Bytes]>),
    Derived(Tensor, Recipe<Tensor>),
}

/// The nonzero elements of a tensor, as ONNX stores them.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseTensor {
    /// Of the dense tensor.
    pub shape: Vec<usize>,
    /// A vector of the elements that are stored.
    pub values: Tensor,
    /// Flat positions, or one row of coordinates for each value.
    pub indices: Tensor,
}

/// Why data does not make a tensor.
#[derive(Debug, thiserror::Error)]
pub enum TensorError {
    /// The number of elements overflows.
    #[error("the shape {0:?} has too many elements")]
    TooLarge(Vec<usize>),
    /// There is more or less data than the shape needs.
    #[error("its shape needs {expected} {unit} of data, but it has {found}")]
    WrongLength {
        /// What the shape needs.
        expected: usize,
        /// What was given.
        found: usize,
        /// `bytes` or `strings`.
        unit: &'static str,
    },
}

impl Tensor {
    /// How many elements are read at once when a large tensor is streamed.
    pub const CHUNK: usize = 1 << 18;

    /// Takes `bytes` without a copy. They must be exactly as many as the shape needs.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Tensor, TensorError> {
        Tensor::checked(dtype, shape, bytes.len(), Data::Owned(bytes))
    }

    /// Views `range`, which must lie inside `storage`.
    pub fn view(
        dtype: DType,
        shape: &[usize],
        storage: Arc<dyn Storage>,
        range: Range<usize>,
    ) -> Result<Tensor, TensorError> {
        let found = storage.bytes().get(range.clone()).map_or(0, <[u8]>::len);
        Tensor::checked(dtype, shape, found, Data::View(storage, range))
    }

    /// A tensor of [`DType::Str`], with one string for each element.
    pub fn from_strings(shape: &[usize], strings: Vec<Bytes>) -> Result<Tensor, TensorError> {
        Tensor::checked(DType::Str, shape, strings.len(), Data::Strings(strings.into()))
    }

    fn checked(
        dtype: DType,
        shape: &[usize],
        found: usize,
        data: Data,
    ) -> Result<Tensor, TensorError> {
        let too_large = || TensorError::TooLarge(shape.to_vec());
        // Zeros are left out, so that no partial product can overflow later either.
        let room = shape.iter().try_fold(128, |n: usize, &dim| n.checked_mul(dim.max(1)));
        room.ok_or_else(too_large)?;
        let count = shape.iter().product();
        let (expected, unit) = match data {
            Data::Strings(_) => (count, "strings"),
            _ if dtype == DType::Str => {
                return Err(TensorError::WrongLength {
                    expected: count,
                    found: 0,
                    unit: "strings",
                });
            }
            _ => (dtype.byte_len(count).ok_or_else(too_large)?, "bytes"),
        };
        if expected != found {
            return Err(TensorError::WrongLength { expected, found, unit });
        }
        Ok(Tensor::unchecked(dtype, shape, data))
    }

    fn unchecked(dtype: DType, shape: &[usize], data: Data) -> Tensor {
        Tensor(Arc::new(Inner {
            dtype,
            shape: shape.into(),
            data,
            label: None,
            partial_hash: OnceLock::new(),
        }))
    }

    /// The type of its elements as they are read, which for a recipe may not be that of its source.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// Empty for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// The type of a value that holds it.
    pub fn ty(&self) -> Type {
        Type::tensor(self.dtype(), self.shape().iter().map(|&n| n as i64))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether some axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of its data, without computing a recipe. For strings, the sum of their lengths.
    pub fn byte_len(&self) -> usize {
        match self.strings() {
            Some(strings) => strings.iter().map(Bytes::len).sum(),
            None => self.byte_range(0..self.len()).end,
        }
    }

    /// The name and notes that a tensor inside an attribute can carry.
    pub fn label(&self) -> Option<&(Name, Notes)> {
        self.0.label.as_deref()
    }

    /// The same data with another [`Tensor::label`]. An empty name and empty notes remove it.
    pub fn with_label(mut self, name: Name, notes: Notes) -> Tensor {
        let empty = name.is_empty() && notes.is_empty();
        if !empty || self.label().is_some() {
            Arc::make_mut(&mut self.0).label =
                if empty { None } else { Some(Box::new((name, notes))) };
        }
        self
    }

    /// The same elements in another shape, if that has as many.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Tensor> {
        let count = shape.iter().try_fold(1, |n: usize, &dim| n.checked_mul(dim))?;
        if count != self.len() {
            return None;
        }
        Some(Tensor::unchecked(self.dtype(), shape, self.0.data.clone()))
    }

    /// The elements, if they are strings.
    pub fn strings(&self) -> Option<&[Bytes]> {
        match &self.0.data {
            Data::Strings(strings) => Some(strings),
            _ => None,
        }
    }

    /// The bytes, if they exist already: not for a recipe.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match &self.0.data {
            Data::Owned(bytes) => Some(bytes),
            Data::View(storage, range) => Some(&storage.bytes()[range.clone()]),
            Data::Strings(_) | Data::Derived(..) => None,
        }
    }

    /// All bytes, with no promise about their alignment. Empty for strings.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        self.read(0..self.len())
    }

    /// The bytes of a range of elements, which must start on a byte.
    pub fn read(&self, elements: Range<usize>) -> Cow<'_, [u8]> {
        let range = self.byte_range(elements.clone());
        if let Some(bytes) = self.as_bytes() {
            return Cow::Borrowed(&bytes[range]);
        }
        let mut bytes = vec![0; range.len()];
        self.read_into(elements, &mut bytes);
        Cow::Owned(bytes)
    }

    /// Like [`Tensor::read`], into a buffer of exactly the right length.
    pub fn read_into(&self, elements: Range<usize>, out: &mut [u8]) {
        match &self.0.data {
            Data::Derived(source, recipe) => recipe.read_into(source, self.dtype(), elements, out),
            Data::Strings(_) => {}
            Data::Owned(_) | Data::View(..) => out.copy_from_slice(&self.read(elements)),
        }
    }

    /// Ranges of [`Tensor::CHUNK`] elements that cover the tensor.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        let len = self.len();
        (0..len).step_by(Tensor::CHUNK).map(move |start| start..len.min(start + Tensor::CHUNK))
    }

    /// A hash of the type and of the elements at both ends, so that equal tensors have equal ones.
    pub fn partial_hash(&self) -> u64 {
        const SAMPLE: usize = 64;
        *self.0.partial_hash.get_or_init(|| {
            let head = 0..self.len().min(SAMPLE);
            // A multiple of eight elements starts on a byte, however they are packed.
            let tail = self.len().saturating_sub(SAMPLE) / 8 * 8..self.len();
            let ends = [self.read(head.clone()), self.read(tail.clone())];
            let key = (self.dtype(), self.shape(), self.strings(), ends);
            let hash = rustc_hash::FxBuildHasher.hash_one(key);
            self.release(head);
            self.release(tail);
            hash
        })
    }

    /// Says that a range of elements will not be read again soon. They can still be read.
    ///
    /// This is for a reader that none of [`Tensor::read_once`] and its like suits, such as one that lends the bytes out.
    pub fn release(&self, elements: Range<usize>) {
        match &self.0.data {
            Data::View(storage, view) => {
                let range = self.byte_range(elements);
                storage.release(view.start + range.start..view.start + range.end);
            }
            Data::Derived(source, recipe) => recipe.release(source, elements),
            Data::Owned(_) | Data::Strings(_) => {}
        }
    }

    fn byte_range(&self, elements: Range<usize>) -> Range<usize> {
        let bits = self.dtype().bits();
        elements.start * bits / 8..(elements.end * bits).div_ceil(8)
    }
}

impl recipe::Source for Tensor {
    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn count(&self) -> usize {
        self.len()
    }

    fn read(&self, elements: Range<usize>) -> Cow<'_, [u8]> {
        self.read(elements)
    }

    fn read_into(&self, elements: Range<usize>, out: &mut [u8]) {
        self.read_into(elements, out);
    }

    fn release(&self, elements: Range<usize>) {
        self.release(elements);
    }
}

/// Bit for bit, however the data is stored.
impl PartialEq for Tensor {
    fn eq(&self, other: &Tensor) -> bool {
        if Arc::ptr_eq(&self.0, &other.0) {
            return true;
        }
        let has_same_bytes = |chunk: Range<usize>| {
            self.read_once(chunk.clone(), |own| other.read_once(chunk, |others| own == others))
        };
        self.dtype() == other.dtype()
            && self.shape() == other.shape()
            && self.strings() == other.strings()
            && self.chunks().all(has_same_bytes)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.ty())
    }
}

impl SparseTensor {
    /// The type of the dense tensor that this stands for.
    pub fn ty(&self) -> Type {
        Type::tensor(self.values.dtype(), self.shape.iter().map(|&n| n as i64))
    }
}
