//! How large each f32 value gets.

use graphlathe_ir::{DType, Dim, Graph, Model, NodeId, Source, ValueId, Weight};
use rayon::prelude::*;

use super::flow::{is_f32, reduction_depth};
use crate::check::Checker;
use crate::manager::{PassManager, Registry};
use crate::{Context, Error, Target, families};

#[derive(Clone, Copy)]
struct Range {
    /// Infinite if nothing is known. For a weight, its largest finite magnitude.
    peak: f32,
    measured: bool,
}

const UNKNOWN: Range = Range { peak: f32::INFINITY, measured: false };

pub(super) struct Ranges {
    ranges: Vec<Range>,
    /// Weights that hold an infinity.
    infinite: Vec<ValueId>,
    first_added: usize,
}

impl Ranges {
    pub fn measure(
        model: &Model,
        checker: &mut Checker<'_>,
        target: &Target,
    ) -> Result<Ranges, Error> {
        let graph = &model.graph;
        let mut ranges = Ranges {
            ranges: vec![UNKNOWN; graph.value_capacity()],
            infinite: Vec::new(),
            first_added: graph.value_capacity(),
        };
        let floats: Vec<ValueId> = graph.values().filter(|&value| is_f32(graph, value)).collect();
        let scan = |&value: &ValueId| match graph[value]
            .weight
            .as_ref()
            .filter(|_| graph[value].source() == Source::Constant)?
        {
            Weight::Dense(tensor) => Some((value, tensor.magnitudes()?)),
            Weight::Sparse(sparse) => Some((value, sparse.values.magnitudes()?)),
        };
        for (value, magnitudes) in floats.par_iter().filter_map(scan).collect::<Vec<_>>() {
            ranges.ranges[value.index()] = Range { peak: magnitudes.peak, measured: true };
            ranges.infinite.extend(magnitudes.non_finite.then_some(value));
        }

        // What only copies or squashes its operands is bounded by them, and not worth a probe.
        let is_computed = |node: NodeId| {
            !families::selects(graph[node].kind()) && !families::is_bounded(graph[node].kind())
        };
        let wanted = |&value: &ValueId| {
            graph[value].ty.as_tensor().is_some()
                && graph[value].source() != Source::Constant
                && graph.producer(value).is_none_or(is_computed)
        };
        let probed: Vec<ValueId> = floats.into_iter().filter(wanted).collect();
        let legal = || {
            let (mut model, mut context) = (model.clone(), Context::new(target.clone()));
            context.form = crate::context::Form::Canonical;
            PassManager::new(&Registry::default())
                .run(&Default::default(), &mut model, &mut context)
                .map(|()| model)
        };
        for (&value, peak) in probed.iter().zip(checker.peaks(&probed, legal)?) {
            ranges.ranges[value.index()] =
                peak.map_or(UNKNOWN, |peak| Range { peak, measured: true });
        }
        for node in graph.walk() {
            for value in graph[node].results().filter(|&value| is_f32(graph, value)) {
                if !ranges.is_measured(value) {
                    ranges.ranges[value.index()].peak =
                        ranges.bound(graph, node, value).unwrap_or(f32::INFINITY);
                }
            }
        }
        Ok(ranges)
    }

    pub fn peak(&self, value: ValueId) -> f32 {
        self.ranges.get(value.index()).map_or(f32::INFINITY, |range| range.peak)
    }

    /// Whether the peak was seen, not derived.
    pub fn is_measured(&self, value: ValueId) -> bool {
        self.ranges.get(value.index()).is_some_and(|range| range.measured)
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
        self.ranges[value.index()] = Range { peak, measured: false };
    }

    /// A bound on a result from the peaks of the operands, for values that no sample reaches.
    fn bound(&self, graph: &Graph, id: NodeId, result: ValueId) -> Option<f32> {
        let node = &graph[id];
        let peak = |input: usize| node.input(input).map_or(0.0, |value| self.peak(value));
        let peaks =
            || node.operands().filter(|&value| is_f32(graph, value)).map(|value| self.peak(value));
        let terms = || Some(reduction_depth(graph, id)? as f32);
        let bound = match node.kind() {
            _ if graph[result].ty.shape().is_some_and(|shape| Dim::product(shape).is(0)) => 0.0,
            "Constant" => node.constant()?.magnitudes()?.peak,
            "ConstantOfShape" => {
                node.tensor("value").map_or(Some(0.0), |value| value.item())?.abs() as f32
            }
            "Cast" => match graph[node.input(0)?].ty.dtype()? {
                DType::Bool => 1.0,
                DType::I8 | DType::U8 => 255.0,
                _ => return None,
            },
            "SequenceEmpty" => 0.0,
            op if families::is_bounded(op) => 1.0,
            op if families::selects(op) => peaks().fold(0.0, f32::max),
            "AveragePool" | "Gelu" | "GlobalAveragePool" | "HardSwish" | "Mish" | "ReduceMean"
            | "Swish" => peak(0),
            "LeakyRelu" => peak(0) * node.float("alpha")?.abs().max(1.0),
            "Add" | "Sub" | "Sum" => peaks().sum(),
            "Mul" => peaks().product(),
            "Div" => peak(0) / graph.constant(node.input(1)?)?.item()?.abs() as f32,
            "Conv" | "MatMul" => terms()? * peak(0) * peak(1) + peak(2),
            "Gemm" => {
                node.float("alpha")?.abs() * terms()? * peak(0) * peak(1)
                    + node.float("beta")?.abs() * peak(2)
            }
            "LayerNormalization" | "RMSNormalization" if node.output(0) == Some(result) => {
                terms()?.sqrt() * peak(1) + peak(2)
            }
            _ => return None,
        };
        (!bound.is_nan()).then_some(bound)
    }
}
