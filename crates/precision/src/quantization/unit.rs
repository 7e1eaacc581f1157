//! The weights that get one form together.

use graphlathe_ir::{Graph, NodeId, NodeTable, Op, Source, ValueId};
use graphlathe_quantize::{Layout, Weights, Window};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::layer::Layer;
use crate::form::Pin;

/// A smaller weight takes less room than the nodes that would quantize it.
const MIN_ELEMENTS: usize = 64;

/// One weight, and all that reads it.
pub(super) struct Matrix {
    pub value: ValueId,
    pub weights: Weights,
    pub layers: Vec<Layer>,
    /// The Gather nodes that pick rows of it.
    pub lookups: Vec<NodeId>,
    /// Other products, such as recurrent layers. With any, it can only be stored in fewer bits.
    pub others: Vec<NodeId>,
}

/// The weights of the layers that read one input in one way, and so share its quantization. A
/// weight with several readers is a unit by itself.
pub(super) struct Unit {
    pub matrices: Vec<Matrix>,
    /// Set if the user or a rule has decided about it.
    pub pin: Option<Pin>,
}

impl Matrix {
    pub fn readers(&self) -> impl Iterator<Item = NodeId> {
        let layers = self.layers.iter().map(|layer| layer.node);
        layers.chain(self.lookups.iter().chain(&self.others).copied())
    }

    /// `None` unless each reader of the weight multiplies by it or looks rows up in it.
    fn of(graph: &Graph, value: ValueId) -> Option<Matrix> {
        let tensor = graph.constant(value)?;
        if tensor.shape().len() < 2 || tensor.len() < MIN_ELEMENTS || graph.is_output(value) {
            return None;
        }
        let (mut layers, mut lookups, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for reader in readers(graph, value)? {
            let node = &graph[reader];
            let is_lookup = node.kind() == Op::Gather
                && node.int("axis") == Some(0)
                && tensor.shape().len() == 2;
            match Layer::of(graph, reader) {
                Some((layer, weights)) if layer.weight == value => layers.push((layer, weights)),
                _ if is_lookup => lookups.push(reader),
                _ if multiplies_by(graph, reader, value) => others.push(reader),
                _ => return None,
            }
        }
        let weights = match (layers.first(), others.first().map(|&node| graph[node].kind())) {
            _ if !lookups.is_empty() => Weights::outputs_first(tensor)?,
            (Some((_, weights)), _) => weights.clone(),
            (None, Some(Op::Conv | Op::ConvTranspose)) => Weights::of_kernel(tensor, 1)?,
            (None, Some(op)) if op.is_recurrent() => Weights::outputs_first(tensor)?,
            (None, _) => Weights::outputs_last(tensor)?,
        };
        let reads_alike = |own: &Weights| {
            own.outputs_last == weights.outputs_last && own.groups == weights.groups
        };
        let (layers, unlike): (Vec<_>, Vec<_>) =
            layers.into_iter().partition(|x| reads_alike(&x.1));
        others.extend(unlike.into_iter().map(|(layer, _)| layer.node));
        let layers = layers.into_iter().map(|(layer, _)| layer).collect();
        Some(Matrix { value, weights, layers, lookups, others })
    }

    /// Its layer, if that is all that multiplies by it, and the samples can show that layer's input.
    fn only_layer(&self, graph: &Graph) -> Option<&Layer> {
        let [layer] = &self.layers[..] else { return None };
        let can_be_seen = graph[layer.node].block() == Graph::MAIN;
        if can_be_seen && self.others.is_empty() { Some(layer) } else { None }
    }
}

/// The nodes that read a weight, directly or through a Transpose. `None` if it has none.
fn readers(graph: &Graph, weight: ValueId) -> Option<Vec<NodeId>> {
    let mut readers = Vec::new();
    for reader in graph.consumers(weight) {
        if graph[reader].kind() != Op::Transpose {
            readers.push(reader);
            continue;
        }
        let transposed = graph[reader].output(0)?;
        if graph.is_output(transposed) {
            return None;
        }
        readers.extend(graph.consumers(transposed));
    }
    if readers.is_empty() { None } else { Some(readers.into_iter().unique().collect()) }
}

/// Whether `weight` is a factor of the node, and no bias, mask or state.
fn multiplies_by(graph: &Graph, id: NodeId, weight: ValueId) -> bool {
    let op = graph[id].kind();
    let factors = if op.is_recurrent() { 1..3 } else { 0..2 };
    let mut positions = graph[id].inputs().iter().positions(|&input| input == Some(weight));
    let is_product = op.is_linear_layer() || op.is_recurrent() || op == Op::Einsum;
    is_product && positions.all(|position| factors.contains(&position))
}

/// What layers must have in common to be one unit.
#[derive(PartialEq, Eq, Hash)]
struct Site {
    input: ValueId,
    windows: Vec<Window>,
    groups: usize,
}

impl Unit {
    /// All units, in the order of their first readers. `pin` says what has been decided about a node.
    pub fn all(graph: &Graph, pin: impl Fn(NodeId) -> Option<Pin>) -> Vec<Unit> {
        let order: NodeTable<usize> = graph.walk().into_iter().zip(0..).collect();
        let constants = graph.values().filter(|&value| graph[value].source() == Source::Constant);
        let matrices = constants.filter_map(|value| Matrix::of(graph, value));
        let matrices = matrices.sorted_by_key(|x| x.readers().map(|node| order[node]).min());

        let mut units: Vec<Unit> = Vec::new();
        let mut by_site = FxHashMap::<Site, usize>::default();
        for matrix in matrices {
            // Keeping a weight comes before converting it.
            let pin = matrix.readers().filter_map(&pin).min_by_key(Pin::is_low);
            if let Some(layer) = matrix.only_layer(graph)
                && matrix.lookups.is_empty()
                && pin.is_none()
            {
                let (input, groups) = (layer.input, matrix.weights.groups);
                let site = Site { input, windows: layer.windows(graph), groups };
                if let Some(&unit) = by_site.get(&site) {
                    units[unit].matrices.push(matrix);
                    continue;
                }
                by_site.insert(site, units.len());
            }
            units.push(Unit { matrices: vec![matrix], pin });
        }
        units
    }

    pub fn layers(&self) -> impl Iterator<Item = &Layer> {
        self.matrices.iter().flat_map(|matrix| &matrix.layers)
    }

    /// Its first layer, if the samples can show the one input of all its layers.
    pub fn observed(&self, graph: &Graph) -> Option<&Layer> {
        self.matrices[0].only_layer(graph)
    }

    /// That of its layers, if it has some, and nothing else multiplies by its weights.
    pub fn layout(&self) -> Option<Layout> {
        let Matrix { layers, others, .. } = &self.matrices[0];
        if others.is_empty() { Some(layers.first()?.layout) } else { None }
    }

    /// Whether rows are looked up in it.
    pub fn is_table(&self) -> bool {
        !self.matrices[0].lookups.is_empty()
    }

    /// The weights of its first matrix. The others differ only in their outputs.
    pub fn shape(&self) -> &Weights {
        &self.matrices[0].weights
    }

    pub fn outputs(&self) -> usize {
        self.matrices.iter().map(|matrix| matrix.weights.outputs).sum()
    }

    pub fn elements(&self) -> usize {
        self.outputs() * self.shape().depth()
    }
}
