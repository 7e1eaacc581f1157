//! Adapts a batch of inputs to a model, or to a case that the samples may not cover.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Graph, Name, Tensor};

/// `feeds` for the inputs that `graph` has, in its float types: the two models of a check may differ there.
pub fn fitted(graph: &Graph, feeds: &Feeds) -> Feeds {
    let mut fitted = Feeds::new();
    for (name, tensor) in feeds {
        let input = graph.inputs().iter().find(|port| graph[port.value()].name == *name);
        let Some(input) = input else { continue };
        let converted = input.declared.dtype().and_then(|dtype| tensor.converted(dtype));
        fitted.push((name.clone(), converted.unwrap_or_else(|| tensor.clone())));
    }
    fitted
}

/// Which elements of a mask are zero.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Padding {
    None,
    LastOfEachRow,
}

/// `feeds` with the inputs named in `masks` replaced by ones with that padding.
pub(crate) fn with_padding(feeds: &Feeds, masks: &[Name], padding: Padding) -> Feeds {
    let mut feeds = feeds.clone();
    for (name, tensor) in &mut feeds {
        if masks.contains(name)
            && let Some(mask) = mask_like(tensor, padding)
        {
            *tensor = mask;
        }
    }
    feeds
}

fn mask_like(tensor: &Tensor, padding: Padding) -> Option<Tensor> {
    let width = *tensor.shape().last()?;
    let is_padding = |index: usize| padding == Padding::LastOfEachRow && index % width == width - 1;
    let elements = (0..tensor.len()).map(|index| f64::from(!is_padding(index)));
    Tensor::from_f64s(tensor.dtype(), tensor.shape(), elements)
}
