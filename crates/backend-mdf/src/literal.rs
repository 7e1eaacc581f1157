//! Small tensors and attributes as the values of parameters.
//!
//! The engine makes an array of a list, guessing its type, and a vector of a bare number. Where that
//! gives something else than was meant, a fixed expression around the parameter's id restores it.

use graphlathe_files::python_name;
use graphlathe_ir::{AttrValue, DType, Tensor};
use itertools::Itertools;
use yaml_serde::Value;

use crate::tree::lossy;

/// Larger tensors go to the npz.
const MAX_INLINE: usize = 1024;

pub(crate) struct Literal {
    pub value: Value,
    /// The NumPy type, if the engine would guess another.
    dtype: Option<&'static str>,
    /// The shape, if the value is a flat list of another.
    shape: Option<Vec<usize>>,
}

impl Literal {
    /// `None` unless the tensor is small and numeric.
    pub fn of_tensor(tensor: &Tensor) -> Option<Literal> {
        let dtype = tensor.dtype();
        let shape = tensor.shape();
        if tensor.len() > MAX_INLINE {
            return None;
        }
        let elements: Vec<Value> = match dtype {
            DType::Bool => tensor.to_i64s()?.into_iter().map(|x| (x != 0).into()).collect(),
            DType::F32 => tensor.to_vec()?.into_iter().map(single).collect(),
            DType::F64 => tensor.to_f64s()?.into_iter().map(double).collect(),
            _ => tensor.to_i64s()?.into_iter().map(Value::from).collect(),
        };
        let is_finite = !elements.iter().any(Value::is_string);
        let is_scalar = shape.is_empty();
        // A bare string would be evaluated, so even one infinity goes in a list.
        if elements.is_empty() || (is_scalar && !is_finite) {
            let shape = Some(shape.to_vec());
            return Some(Literal { value: elements.into(), dtype: python_name(dtype), shape });
        }
        let has_default_type = matches!(dtype, DType::Bool | DType::F32 | DType::F64 | DType::I64);
        let is_guessed_right = has_default_type && is_finite && !is_scalar;
        let dtype = if is_guessed_right { None } else { python_name(dtype) };
        Some(Literal { value: nested(elements, shape)?, dtype, shape: None })
    }

    /// `None` for a subgraph, a type, or a tensor that is not small and numeric.
    pub fn of_attribute(attribute: &AttrValue) -> Option<Literal> {
        let plain = |value: Value| Literal { value, dtype: None, shape: None };
        Some(match attribute {
            AttrValue::Int(x) => plain((*x).into()),
            AttrValue::Ints(all) => plain(all.clone().into()),
            AttrValue::Float(x) if x.is_finite() => plain(single(*x)),
            AttrValue::Float(x) => Literal::of_tensor(&Tensor::scalar(*x))?,
            AttrValue::Floats(all) => plain(all.iter().copied().map(single).collect()),
            // The items of a list are never evaluated.
            AttrValue::String(text) => {
                Literal { shape: Some(Vec::new()), ..plain(vec![lossy(text)].into()) }
            }
            AttrValue::Strings(all) => plain(all.iter().map(|text| lossy(text)).collect()),
            AttrValue::Tensor(tensor) => Literal::of_tensor(tensor)?,
            _ => return None,
        })
    }

    /// The expression that gives what was meant, if the parameter `id` holds the value.
    pub fn expression(&self, id: &str) -> String {
        let array = match self.dtype {
            Some(dtype) => format!("numpy.array({id}, '{dtype}')"),
            None => id.into(),
        };
        match self.shape.as_deref() {
            None => array,
            Some([]) => format!("{array}.reshape(())"),
            Some(shape) => format!("{array}.reshape({})", shape.iter().join(", ")),
        }
    }
}

/// The elements of a tensor as lists of lists.
fn nested(mut items: Vec<Value>, shape: &[usize]) -> Option<Value> {
    for &size in shape.iter().rev() {
        items = items.into_iter().chunks(size).into_iter().map(Iterator::collect).collect();
    }
    items.pop()
}

/// With the fewest digits that give `x` again when Python reads them as a double.
fn single(x: f32) -> Value {
    match x.to_string().parse::<f64>() {
        Ok(short) if short as f32 == x => double(short),
        _ => double(x.into()),
    }
}

/// JSON has no infinity or NaN, but NumPy converts their names.
fn double(x: f64) -> Value {
    if x.is_finite() { x.into() } else { x.to_string().into() }
}
