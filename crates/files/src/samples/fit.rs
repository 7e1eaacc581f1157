//! Brings arrays into the types and shapes that a model takes, where that changes no value.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{DType, Dim, Name, Tensor, Type};

use super::Problem;

/// An array for one input.
pub(super) struct Array {
    tensor: Tensor,
    samples: Samples,
}

enum Samples {
    /// It is one value of the input.
    One,
    /// Likewise, and its first axis is a batch of any size.
    Batch,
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
        _ if fits(shape) => {
            let is_batch = dims
                .first()
                .and_then(Dim::as_symbol)
                .is_some_and(|name| name.to_lowercase().contains("batch"));
            if is_batch { Samples::Batch } else { Samples::One }
        }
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
    let (from, shape) = (tensor.dtype(), tensor.shape());
    let chunks = || tensor.chunks().filter_map(|chunk| tensor.read_f64s(chunk)).flatten();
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
        Some(self.tensor.len() / each.iter().product::<usize>().max(1)).filter(|&count| count > 1)
    }

    fn part(&self, first: usize, shape: &[usize]) -> Result<Tensor, Problem> {
        let elements = first..first + shape.iter().product::<usize>();
        Ok(match self.tensor.strings() {
            Some(strings) => Tensor::from_strings(shape, strings[elements].to_vec())?,
            None => Tensor::from_bytes(
                self.tensor.dtype(),
                shape,
                self.tensor.read(elements).into_owned().into(),
            )?,
        })
    }

    /// Sample `index`. An array that holds one serves for all.
    fn sample(&self, index: usize) -> Result<Tensor, Problem> {
        match &self.samples {
            Samples::Stacked(each) => {
                self.part(self.count().map_or(0, |_| index * each.iter().product::<usize>()), each)
            }
            _ => Ok(self.tensor.clone()),
        }
    }

    fn rows(&self, first: usize, most: usize) -> Result<Tensor, Problem> {
        let (rows, each) = (self.tensor.shape()[0], &self.tensor.shape()[1..]);
        self.part(
            first * each.iter().product::<usize>(),
            &[&[most.min(rows - first)], each].concat(),
        )
    }
}

pub(super) fn into_batches(
    arrays: Vec<(Name, Array)>,
    max_batch: usize,
) -> Result<Vec<Feeds>, Problem> {
    let feeds = |take: &dyn Fn(&Array) -> Result<Tensor, Problem>| {
        arrays.iter().map(|(name, array)| Ok((name.clone(), take(array)?))).collect()
    };
    let rows =
        |array: &Array| matches!(array.samples, Samples::Batch).then(|| array.tensor.shape()[0]);
    let first = arrays.first().and_then(|(_, array)| rows(array));
    if let Some(all) =
        first.filter(|&all| all > max_batch && arrays.iter().all(|(_, array)| rows(array) == first))
    {
        return (0..all)
            .step_by(max_batch)
            .map(|first| feeds(&|array| array.rows(first, max_batch)))
            .collect();
    }
    let mut counts = arrays.iter().filter_map(|(name, array)| Some((name, array.count()?)));
    let count = counts.next();
    if let Some(((a, m), (b, n))) =
        count.zip(counts.find(|other| Some(other.1) != count.map(|count| count.1)))
    {
        return Err(format!("there are {m} samples for {a:?}, but {n} for {b:?}").into());
    }
    (0..count.map_or(1, |(_, count)| count))
        .map(|index| feeds(&|array| array.sample(index)))
        .collect()
}
