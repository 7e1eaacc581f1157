//! The levels of the inputs for which fixed scales are made.
//!
//! A network's values can grow far faster than its input: four times the pixels make some of
//! ResNet-50's 90 times as large. Scales with room for that would leave nothing of the usual ones.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{DType, Graph, Tensor, ValueId};
use graphlathe_lowering::Level;

/// How far an input's peak may be below the least, and above the greatest, on the samples.
const MARGINS: [f32; 2] = [0.5, 1.1];
/// The least peak is at least this share of the greatest, even if some sample is silent.
const WIDEST_SPAN: f32 = 1.0 / 8.0;

/// The peaks of the f32 inputs on the samples so far.
pub(super) struct Peaks(Vec<Level>);

impl Peaks {
    pub fn new(graph: &Graph) -> Peaks {
        let inputs = graph.inputs().iter().map(|port| port.value());
        let floats = inputs.filter(|&input| graph[input].ty.dtype() == Some(DType::F32));
        Peaks(floats.map(|input| Level { input, peak: [f32::INFINITY, 0.0] }).collect())
    }

    pub fn include(&mut self, graph: &Graph, feeds: &Feeds) {
        for Level { input, peak: [least, greatest] } in &mut self.0 {
            if let Some(peak) = peak(graph, *input, feeds) {
                *least = least.min(peak);
                *greatest = greatest.max(peak);
            }
        }
    }

    /// The usual levels of those inputs that some of the `derived` batches take beyond them.
    pub fn levels(self, graph: &Graph, derived: &[&Feeds]) -> Vec<Level> {
        let mut levels = Vec::new();
        for Level { input, peak: [least, greatest] } in self.0 {
            let low = (MARGINS[0] * least).max(WIDEST_SPAN * greatest);
            let level = Level { input, peak: [low, MARGINS[1] * greatest] };
            if derived.iter().any(|feeds| !hold(graph, &[level], feeds)) {
                levels.push(level);
            }
        }
        levels
    }
}

/// Whether the inputs of one batch are at their `levels`.
pub(super) fn hold(graph: &Graph, levels: &[Level], feeds: &Feeds) -> bool {
    levels.iter().all(|&Level { input, peak: [least, greatest] }| {
        peak(graph, input, feeds).is_none_or(|peak| (least..=greatest).contains(&peak))
    })
}

fn peak(graph: &Graph, input: ValueId, feeds: &Feeds) -> Option<f32> {
    let (_, tensor) = feeds.iter().find(|(name, _)| *name == graph[input].name)?;
    Some(Tensor::magnitudes(tensor)?.peak)
}
