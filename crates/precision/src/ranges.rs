//! How large each f32 value gets.

use std::collections::BTreeMap;

use graphlathe_check::Checker;
use graphlathe_ir::{DType, Dim, Graph, Model, Name, NodeId, Op, Source, ValueId, Weight};
use graphlathe_passes::opset;
use graphlathe_rewrite::{Error, Legality};
use rayon::prelude::*;

use super::flow::is_f32;
use super::options::FP16_MAX;
use super::work::reduction_depth;

#[derive(Clone, Copy)]
struct Range {
    /// Infinite if nothing is known. For a weight, its largest finite magnitude.
    peak: f32,
    measured: bool,
    /// What the weights allow, whatever the inputs are.
    bound: f32,
}

const UNKNOWN: Range = Range { peak: f32::INFINITY, measured: false, bound: f32::INFINITY };

pub(super) struct Ranges {
    ranges: Vec<Range>,
    /// Weights that hold an infinity.
    infinite: Vec<ValueId>,
    first_added: usize,
}

impl Ranges {
    pub fn of_weights(graph: &Graph) -> Ranges {
        let mut ranges = Ranges {
            ranges: vec![UNKNOWN; graph.value_capacity()],
            infinite: Vec::new(),
            first_added: graph.value_capacity(),
        };
        let scan = |&value: &ValueId| match graph[value]
            .weight
            .as_ref()
            .filter(|_| graph[value].source() == Source::Constant)?
        {
            Weight::Dense(tensor) => Some((value, tensor.magnitudes()?)),
            Weight::Sparse(sparse) => Some((value, sparse.values.magnitudes()?)),
        };
        for (value, magnitudes) in
            graph.values().collect::<Vec<_>>().par_iter().filter_map(scan).collect::<Vec<_>>()
        {
            ranges.ranges[value.index()] =
                Range { peak: magnitudes.peak, measured: true, bound: magnitudes.peak };
            ranges.infinite.extend(magnitudes.non_finite.then_some(value));
        }
        ranges
    }

    /// Runs the model. What only copies or squashes its operands is bounded by them, and not worth a probe.
    pub fn measure(
        &mut self,
        model: &Model,
        checker: &mut Checker<'_>,
        legality: &Legality,
    ) -> Result<(), Error> {
        let graph = &model.graph;
        let is_computed =
            |node: NodeId| !graph[node].kind().selects() && !graph[node].kind().is_bounded();
        let wanted = |&value: &ValueId| {
            graph[value].ty.dtype() == Some(DType::F32)
                && graph[value].source() != Source::Constant
                && graph.producer(value).is_none_or(is_computed)
        };
        let probed: Vec<ValueId> = graph.values().filter(wanted).collect();
        let peaks = checker.peaks(&probed, || Ok(opset::legalized(model.clone(), legality)?))?;
        probed
            .into_iter()
            .zip(peaks)
            .filter_map(|(value, peak)| Some((value, peak?)))
            .for_each(|(value, peak)| self.set_measured(value, peak));
        Ok(())
    }

    pub fn set_measured(&mut self, value: ValueId, peak: f32) {
        self.ranges[value.index()] = Range { peak, measured: true, bound: f32::INFINITY };
    }

    /// What was measured, by name. JSON has no infinity, so that is given as the largest f32.
    pub fn measurements(&self, graph: &Graph) -> BTreeMap<Name, f32> {
        let measured = graph
            .values()
            .filter(|&value| self.is_measured(value) && graph[value].source() != Source::Constant);
        measured.map(|value| (graph[value].name.clone(), self.peak(value).min(f32::MAX))).collect()
    }

    /// Derives peaks for what was not measured, and for all values the bounds that the weights imply.
    pub fn bound_the_rest(&mut self, graph: &Graph) {
        for node in graph.walk() {
            for value in graph[node].results().filter(|&value| is_f32(graph, value)) {
                let [peak, limit] = [|range: Range| range.peak, |range: Range| range.bound].map(
                    |of: fn(Range) -> f32| {
                        bound(graph, node, value, &|value| of(self.range(value)))
                            .unwrap_or(f32::INFINITY)
                    },
                );
                let range = &mut self.ranges[value.index()];
                (range.peak, range.bound) = (if range.measured { range.peak } else { peak }, limit);
            }
        }
    }

