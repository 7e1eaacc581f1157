//! A value under construction, and what is known of it.

use graphlathe_ir::{DType, Dim, Operand, Tensor, Type, ValueId};
use graphlathe_rewrite::bounds::Bounds;

use super::builder::Builder;

/// A tensor, or a Python number as a tensor of rank 0.
#[derive(Clone, Copy)]
pub struct Val<'a> {
    pub builder: &'a Builder,
    pub id: ValueId,
}

impl From<Val<'_>> for Operand {
    fn from(value: Val<'_>) -> Operand {
        Operand::Value(value.id)
    }
}

impl Builder {
    pub(super) fn val(&self, id: ValueId) -> Val<'_> {
        Val { builder: self, id }
    }

    /// A value that nothing defines.
    pub fn placeholder(&self, ty: Type) -> Val<'_> {
        self.val(self.graph.borrow_mut().add_value(self.block(), "", ty))
    }

    /// A new input of the current block.
    pub fn input(&self, name: &str, ty: Type) -> Val<'_> {
        self.val(self.graph.borrow_mut().add_input(self.block(), name, ty))
    }

    pub fn constant(&self, tensor: Tensor) -> Val<'_> {
        self.val(self.append(|nodes| nodes.add_constant(tensor)))
    }

    /// A constant i64 scalar.
    pub fn int(&self, number: i64) -> Val<'_> {
        self.constant(Tensor::scalar(number))
    }

    /// A constant i64 vector.
    pub fn ints(&self, numbers: &[i64]) -> Val<'_> {
        self.constant(Tensor::vector(numbers))
    }
}

impl Val<'_> {
    /// For an optional operand: `bias.map(Val::id)`.
    pub fn id(self) -> ValueId {
        self.id
    }

    pub fn ty(self) -> Type {
        self.builder.graph.borrow()[self.id].ty.clone()
    }

    /// Only the result of an invalid node has none, and then the rule has failed already.
    pub fn dtype(self) -> DType {
        self.builder.graph.borrow()[self.id].ty.dtype().unwrap_or(DType::F32)
    }

    pub fn dims(self) -> Vec<Dim> {
        self.builder.graph.borrow()[self.id].ty.leaf_dims().to_vec()
    }

    pub fn rank(self) -> i64 {
        self.builder.graph.borrow()[self.id].ty.leaf_dims().len() as i64
    }

    /// `axis` counted from the front. As in PyTorch, a scalar has the axes 0 and -1.
    pub fn axis(self, axis: i64) -> Result<i64, String> {
        let rank = self.rank().max(1);
        if !(-rank..rank).contains(&axis) {
            return Err(format!("{} has no axis {axis}", self.ty()));
        }
        Ok(axis.rem_euclid(rank))
    }

    /// What is known of the size of an axis.
    pub fn dim(self, axis: i64) -> Dim {
        let Ok(axis) = self.axis(axis) else { return Dim::Unknown };
        self.dims().get(axis as usize).cloned().unwrap_or(Dim::Unknown)
    }

    /// The data of a constant that is small enough for a rule to read whole.
    pub fn constant(self) -> Option<Tensor> {
        let data = self.builder.graph.borrow().constant(self.id)?;
        if data.len() <= Tensor::CHUNK { Some(data) } else { None }
    }

    /// The value of a constant with one element.
    pub fn item(self) -> Option<f64> {
        self.constant()?.item()
    }

    /// What is known of the value of an integer scalar.
    pub fn symbolic(self) -> Dim {
        if self.rank() != 0 {
            return Dim::Unknown;
        }
        if let Some(contents) = self.builder.graph.borrow()[self.id].contents.as_deref() {
            return contents.first().cloned().unwrap_or(Dim::Unknown);
        }
        match self.constant().and_then(|data| data.to_i64s()).as_deref() {
            Some(&[number]) => Dim::Fixed(number),
            _ => Dim::Unknown,
        }
    }

    /// The value of an integer scalar, if it is the same on every run.
    pub fn fixed(self) -> Option<i64> {
        self.symbolic().fixed()
    }

    /// What its elements can be when the model's inputs are finite.
    pub fn bounds(self) -> Bounds {
        self.builder.bounds.borrow_mut().of(&self.builder.graph.borrow(), self.id)
    }

    /// Takes on the sizes that PyTorch states, which rest on guards that inference does not know.
    /// An input or a constant keeps its type.
    pub fn retype(self, stated: &Type) {
        let graph = &mut *self.builder.graph.borrow_mut();
        if graph.producer(self.id).is_none() {
            return;
        }
        let ty = &mut graph[self.id].ty;
        let more_precise = |(axis, stated): (usize, &Dim)| match ty.leaf_dims().get(axis) {
            Some(inferred) if !stated.is_known() || inferred.fixed().is_some() => inferred.clone(),
            _ => stated.clone(),
        };
        let shape = stated.leaf_dims().iter().enumerate().map(more_precise).collect();
        *ty = ty.with_shape(Some(shape));
    }
}
