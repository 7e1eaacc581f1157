//! Brings arrays into the types and shapes that a model takes, where that changes no value.

use std::ops::Range;
use std::sync::Arc;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{DType, Dim, Name, Storage, Tensor, Type};

use super::Problem;

/// An array for one input.
pub(super) struct Array {
    tensor: Tensor,
    samples: Samples,
}

enum Samples {
    /// It is one value of the input.
    One,
    /// It is several values of this shape, one after the other.
    Stacked(Vec<usize>),
}

pub(super) fn fit(tensor: Tensor, declared: &Type) -> Result<Array, Problem> {
    let declared = if let Type::Optional(inner) = declared { inner } else { declared };
    if declared.as_tensor().is_none() {
        return Err(
            format!("the input is {declared}, and only tensors can be read from a file").into()
        );
    }
    let tensor = convert(&tensor, declared.dtype().unwrap_or(tensor.dtype()))?;
    let Some(dims) = declared.shape() else { return Ok(Array { tensor, samples: Samples::One }) };
    let fits = |shape: &[usize]| {
        shape.len() == dims.len()
            && shape
                .iter()
                .zip(dims)
                .all(|(&size, dim)| !matches!(dim, Dim::Fixed(n @ 0..) if *n != size as i64))
    };
    let shape = tensor.shape();
    let rows = dims.first().and_then(Dim::fixed).and_then(|rows| usize::try_from(rows).ok());
    let samples = match (shape.split_first(), rows) {
        _ if fits(shape) => Samples::One,
        (None, Some(1)) if fits(&[1]) => Samples::Stacked(vec![1]),
        (Some((1.., each)), _) if fits(each) => Samples::Stacked(each.to_vec()),
        (Some((all @ 1.., each)), Some(rows @ 1..))
            if all % rows == 0 && fits(&[&[rows], each].concat()) =>
        {
            Samples::Stacked([&[rows], each].concat())
        }
        _ => return Err(format!("it has the shape {shape:?}, but the input is {declared}").into()),
    };
    Ok(Array { tensor, samples })
}

fn convert(tensor: &Tensor, to: DType) -> Result<Tensor, Problem> {
    let from = tensor.dtype();
    let shape = tensor.shape();
    let read = |chunk: Range<usize>| tensor.read_f64s_once(chunk);
    let chunks = || tensor.chunks().filter_map(read).flatten();
    if from.is_float() && chunks().any(f64::is_nan) {
        return Err("it holds NaN".into());
    }
    if from == to {
        return Ok(tensor.clone());
    }
    let converted = match tensor.to_i64s() {
        Some(integers) => Tensor::from_i64s(to, shape, integers),
        None => tensor.to_f64s().and_then(|floats| Tensor::from_f64s(to, shape, floats)),
    };
    let converted = converted.ok_or_else(|| format!("it is {from}, but the input is {to}"))?;
    // Floats may be rounded to a narrower float; nothing else may change.
    let survives = |(old, new): &(f64, f64)| old == new || (to.is_float() && new.is_finite());
    match chunks().zip(converted.to_f64s().unwrap_or_default()).find(|pair| !survives(pair)) {
        Some((value, _)) => {
            Err(format!("it holds {value}, which the input's type {to} cannot").into())
        }
        None => Ok(converted),
    }
}

impl Array {
    fn count(&self) -> Option<usize> {
        let Samples::Stacked(each) = &self.samples else { return None };
        let count = self.tensor.len() / each.iter().product::<usize>().max(1);
        if count > 1 { Some(count) } else { None }
    }

    /// Sample `index`. An array that holds one serves for all.
    fn sample(&self, index: usize) -> Result<Tensor, Problem> {
        match &self.samples {
            Samples::Stacked(each) => part(
                &self.tensor,
                self.count().map_or(0, |_| index * each.iter().product::<usize>()),
                each,
            ),
            _ => Ok(self.tensor.clone()),
        }
    }
}

/// The elements from `first` on, in `shape`, without a copy.
pub(super) fn part(tensor: &Tensor, first: usize, shape: &[usize]) -> Result<Tensor, Problem> {
    let end = first + shape.iter().product::<usize>();
    if let Some(strings) = tensor.strings() {
        return Ok(Tensor::from_strings(shape, strings[first..end].to_vec())?);
    }
    let whole = Whole { tensor: tensor.clone(), width: tensor.dtype().bits().div_ceil(8) };
    let bytes = first * whole.width..end * whole.width;
    Ok(Tensor::view(tensor.dtype(), shape, Arc::new(whole), bytes)?)
}

/// An array that has been read, as the storage of its parts.
struct Whole {
    tensor: Tensor,
    /// The bytes of one element.
    width: usize,
}

impl Storage for Whole {
    fn bytes(&self) -> &[u8] {
        self.tensor.as_bytes().unwrap_or_default()
    }

    fn release(&self, bytes: Range<usize>) {
        self.tensor.release(bytes.start / self.width..bytes.end / self.width);
    }
}

/// One batch for each sample that the arrays hold.
pub(super) fn into_batches(arrays: Vec<(Name, Array)>) -> Result<Vec<Feeds>, Problem> {
    let mut counts = arrays.iter().filter_map(|(name, array)| Some((name, array.count()?)));
    let count = counts.next();
    if let Some(((a, m), (b, n))) =
        count.zip(counts.find(|other| Some(other.1) != count.map(|count| count.1)))
    {
        return Err(format!("there are {m} samples for {a:?}, but {n} for {b:?}").into());
    }
    let sample = |index: usize| {
        arrays.iter().map(|(name, array)| Ok((name.clone(), array.sample(index)?))).collect()
    };
    (0..count.map_or(1, |(_, count)| count)).map(sample).collect()
}
