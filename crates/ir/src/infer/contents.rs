//! The elements of small integer tensors, which inference follows symbolically.

use std::sync::Arc;

use crate::{DType, Dim, Tensor, Type};

/// The most elements of an integer tensor that are followed symbolically.
pub(super) const MAX_CONTENTS: usize = 64;

/// The elements of a tensor, if it is small and holds integers.
pub(super) fn contents_of(tensor: &Tensor) -> Option<Arc<[Dim]>> {
    if tensor.len() > MAX_CONTENTS {
        return None;
    }
    Some(tensor.to_i64s()?.into_iter().map(Dim::Fixed).collect())
}

pub(super) fn holds_integers(ty: &Type) -> bool {
    ty.dtype().is_some_and(|dtype| dtype.is_integer() || dtype == DType::Bool)
}

/// Whether a value of type `ty` can have `contents`.
pub(super) fn fits(contents: &[Dim], ty: &Type) -> bool {
    let has_as_many = |shape: &[Dim]| Dim::product(shape).is(contents.len() as i64);
    holds_integers(ty) && contents.len() <= MAX_CONTENTS && ty.shape().is_some_and(has_as_many)
}

/// The elements of a small integer tensor, with its shape.
pub struct Table {
    pub(super) contents: Arc<[Dim]>,
    pub shape: Vec<usize>,
}

impl Table {
    /// The element at `coordinates`, broadcasting as NumPy does.
    pub fn at(&self, coordinates: &[usize]) -> Option<Dim> {
        let own = coordinates.get(coordinates.len().checked_sub(self.shape.len())?..)?;
        let mut flat = 0;
        for (&at, &size) in own.iter().zip(&self.shape) {
            match size {
                1 => {}
                _ if at < size => flat = flat * size + at,
                _ => return None,
            }
        }
        self.contents.get(flat).cloned()
    }
}
