//! Adding nodes, with the casts that PyTorch's element types need.

use graphlathe_ir::dialect::Schema;
use graphlathe_ir::{Attribute, DType, Op, Operand, Operator, Tensor, op};

use super::builder::Builder;
use super::value::Val;

impl Builder {
    /// Adds a node with one result. [`op!`] calls this: `op!(x.builder, Softmax(x; axis = -1))`.
    pub fn emit(&self, op: Op, operands: Vec<Operand>, attributes: Vec<Attribute>) -> Val<'_> {
        self.emit_results(op, operands, attributes, 1)[0]
    }

    /// Adds a node with `count` results. If the operator lacks the type of its data, it runs in
    /// i32 and its results are cast back.
    pub fn emit_results(
        &self,
        op: Op,
        mut operands: Vec<Operand>,
        attributes: Vec<Attribute>,
        count: usize,
    ) -> Vec<Val<'_>> {
        let operator = Operator::at(op, self.opset);
        let schema = operator.schema().expect("a rule uses only the operators of its opset");
        let narrow_dtype = self.widen_data(op, &mut operands);
        let results =
            self.append(|nodes| nodes.emit_results(operator, operands, attributes, count));
        let restore = |(index, result)| match narrow_dtype {
            Some(dtype) if has_type_of_data(schema, index) => self.val(result).cast(dtype),
            _ => self.val(result),
        };
        results.into_iter().enumerate().map(restore).collect()
    }

    /// Casts the data operands to i32 if the operator lacks their type, and returns that type.
    fn widen_data(&self, op: Op, operands: &mut [Operand]) -> Option<DType> {
        let data = operands.get_mut(op.data_input()..)?;
        let Some(&Operand::Value(first)) = data.first() else { return None };
        let dtype = self.val(first).dtype();
        if !lacks_dtype(op, dtype) {
            return None;
        }
        for operand in data {
            if let Operand::Value(value) = operand
                && self.val(*value).dtype() == dtype
            {
                *value = self.val(*value).cast(DType::I32).id;
            }
        }
        Some(dtype)
    }

    /// A Python float, converted to a constant scalar of `dtype`.
    pub fn scalar(&self, dtype: DType, number: f64) -> Val<'_> {
        self.constant(Tensor::scalar(number)).cast(dtype)
    }
}

/// Whether ONNX or ONNX Runtime lacks `op` for data of this type.
fn lacks_dtype(op: Op, dtype: DType) -> bool {
    match dtype {
        DType::Bool => needs_32_bits(op) || needs_numbers(op),
        // Only a quantizer's clip has these types often, and that must stay next to its quantizer.
        DType::U8 | DType::I8 if op == Op::Clip => false,
        _ => dtype.is_integer() && dtype.bits() < 32 && needs_32_bits(op),
    }
}

/// ONNX or ONNX Runtime lacks these for bool and for some integers of under 32 bits.
fn needs_32_bits(op: Op) -> bool {
    use Op::*;
    matches!(op, ArgMax | ArgMin | ReduceMax | ReduceMin | ReduceProd | ReduceSum | TopK)
        || matches!(op, Clip | Max | Min | Neg | Pow | Where)
        || matches!(op, CumSum | Einsum | MatMul | Pad | Trilu)
}

/// ONNX lacks these for bool.
fn needs_numbers(op: Op) -> bool {
    use Op::*;
    matches!(op, Abs | Add | Mul | Sign | Sub | Greater | GreaterOrEqual | Less | LessOrEqual)
}

/// Whether the result at `index` has the operator's data type, as TopK's values do and its indices
/// do not.
fn has_type_of_data(schema: &Schema, index: usize) -> bool {
    match (schema.input(schema.op.data_input()), schema.output(index)) {
        (Some(data), Some(result)) => data.variable == result.variable,
        _ => false,
    }
}

impl<'a> Val<'a> {
    /// A scalar of the same type.
    pub fn like(self, number: f64) -> Val<'a> {
        self.builder.scalar(self.dtype(), number)
    }

    /// Converts to `dtype`. A constant scalar stays a constant.
    pub fn cast(self, dtype: DType) -> Val<'a> {
        if self.ty().dtype() == Some(dtype) {
            self
        } else if self.rank() == 0 {
            self.cast_folded(dtype)
        } else {
            op!(self.builder, Cast(self; to = dtype))
        }
    }

    /// Converts to `dtype`. A small constant of any rank stays a constant.
    pub fn cast_folded(self, dtype: DType) -> Val<'a> {
        if self.dtype() == dtype {
            return self;
        }
        match self.constant().and_then(|tensor| convert(&tensor, dtype)) {
            Some(converted) => self.builder.constant(converted),
            None => op!(self.builder, Cast(self; to = dtype)),
        }
    }

    /// In f32 if this has a half type, as PyTorch accumulates.
    pub fn widened(self) -> Val<'a> {
        if self.dtype().is_half() { self.cast(DType::F32) } else { self }
    }
}

/// Integers do not pass through f64, where they could lose digits.
fn convert(tensor: &Tensor, dtype: DType) -> Option<Tensor> {
    match tensor.to_i64s() {
        Some(integers) => Tensor::from_i64s(dtype, tensor.shape(), integers),
        None => Tensor::from_f64s(dtype, tensor.shape(), tensor.to_f64s()?),
    }
}
