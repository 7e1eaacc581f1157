//! A value under construction: what is known of it, and arithmetic on it.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use graphlathe_ir::{DType, Dim, Tensor, Type, ValueId};
use graphlathe_rewrite::bounds::Bounds;

use super::{Builder, Operand, op};

/// A tensor, or a Python number as a tensor of rank 0.
#[derive(Clone, Copy)]
pub struct Val<'a> {
    pub builder: &'a Builder,
    pub id: ValueId,
}

impl<'a> Val<'a> {
    pub fn ty(self) -> Type {
        self.builder.graph.borrow()[self.id].ty.clone()
    }

    /// Only the result of an invalid node has none, and then the rule has failed already.
    pub fn dtype(self) -> DType {
        self.ty().dtype().unwrap_or(DType::F32)
    }

    pub fn dims(self) -> Vec<Dim> {
        self.ty().leaf_dims().to_vec()
    }

    pub fn rank(self) -> i64 {
        self.ty().leaf_dims().len() as i64
    }

    /// `axis` counted from the front. As in PyTorch, a scalar has the axes 0 and -1.
    pub fn axis(self, axis: i64) -> Result<i64, String> {
        let rank = self.rank().max(1);
        match (-rank..rank).contains(&axis) {
            true => Ok(axis.rem_euclid(rank)),
            false => Err(format!("{} has no axis {axis}", self.ty())),
        }
    }

    /// What is known of the size of an axis.
    pub fn dim(self, axis: i64) -> Dim {
        let dim = self.axis(axis).ok().and_then(|axis| self.dims().get(axis as usize).cloned());
        dim.unwrap_or(Dim::Unknown)
    }

    /// The data of a constant that is small enough for a rule to read whole.
    pub fn constant(self) -> Option<Tensor> {
        self.builder.graph.borrow().constant(self.id).filter(|data| data.len() <= Tensor::CHUNK)
    }

    /// The value of a constant with one element.
    pub fn item(self) -> Option<f64> {
        self.constant()?.item()
    }

    /// What is known of the value of an integer scalar.
    pub fn symbolic(self) -> Dim {
        let contents = || match self.builder.graph.borrow()[self.id].contents.as_deref() {
            Some(contents) => contents.first().cloned(),
            None => self.constant()?.to_i64s()?.pop().map(Dim::Fixed),
        };
        (self.rank() == 0).then(contents).flatten().unwrap_or(Dim::Unknown)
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
    pub fn retype(self, stated: &Type) {
        let (own, stated) = (self.dims(), stated.leaf_dims());
        let better = |(axis, dim): (usize, &Dim)| match own.get(axis) {
            Some(inferred) if !dim.is_known() || inferred.fixed().is_some() => inferred.clone(),
            _ => dim.clone(),
        };
        let ty = self.ty().with_shape(Some(stated.iter().enumerate().map(better).collect()));
        let graph = &mut *self.builder.graph.borrow_mut();
        if graph.producer(self.id).is_some() {
            graph[self.id].ty = ty;
        }
    }

    /// A scalar of the same type.
    pub fn like(self, number: f64) -> Val<'a> {
        self.builder.scalar(self.dtype(), number)
    }

    /// A constant scalar stays a constant.
    pub fn cast(self, dtype: DType) -> Val<'a> {
        match self.rank() {
            _ if self.ty().dtype() == Some(dtype) => self,
            0 => self.cast_now(dtype),
            _ => op!(Cast(self; to = dtype)),
        }
    }

    /// A small constant stays a constant.
    pub fn cast_now(self, dtype: DType) -> Val<'a> {
        if self.dtype() == dtype {
            return self;
        }
        let converted = self.constant().and_then(|tensor| match tensor.to_i64s() {
            Some(integers) => Tensor::from_i64s(dtype, tensor.shape(), integers),
            None => Tensor::from_f64s(dtype, tensor.shape(), tensor.to_f64s()?),
        });
        converted
            .map_or_else(|| op!(Cast(self; to = dtype)), |tensor| self.builder.constant(tensor))
    }

    /// In f32 if this has a half type, as PyTorch accumulates.
    pub fn widened(self) -> Val<'a> {
        if self.dtype().is_half() { self.cast(DType::F32) } else { self }
    }

    /// Applies an operator that has one input and no attribute.
    pub fn apply(self, name: &str) -> Val<'a> {
        self.builder.emit(name, vec![self.into()], Vec::new(), 1)[0]
    }

    /// Applies an operator that has two inputs and no attribute.
    pub fn combine(self, name: &str, other: impl Into<Operand<'a>>) -> Val<'a> {
        self.builder.emit(name, vec![self.into(), other.into()], Vec::new(), 1)[0]
    }

    /// Applies a reduction. With no axes it changes nothing.
    pub fn reduce(self, name: &str, axes: &[i64], keep: bool) -> Val<'a> {
        if axes.is_empty() {
            return self;
        }
        let attributes = graphlathe_ir::attrs![keepdims = i64::from(keep)];
        self.builder.emit(name, vec![self.into(), axes.to_vec().into()], attributes, 1)[0]
    }

    /// `yes` where this is true, and `no` elsewhere. One of the two must be a [`Val`].
    pub fn choose(self, yes: impl Into<Operand<'a>>, no: impl Into<Operand<'a>>) -> Val<'a> {
        op!(Where(self, yes.into(), no.into()))
    }

    /// Times `factor`, with no node if that is 1.
    pub fn scaled(self, factor: f64) -> Val<'a> {
        if factor == 1.0 { self } else { self * factor }
    }

    /// Plus `term`, if there is one.
    pub fn plus(self, term: Option<Val<'a>>) -> Val<'a> {
        term.map_or(self, |term| self + term)
    }
}

macro_rules! methods {
    ($($method:ident => $name:literal),*) => {
        impl<'a> Val<'a> {
            $(pub fn $method(self, other: impl Into<Operand<'a>>) -> Val<'a> {
                self.combine($name, other)
            })*
        }
    };
}

methods!(
    equal => "Equal", less => "Less", greater => "Greater", at_most => "LessOrEqual",
    at_least => "GreaterOrEqual", max => "Max", min => "Min", pow => "Pow"
);

macro_rules! operators {
    ($($operator:ident::$method:ident => $name:literal),*) => {
        $(impl<'a, T: Into<Operand<'a>>> $operator<T> for Val<'a> {
            type Output = Val<'a>;

            fn $method(self, other: T) -> Val<'a> {
                self.combine($name, other)
            }
        })*
    };
}

operators!(
    Add::add => "Add", Sub::sub => "Sub", Mul::mul => "Mul", Div::div => "Div",
    BitAnd::bitand => "And", BitOr::bitor => "Or"
);

impl<'a> Neg for Val<'a> {
    type Output = Val<'a>;

    fn neg(self) -> Val<'a> {
        self.apply("Neg")
    }
}

impl<'a> Not for Val<'a> {
    type Output = Val<'a>;

    fn not(self) -> Val<'a> {
        self.apply("Not")
    }
}
