//! Folds a factor for each channel of a unit's input into the weights that compute that input.

use graphlathe_ir::{Graph, NodeId, Op, Tensor, Use, ValueId, name};
use graphlathe_quantize::Layout;

use super::layer::{Layer, only_reader};
use super::unit::Unit;

/// How many nodes are followed back from an input.
const MAX_STEPS: usize = 8;

/// The edits that multiply each channel of one value by a factor, and change nothing else.
#[derive(Default)]
pub(super) struct Fold {
    /// The inputs of nodes that are constant vectors, and that get the factors.
    vectors: Vec<(NodeId, usize)>,
    /// The layer whose outputs get them.
    pub layer: Option<Layer>,
    /// The values that they then show in.
    pub values: Vec<ValueId>,
    /// The LayerNormalization that gives the value, whose bias can take a shift too.
    norm: Option<NodeId>,
}

impl Fold {
    /// `None` unless the unit has one input, which nothing else reads, and some weight can take the factors.
    pub fn of(graph: &Graph, unit: &Unit) -> Option<Fold> {
        let &Layer { input, layout, .. } = unit.observed(graph)?;
        let is_own = |used: &Use| {
            let only_measures = used.node().is_some_and(|node| graph[node].kind() == Op::Shape);
            only_measures || unit.layers().any(|layer| layer.input_use() == *used)
        };
        if !graph[input].uses().iter().all(is_own) {
            return None;
        }
        let channels = unit.shape().channels * unit.shape().groups;
        let mut fold = Search { graph, layout, channels }.behind(input, MAX_STEPS)?;
        let producer = graph.producer(input)?;
        if graph[producer].kind() == Op::LayerNormalization {
            fold.norm = Some(producer);
        }
        Some(fold)
    }

    pub fn takes_shift(&self) -> bool {
        self.norm.is_some()
    }

    /// Subtracts `shift` from each channel, if this [takes](Fold::takes_shift) one.
    pub fn shift(&mut self, graph: &mut Graph, shift: &[f32]) {
        let Some(norm) = self.norm else { return };
        let old = graph[norm].input(2).and_then(|bias| graph.constant(bias)?.to_vec::<f32>());
        if old.is_none() {
            self.vectors.push((norm, 2));
        }
        let old = old.unwrap_or_else(|| vec![0.0; shift.len()]);
        let new = Tensor::new(&[shift.len()], old.iter().zip(shift).map(|(old, by)| old - by));
        set_constant(graph, (norm, 2), new);
    }

    pub fn scale(&self, graph: &mut Graph, factors: &[f32]) {
        for &(node, index) in &self.vectors {
            let vector = graph[node].input(index).and_then(|value| graph.constant(value));
            if let Some(scaled) = vector.and_then(|vector| vector.scaled(factors, 1)) {
                set_constant(graph, (node, index), scaled);
            }
        }
        if let Some(layer) = &self.layer
            && let Some((_, weights)) = Layer::of(graph, layer.node)
        {
            let run = if weights.outputs_last { 1 } else { weights.depth() };
            if let Some(scaled) = weights.tensor().scaled(factors, run) {
                graph.set_weight(layer.weight, scaled.into());
            }
        }
    }

    /// Gives the changed values other names, so that nobody compares them with the original's.
    pub fn rename(&self, graph: &mut Graph) {
        for &value in &self.values {
            graph[value].name = name!("{}_scaled", graph[value].name);
        }
    }
}

/// Has a node read a new constant, since others may read the old one.
pub(super) fn set_constant(graph: &mut Graph, (node, index): (NodeId, usize), tensor: Tensor) {
    let name = name!("{}/{index}", graph.label(node));
    let constant = graph.add_constant(graph[node].block(), name, tensor);
    let mut inputs = graph[node].inputs().to_vec();
    inputs.resize(inputs.len().max(index + 1), None);
    inputs[index] = Some(constant);
    graph.set_inputs(node, inputs);
}

struct Search<'a> {
    graph: &'a Graph,
    layout: Layout,
    channels: usize,
}

impl Search<'_> {
    /// The fold that scales `value`.
    fn behind(&self, value: ValueId, steps: usize) -> Option<Fold> {
        let graph = self.graph;
        let id = graph.producer(value)?;
        let node = &graph[id];
        if node.results().count() > 1 {
            return None;
        }
        let through = |index: usize| {
            let operand = node.input(index)?;
            only_reader(graph, operand)?;
            self.behind(operand, steps.checked_sub(1)?)
        };
        let is_rows = self.layout == Layout::Rows;
        let mut fold = match node.kind() {
            Op::Conv | Op::Gemm | Op::MatMul => self.in_layer(id)?,
            Op::LayerNormalization | Op::RMSNormalization if is_rows => self.in_norm(id)?,
            Op::LeakyRelu | Op::Relu => through(0)?,
            Op::AveragePool | Op::GlobalAveragePool | Op::MaxPool if !is_rows => through(0)?,
            Op::Attention if is_rows && self.averages_own_values(id) => through(2)?,
            Op::Add => {
                let bias = (0..2).find(|&index| self.is_vector(id, index))?;
                let mut fold = through(1 - bias)?;
                fold.vectors.push((id, bias));
                fold
            }
            Op::Mul => match (0..2).find(|&index| self.is_vector(id, index)) {
                Some(index) => Fold { vectors: vec![(id, index)], ..Fold::default() },
                // Broadcasting may move an image's channels to another axis.
                None if is_rows => through(0).or_else(|| through(1))?,
                None => return None,
            },
            _ => return None,
        };
        fold.values.push(value);
        Some(fold)
    }

    fn in_layer(&self, id: NodeId) -> Option<Fold> {
        let (layer, weights) = Layer::of(self.graph, id)?;
        let is_own_weight = only_reader(self.graph, layer.weight) == Some(id);
        if layer.layout != self.layout || weights.outputs != self.channels || !is_own_weight {
            return None;
        }
        // The Add of a MatMul's bias has been passed on the way here.
        let vectors = Vec::from_iter(layer.bias.filter(|&(reader, _)| reader == id));
        Some(Fold { vectors, layer: Some(layer), ..Fold::default() })
    }

    fn in_norm(&self, id: NodeId) -> Option<Fold> {
        let given = (1..3).filter(|&index| self.graph[id].input(index).is_some());
        let vectors: Vec<_> = given.map(|index| (id, index)).collect();
        if !vectors.iter().all(|&(_, index)| self.is_vector(id, index)) {
            return None;
        }
        Some(Fold { vectors, ..Fold::default() })
    }

    /// Whether each channel of an attention's result is a mean of that channel of its third operand.
    fn averages_own_values(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let has_cache = node.input(4).is_some() || node.input(5).is_some();
        let is_flat = node.input(2).is_some_and(|value| self.graph[value].ty.rank() == Some(3));
        is_flat && !has_cache && node.int("q_num_heads") == node.int("kv_num_heads")
    }

    /// Whether an input of a node is a constant with one element for each channel.
    fn is_vector(&self, id: NodeId, index: usize) -> bool {
        let node = &self.graph[id];
        let Some(constant) = node.input(index).and_then(|x| self.graph.constant(x)) else {
            return false;
        };
        let later_axes = match self.layout {
            Layout::Rows => Some(0),
            Layout::Image => node.output(0).and_then(|x| self.graph[x].ty.rank()?.checked_sub(2)),
        };
        let along = later_axes.and_then(|later| constant.shape().iter().rev().nth(later));
        constant.len() == self.channels && along == Some(&self.channels)
    }
}
