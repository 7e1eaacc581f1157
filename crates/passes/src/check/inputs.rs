//! Inputs for a check.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Dim, Graph, Name, Tensor};

use crate::Error;

/// The most elements of a generated input.
const MAX_ELEMENTS: usize = 1 << 28;

/// Seeded inputs for when the user gives none: normal floats, and integers that are valid as masks
/// and as indices. Each dynamic axis has a small size of its own.
pub fn generate_inputs(graph: &Graph) -> Result<Feeds, Error> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut symbols: Vec<Name> = Vec::new();
    let mut feeds = Feeds::new();
    for port in graph.inputs().iter().filter(|port| graph[port.value()].weight.is_none()) {
        let name = &graph[port.value()].name;
        let size = |dim: &Dim| match (
            dim.fixed().and_then(|size| usize::try_from(size).ok()),
            dim.as_symbol(),
        ) {
            (Some(size), _) => size,
            (None, Some(symbol)) => {
                if !symbols.contains(symbol) {
                    symbols.push(symbol.clone());
                }
                if symbols[0] == *symbol { 2 } else { 32 }
            }
            (None, None) => 2,
        };
        let shape: Option<Vec<usize>> =
            port.declared.shape().map(|shape| shape.iter().map(size).collect());
        let generated = port.declared.dtype().zip(shape).and_then(|(dtype, shape)| {
            let count = shape
                .iter()
                .try_fold(1usize, |count, &size| count.checked_mul(size))
                .filter(|&count| count <= MAX_ELEMENTS)?;
            let normal =
                |random: &mut fastrand::Rng| (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
            let element = |_| {
                if dtype.is_float() { normal(&mut random) } else { f64::from(random.f64() < 0.8) }
            };
            Tensor::from_f64s(dtype, &shape, (0..count).map(element))
        });
        let refusal = || {
            Error::Refused(format!(
                "no data can be made up for the input {name:?}, which is {}; give sample inputs",
                port.declared
            ))
        };
        feeds.push((name.clone(), generated.ok_or_else(refusal)?));
    }
    Ok(feeds)
}

/// `feeds` for the inputs that `graph` has, in its float types: the two models of a check may differ there.
pub(super) fn fitted(graph: &Graph, feeds: &Feeds) -> Feeds {
    let fit = |(name, tensor): &(Name, Tensor)| {
        let declared =
            &graph.inputs().iter().find(|port| graph[port.value()].name == *name)?.declared;
        let converted = declared.dtype().and_then(|dtype| tensor.converted(dtype));
        Some((name.clone(), converted.unwrap_or_else(|| tensor.clone())))
    };
    feeds.iter().filter_map(fit).collect()
}
