//! Parses dimensions, types, tensors and notes: everything that does not refer to a value.

use std::sync::Arc;

use bytes::Bytes;

use super::cursor::{Cursor, Parsed, list};
use crate::{
    DType, Dim, Name, Notes, Origin, Quantization, SparseTensor, Tensor, TensorType, Type,
};

/// What `#{...}` can hold.
#[derive(Default)]
pub(super) struct Remarks {
    pub name: Name,
    pub notes: Notes,
    pub origin: Origin,
}

impl Cursor<'_> {
    fn dim(&mut self) -> Parsed<Dim> {
        let mut sum = self.term()?;
        // A minus is left for the term, as its sign.
        while self.eat("+") || self.at("-") {
            sum = sum + self.term()?;
        }
        Ok(sum)
    }

    fn term(&mut self) -> Parsed<Dim> {
        let negated = self.peek_number().parse::<i64>().is_err() && self.eat("-");
        let mut product = self.factor()? * if negated { -1 } else { 1 };
        while self.eat("*") {
            product = product * self.factor()?;
        }
        Ok(product)
    }

    fn factor(&mut self) -> Parsed<Dim> {
        if self.eat("?") {
            return Ok(Dim::Unknown);
        }
        if self.peek_number().parse::<i64>().is_ok() {
            return self.number().map(Dim::Fixed);
        }
        let name = self.name()?;
        if !self.at("(") {
            return Ok(Dim::symbol(name));
        }
        match list(self, "()", Cursor::dim)?.as_slice() {
            [a, b] => Dim::apply_named(&name, a, b),
            _ => None,
        }
        .ok_or_else(|| self.error(format!("{name:?} is not a function of two dimensions")))
    }

    fn dtype(&mut self) -> Parsed<DType> {
        self.keyword("an element type", DType::from_name)
    }

    pub fn ty(&mut self) -> Parsed<Type> {
        if self.eat("?") {
            return Ok(Type::Unknown);
        }
        let container = self.peek_word();
        if !matches!(container, "sparse" | "seq" | "optional" | "map" | "opaque") {
            return self.tensor_type().map(Type::Tensor);
        }
        self.expect(container)?;
        self.open("<")?;
        let ty = match container {
            "sparse" => Type::Sparse(self.tensor_type()?),
            "seq" => Type::Sequence(Arc::new(self.ty()?)),
            "optional" => Type::Optional(Arc::new(self.ty()?)),
            "map" => Type::Map(self.dtype()?, Arc::new(self.after_comma(Cursor::ty)?)),
            _ => Type::Opaque(Arc::new((self.name()?, self.after_comma(Cursor::name)?))),
        };
        self.close(">")?;
        Ok(ty)
    }

    fn after_comma<T>(&mut self, item: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.expect(",")?;
        item(self)
    }

    fn tensor_type(&mut self) -> Parsed<TensorType> {
        let dtype = if self.eat("tensor") { None } else { Some(self.dtype()?) };
        let mut quantization = None;
        if self.eat("<") {
            let scales = list(self, "[]", Cursor::number)?;
            let zero_points = self.after_comma(|cursor| list(cursor, "[]", Cursor::number))?;
            let axis = if self.eat(",") { Some(self.number()?) } else { None };
            self.expect(">")?;
            quantization = Some(Arc::new(Quantization { scales, zero_points, axis }));
        }
        let shape =
            if self.eat("[*]") { None } else { Some(list(self, "[]", Cursor::dim)?.into()) };
        Ok(TensorType { dtype, shape, quantization })
    }

    pub fn at_tensor(&self) -> bool {
        DType::from_name(self.peek_word()).is_some()
    }

    pub fn tensor(&mut self) -> Parsed<Tensor> {
        let dtype = self.dtype()?;
        let shape: Vec<usize> = list(self, "[]", Cursor::number)?;
        if self.at("...") {
            return Err(self.error("this tensor's data was left out when the text was printed"));
        }
        let tensor = if dtype == DType::Str {
            Tensor::from_strings(&shape, list(self, "[]", Cursor::bytes)?)
        } else if self.eat("hex") {
            Tensor::from_bytes(dtype, &shape, self.hex()?.into())
        } else {
            let flat = self
                .elements(dtype)?
                .ok_or_else(|| self.error(format!("{dtype} data is written in hex")))?;
            Tensor::from_bytes(dtype, &shape, flat.bytes().into_owned().into())
        };
        tensor.map_err(|error| self.error(error.to_string()))
    }

    fn elements(&mut self, dtype: DType) -> Parsed<Option<Tensor>> {
        if dtype == DType::F32 {
            return Ok(Some(Tensor::vector(&list(self, "[]", Cursor::number::<f32>)?)));
        }
        if dtype.is_float() {
            let values = list(self, "[]", Cursor::number)?;
            return Ok(Tensor::from_f64s(dtype, &[values.len()], values));
        }
        let values: Vec<i64> = list(self, "[]", Cursor::number)?;
        let (low, high) = dtype.integer_range().unwrap_or((0, 1));
        match values.iter().find(|&&value| !(low..=high).contains(&value.into())) {
            Some(value) => Err(self.error(format!("{value} does not fit in {dtype}"))),
            None => Ok(Tensor::from_i64s(dtype, &[values.len()], values)),
        }
    }

    /// What follows the word `sparse`.
    pub fn sparse(&mut self) -> Parsed<Arc<SparseTensor>> {
        let shape = list(self, "[]", Cursor::number)?;
        Ok(Arc::new(SparseTensor {
            shape,
            values: self.labelled_tensor()?,
            indices: self.labelled_tensor()?,
        }))
    }

    pub fn labelled_tensor(&mut self) -> Parsed<Tensor> {
        let tensor = self.tensor()?;
        let remarks = self.remarks()?;
        Ok(tensor.with_label(remarks.name, remarks.notes))
    }

    pub fn bytes(&mut self) -> Parsed<Bytes> {
        self.string().map(Bytes::from)
    }

    /// `key = value` pairs in braces; `field` parses the value, or returns false for an unknown key.
    pub fn fields(&mut self, mut field: impl FnMut(&mut Self, &str) -> Parsed<bool>) -> Parsed<()> {
        let pair = |cursor: &mut Self| {
            let key = cursor.name()?;
            cursor.expect("=")?;
            if field(cursor, &key)? {
                Ok(())
            } else {
                Err(cursor.error(format!("unknown field {key:?}")))
            }
        };
        list(self, "{}", pair).map(drop)
    }

    pub fn remarks(&mut self) -> Parsed<Remarks> {
        let mut remarks = Remarks::default();
        if self.eat("#") {
            self.fields(|cursor, key| {
                let entry = |cursor: &mut Self| {
                    Ok((cursor.bytes()?, cursor.expect("=").and_then(|()| cursor.bytes())?))
                };
                match key {
                    "name" => remarks.name = cursor.name()?,
                    "doc" => remarks.notes.doc = cursor.bytes()?,
                    "metadata" => remarks.notes.metadata = list(cursor, "{}", entry)?,
                    "denotations" => remarks.notes.denotations = list(cursor, "[]", Cursor::name)?,
                    "carried" => remarks.notes.carried = cursor.bytes()?,
                    "rule" => remarks.origin.rule = Some(cursor.name()?),
                    "sources" => remarks.origin.sources = list(cursor, "[]", Cursor::name)?,
                    "line" => remarks.origin.line = Some(cursor.name()?),
                    _ => return Ok(false),
                }
                Ok(true)
            })?;
        }
        Ok(remarks)
    }
}
