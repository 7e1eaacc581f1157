//! Arithmetic, comparisons and reductions, as methods and operators of a value.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use graphlathe_ir::{DType, Op, attrs, op};

use super::builder::Builder;
use super::value::Val;

/// What a value can be combined with. As in PyTorch, a number takes the type of the tensor.
pub trait ValOrNumber<'a>: Copy {
    /// `None` for a number.
    fn own_dtype(self) -> Option<DType> {
        None
    }

    /// A number becomes a scalar of `dtype`. A value stays as it is.
    fn to_val(self, builder: &'a Builder, dtype: DType) -> Val<'a>;
}

impl<'a> ValOrNumber<'a> for Val<'a> {
    fn own_dtype(self) -> Option<DType> {
        Some(self.dtype())
    }

    fn to_val(self, _: &'a Builder, _: DType) -> Val<'a> {
        self
    }
}

impl<'a> ValOrNumber<'a> for f64 {
    fn to_val(self, builder: &'a Builder, dtype: DType) -> Val<'a> {
        builder.scalar(dtype, self)
    }
}

impl<'a> ValOrNumber<'a> for i64 {
    fn to_val(self, builder: &'a Builder, dtype: DType) -> Val<'a> {
        builder.int(self).cast(dtype)
    }
}

impl<'a> Val<'a> {
    /// Applies an operator that has one input and no attribute.
    pub fn apply(self, op: Op) -> Val<'a> {
        self.builder.emit(op, vec![self.into()], Vec::new())
    }

    /// Applies an operator that has two inputs and no attribute.
    pub fn combine(self, op: Op, other: impl ValOrNumber<'a>) -> Val<'a> {
        let other = other.to_val(self.builder, self.dtype());
        self.builder.emit(op, vec![self.into(), other.into()], Vec::new())
    }

    /// Applies a reduction. With no axes it changes nothing.
    pub fn reduce(self, op: Op, axes: &[i64], keep: bool) -> Val<'a> {
        if axes.is_empty() {
            return self;
        }
        let operands = vec![self.into(), axes.to_vec().into()];
        self.builder.emit(op, operands, attrs![keepdims = i64::from(keep)])
    }

    /// Whether any element along `axes` is not zero.
    pub fn any(self, axes: &[i64], keep: bool) -> Val<'a> {
        let flags = self.cast(DType::Bool).cast(DType::I32);
        // Not a cast to bool: over no elements the maximum is the type's lowest value.
        flags.reduce(Op::ReduceMax, axes, keep).greater(0)
    }

    /// `yes` where this is true, and `no` elsewhere. One of the two must be a [`Val`].
    pub fn choose(self, yes: impl ValOrNumber<'a>, no: impl ValOrNumber<'a>) -> Val<'a> {
        let builder = self.builder;
        let dtype = yes.own_dtype().or(no.own_dtype()).expect("one of the two is a value");
        op!(builder, Where(self, yes.to_val(builder, dtype), no.to_val(builder, dtype)))
    }

    /// Times `factor`, with no node if that is 1.
    pub fn scaled(self, factor: f64) -> Val<'a> {
        if factor == 1.0 { self } else { self * factor }
    }

    /// Plus `term`, if there is one.
    pub fn plus(self, term: Option<Val<'a>>) -> Val<'a> {
        match term {
            Some(term) => self + term,
            None => self,
        }
    }
}

macro_rules! binary_methods {
    ($($method:ident => $op:ident,)*) => {
        impl<'a> Val<'a> {
            $(pub fn $method(self, other: impl ValOrNumber<'a>) -> Val<'a> {
                self.combine(Op::$op, other)
            })*
        }
    };
}

binary_methods! {
    equal => Equal,
    less => Less,
    greater => Greater,
    at_most => LessOrEqual,
    at_least => GreaterOrEqual,
    max => Max,
    min => Min,
    pow => Pow,
    matmul => MatMul,
}

macro_rules! binary_operators {
    ($($operator:ident::$method:ident => $op:ident,)*) => {
        $(impl<'a, T: ValOrNumber<'a>> $operator<T> for Val<'a> {
            type Output = Val<'a>;

            fn $method(self, other: T) -> Val<'a> {
                self.combine(Op::$op, other)
            }
        })*
    };
}

binary_operators! {
    Add::add => Add,
    Sub::sub => Sub,
    Mul::mul => Mul,
    Div::div => Div,
    BitAnd::bitand => And,
    BitOr::bitor => Or,
}

impl<'a> Neg for Val<'a> {
    type Output = Val<'a>;

    fn neg(self) -> Val<'a> {
        self.apply(Op::Neg)
    }
}

impl<'a> Not for Val<'a> {
    type Output = Val<'a>;

    fn not(self) -> Val<'a> {
        self.apply(Op::Not)
    }
}
