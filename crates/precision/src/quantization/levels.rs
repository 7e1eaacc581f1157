//! The levels of the inputs for which fixed scales are made.
//!
//! A network's values can grow far faster than its input: four times the pixels make some of
//! ResNet-50's 90 times as large. Scales with room for that would leave nothing of the usual ones.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{DType, Graph, Model, NodeId, ValueId};
use graphlathe_lowering::Level;
use graphlathe_rewrite::manager::Size;

/// How far an input may reach beyond the samples' range, and fall below their least peak.
const LOUDER: f32 = 1.1;
const QUIETER: f32 = 0.5;
/// The least peak is at least this share of the greatest, even if some sample is silent.
const WIDEST_SPAN: f32 = 1.0 / 8.0;
/// What a node takes in the file besides names, and the share of the weights that all may take.
const NODE_BYTES: usize = 60;
const MAX_COPY: f64 = 0.1;

/// The levels of the inputs on the samples so far.
pub(super) struct Seen(Vec<Level>);

impl Seen {
    pub fn new(graph: &Graph) -> Seen {
        // Narrow integers may be pixels or sound. Wider ones are ids.
        let has_level =
            |dtype: DType| dtype.is_float() || (dtype.is_integer() && dtype.bits() <= 16);
        let inputs = graph.inputs().iter().map(|port| port.value());
        let inputs = inputs.filter(|&input| graph[input].ty.dtype().is_some_and(has_level));
        Seen(inputs.map(|input| Level { input, range: [0.0; 2], least_peak: f32::MAX }).collect())
    }

    pub fn include(&mut self, graph: &Graph, feeds: &Feeds) {
        for Level { input, range, least_peak } in &mut self.0 {
            if let Some([low, high]) = range_of(graph, *input, feeds) {
                *range = [range[0].min(low), range[1].max(high)];
                *least_peak = least_peak.min(high.max(-low));
            }
        }
    }

    /// The usual levels of those inputs that some of the `derived` batches take beyond them.
    pub fn levels(self, graph: &Graph, derived: &[&Feeds]) -> Vec<Level> {
        let mut levels = Vec::new();
        for Level { input, range, least_peak } in self.0 {
            let least_peak = (QUIETER * least_peak).max(WIDEST_SPAN * range[1].max(-range[0]));
            let level = Level { input, range: range.map(|end| LOUDER * end), least_peak };
            if derived.iter().any(|feeds| !hold(graph, &[level], feeds)) {
                levels.push(level);
            }
        }
        levels
    }
}

/// Whether a second copy of the nodes would take much of the room that quantizing saves.
pub(super) fn is_copy_too_large(model: &Model) -> bool {
    let graph = &model.graph;
    let bytes_of = |node: NodeId| {
        let values = graph[node].operands().chain(graph[node].results());
        let names: usize = values.map(|value| graph[value].name.len()).sum();
        NODE_BYTES + graph[node].name.len() + names
    };
    let copy: usize = graph.walk().into_iter().map(bytes_of).sum();
    copy as f64 > MAX_COPY * Size::of(model).constant_bytes as f64
}

/// Whether the inputs of one batch are at their `levels`.
pub(super) fn hold(graph: &Graph, levels: &[Level], feeds: &Feeds) -> bool {
    levels.iter().all(|&Level { input, range, least_peak }| {
        let Some([low, high]) = range_of(graph, input, feeds) else { return true };
        low >= range[0] && high <= range[1] && high.max(-low) >= least_peak
    })
}

/// The range that holds 0 and all that is fed for `input`.
fn range_of(graph: &Graph, input: ValueId, feeds: &Feeds) -> Option<[f32; 2]> {
    let (_, tensor) = feeds.iter().find(|(name, _)| *name == graph[input].name)?;
    let elements = tensor.chunks().filter_map(|chunk| tensor.read_f64s(chunk)).flatten();
    Some(elements.fold([0.0; 2], |[low, high], x| [low.min(x as f32), high.max(x as f32)]))
}