    fn range(&self, value: ValueId) -> Range {
        self.ranges.get(value.index()).copied().unwrap_or(UNKNOWN)
    }

    /// Whether no input at all can make the value overflow fp16.
    pub fn always_fits(&self, value: ValueId) -> bool {
        self.range(value).bound <= FP16_MAX
    }

    /// Gives `to` the range of `from`, times `factor`.
    pub fn scale(&mut self, from: ValueId, to: ValueId, factor: f32) {
        let range = self.range(from);
        self.set_bound(to, 0.0);
        self.ranges[to.index()] =
            Range { peak: range.peak * factor, bound: range.bound * factor, ..range };
    }

    pub fn peak(&self, value: ValueId) -> f32 {
        self.range(value).peak
    }

    /// Whether the peak was seen, not derived.
    pub fn is_measured(&self, value: ValueId) -> bool {
        self.range(value).measured
    }

    pub fn holds_infinity(&self, weight: ValueId) -> bool {
        self.infinite.binary_search(&weight).is_ok()
    }

    /// Whether a value was made after the measurement, with a bound that holds for all inputs' masks.
    pub fn is_unmasked(&self, value: ValueId) -> bool {
        value.index() >= self.first_added
    }

    pub fn set_bound(&mut self, value: ValueId, peak: f32) {
        self.ranges.resize(self.ranges.len().max(value.index() + 1), UNKNOWN);
        self.ranges[value.index()] = Range { peak, ..UNKNOWN };
    }
}

/// A bound on a result from the peaks of the operands.
fn bound(
    graph: &Graph,
    id: NodeId,
    result: ValueId,
    peak_of: &dyn Fn(ValueId) -> f32,
) -> Option<f32> {
    let node = &graph[id];
    let peak = |input: usize| node.input(input).map_or(0.0, peak_of);
    let peaks = || node.operands().filter(|&value| is_f32(graph, value)).map(peak_of);
    let terms = || Some(reduction_depth(graph, id)? as f32);
    let bound = match node.kind() {
        _ if graph[result].ty.shape().is_some_and(|shape| Dim::product(shape).is(0)) => 0.0,
        Op::Constant => node.constant()?.magnitudes()?.peak,
        Op::ConstantOfShape => {
            node.tensor("value").map_or(Some(0.0), |value| value.item())?.abs() as f32
        }
        Op::Cast => match graph[node.input(0)?].ty.dtype()? {
            DType::Bool => 1.0,
            DType::I8 | DType::U8 => 255.0,
            _ => return None,
        },
        Op::SequenceEmpty => 0.0,
        op if op.is_bounded() => 1.0,
        op if op.selects() => peaks().fold(0.0, f32::max),
        Op::AveragePool
        | Op::Gelu
        | Op::GlobalAveragePool
        | Op::HardSwish
        | Op::Mish
        | Op::ReduceMean
        | Op::Swish => peak(0),
        Op::LeakyRelu => peak(0) * node.float("alpha")?.abs().max(1.0),
        Op::Add | Op::Sub | Op::Sum => peaks().sum(),
        Op::Mul => peaks().product(),
        Op::Div => peak(0) / graph.constant(node.input(1)?)?.item()?.abs() as f32,
        Op::Conv | Op::MatMul => terms()? * peak(0) * peak(1) + peak(2),
        Op::Gemm => {
            node.float("alpha")?.abs() * terms()? * peak(0) * peak(1)
                + node.float("beta")?.abs() * peak(2)
        }
        Op::LayerNormalization | Op::RMSNormalization if node.output(0) == Some(result) => {
            terms()?.sqrt() * peak(1) + peak(2)
        }
        _ => return None,
    };
    (!bound.is_nan()).then_some(bound)
}
