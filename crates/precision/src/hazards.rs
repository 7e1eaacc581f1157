//! Arithmetic that a narrow type can break on inputs other than the samples.

use graphlathe_ir::{DType, Graph, NodeId, Op, Source, ValueId};
use graphlathe_rewrite::Matching;

use super::flow::{Flow, Role, Slot, Unit};
use super::options::{FP16_MAX, LowPrecision, PrecisionOptions};
use super::ranges::Ranges;
use super::report::Reason;
use super::work::{is_heavy, reduction_depth};

/// For each unit, the first hazard that it is part of.
pub(super) fn find(
    graph: &Graph,
    flow: &Flow,
    ranges: &Ranges,
    options: &PrecisionOptions,
) -> Vec<Option<Reason>> {
    let precision = options.precision;
    let mut search = Search {
        graph,
        flow,
        ranges,
        from_weights: from_weights(graph),
        found: vec![None; flow.units.len()],
    };
    search.shapes();
    search.forward(Reason::Positions, |search, unit| search.makes_large_integers(unit));
    search.forward(Reason::Statistics, |search, unit| search.squares_for_a_sum(unit));
    if precision == LowPrecision::Fp16 {
        search.forward(Reason::GrowingSum, |search, unit| search.sums_a_dynamic_axis(unit));
        search.forward(Reason::Epsilon, |search, unit| search.guards_with_epsilon(unit, precision));
        search.forward(Reason::Mask, |search, unit| search.makes_a_mask(unit));
        if options.distrusts_samples {
            search.power_spectra();
        }
    }
    search.forward(Reason::Mask, |search, unit| search.reads_a_given_mask(unit));
    search.backward();
    search.long_sums(options.most_roundings());
    search.found
}

/// For each value, whether it is computed from weights and shapes alone.
fn from_weights(graph: &Graph) -> Vec<bool> {
    let mut fixed = vec![false; graph.value_capacity()];
    graph.values().for_each(|value| fixed[value.index()] = graph[value].weight.is_some());
    for node in graph.walk().into_iter().map(|node| &graph[node]) {
        let is_data = |value: ValueId| {
            !fixed[value.index()] && graph[value].ty.leaf_dtype().is_none_or(DType::is_float)
        };
        let converts =
            node.kind() == Op::Cast && node.operands().any(|value| !fixed[value.index()]);
        let constant = !converts
            && !node.operands().any(is_data)
            && node.blocks().next().is_none()
            && node.kind() != Op::Gather;
        node.results().for_each(|value| fixed[value.index()] = constant);
    }
    fixed
}

/// The values from `value` back to an input, if only a few products and moves lie between.
fn linear_steps(graph: &Graph, mut value: ValueId) -> Option<Vec<ValueId>> {
    const MOST_STEPS: usize = 16;
    let mut steps = Vec::new();
    while let Some(node) = graph.producer(value) {
        let is_linear = is_heavy(graph, node) || graph[node].kind().moves_data();
        if !is_linear || steps.len() == MOST_STEPS {
            return None;
        }
        steps.push(value);
        value = graph[node].operands().find(|&operand| graph.constant(operand).is_none())?;
    }
    Some(steps)
}

struct Search<'a> {
    graph: &'a Graph,
    flow: &'a Flow,
    ranges: &'a Ranges,
    from_weights: Vec<bool>,
    found: Vec<Option<Reason>>,
}

impl Search<'_> {
    /// Pins each unit that is a source, and what computes from it until that meets other data.
    fn forward(&mut self, reason: Reason, is_source: impl Fn(&Self, &Unit) -> bool) {
        let (graph, flow) = (self.graph, self.flow);
        let mut marked = vec![false; graph.value_capacity()];
        let sources = (0..flow.units.len()).filter(|&index| is_source(self, &flow.units[index]));
        let mut pending: Vec<(usize, bool)> = sources.map(|index| (index, true)).collect();
        while let Some((index, is_source)) = pending.pop() {
            let unit = &flow.units[index];
            let (op, heavy) = (unit.op(graph), is_heavy(graph, unit.node));
            // A mask stays huge whatever is added to it; the others are diluted by data.
            let is_bias = op == Op::Attention
                && graph[unit.node].input(3).is_some_and(|bias| marked[bias.index()]);
            if heavy && reason != Reason::Mask && !is_bias {
                continue;
            }
            self.found[index].get_or_insert(reason);
            // A Softmax sees differences, so a large bias costs the scores their precision.
            let undiluted = reason == Reason::Mask
                || (reason == Reason::Positions
                    && unit.results().any(|value| biases_scores(graph, value, 4)))
                || unit
                    .operands()
                    .all(|value| marked[value.index()] || self.from_weights[value.index()]);
            let unmasks = reason == Reason::Mask
                && unit.results().all(|value| self.ranges.is_unmasked(value));
            let absorbs = heavy
                || unmasks
                || op.is_bounded()
                || op.normalises()
                || (op == Op::Exp && reason == Reason::Mask);
            if (is_source && !unmasks) || (undiluted && !absorbs) {
                for value in unit
                    .results()
                    .filter(|value| !std::mem::replace(&mut marked[value.index()], true))
                {
                    pending.extend(flow.readers(graph, value).map(|reader| (reader, false)));
                }
            }
        }
    }

    /// A residual stream is rounded at each addition, and in a very deep network that alone is too much.
    fn long_sums(&mut self, most: usize) {
        let (graph, units) = (self.graph, &self.flow.units);
        let sums = || {
            units
                .iter()
                .enumerate()
                .filter(|(_, unit)| matches!(unit.op(graph), Op::Add | Op::Sub | Op::Sum))
        };
        // How many additions in a row lead to each value, and how many follow it.
        let [mut before, mut after] = [(); 2].map(|()| vec![0; graph.value_capacity()]);
        let longest = |counts: &[usize], values: &mut dyn Iterator<Item = ValueId>| {
            values.map(|value| counts[value.index()]).max().unwrap_or(0)
        };
        for (_, unit) in sums() {
            let count = longest(&before, &mut unit.operands()) + 1;
            unit.results().for_each(|value| before[value.index()] = count);
        }
        for (index, unit) in sums().rev() {
            let count = longest(&after, &mut unit.results());
            unit.operands()
                .for_each(|value| after[value.index()] = after[value.index()].max(count + 1));
            if longest(&before, &mut unit.results()) + count > most {
                self.found[index].get_or_insert(Reason::RunningSum);
            }
        }
    }

    /// Integers above 2048 are not exact in fp16, nor above 256 in bf16. Zeros and ones are a mask.
    fn makes_large_integers(&self, unit: &Unit) -> bool {
        let graph = self.graph;
        let Some(input) = graph[unit.node].input(0).filter(|_| !unit.writes.is_empty()) else {
            return false;
        };
        let wide_integers =
            graph[input].ty.dtype().is_some_and(|dtype| dtype.is_integer() && dtype.bits() > 8);
        let counts = graph.producer(input).is_some_and(|node| {
            matches!(graph[node].kind(), Op::CumSum | Op::Range | Op::ReduceSum)
        });
        let is_size = graph[input].contents.is_some() || graph[input].sizes.is_some();
        match unit.op(graph) {
            Op::Range => true,
            Op::Cast => {
                wide_integers
                    && (counts
                        || is_size
                        || unit.results().any(|value| self.ranges.peak(value) > 1.0))
            }
            _ => false,
        }
    }

    /// Squares overflow fp16 from 256 on, and vanish below 0.0002.
    fn squares_for_a_sum(&self, unit: &Unit) -> bool {
        let (graph, node) = (self.graph, &self.graph[unit.node]);
        let summed = || {
            node.results()
                .flat_map(|value| graph.consumers(value))
                .any(|user| matches!(graph[user].kind(), Op::ReduceMean | Op::ReduceSum))
        };
        match unit.op(graph) {
            Op::ReduceSumSquare => true,
            Op::Mul => node.input(0) == node.input(1) && summed(),
            Op::Pow => {
                node.input(1).and_then(|exponent| graph.item(exponent)) == Some(2.0) && summed()
            }
            _ => false,
        }
    }

    /// The power spectrum of an input grows with the square of its level, of which made-up samples
    /// say nothing: audio may reach 1 or 32768. Pins `re² + im²` and the transform before it.
    fn power_spectra(&mut self) {
        let graph = self.graph;
        let base = |square: ValueId| {
            let [a, b] = graph.operands(graph.made_by(square, Op::Mul)?).ok()?;
            if a == b { Some(a) } else { None }
        };
        for unit in self.flow.units.iter().filter(|unit| unit.op(graph) == Op::Add) {
            if !unit.operands().all(|value| base(value).is_some()) {
                continue;
            }
            for square in unit.operands() {
                let Some(steps) = base(square).and_then(|x| linear_steps(graph, x)) else {
                    continue;
                };
                let writers = steps.into_iter().chain([square]).chain(unit.results());
                for (index, _) in writers.filter_map(|value| self.flow.writer(value)) {
                    self.found[index].get_or_insert(Reason::Statistics);
                }
            }
        }
    }

    /// Such a sum grows with the input, which may be far longer than the samples.
    fn sums_a_dynamic_axis(&self, unit: &Unit) -> bool {
        matches!(unit.op(self.graph), Op::ReduceL1 | Op::ReduceProd | Op::ReduceSum)
            && reduction_depth(self.graph, unit.node).is_none()
    }

    fn guards_with_epsilon(&self, unit: &Unit, precision: LowPrecision) -> bool {
        let tiny = |value| {
            self.graph
                .item(value)
                .is_some_and(|number| number != 0.0 && number.abs() < precision.smallest().into())
        };
        matches!(unit.op(self.graph), Op::Add | Op::Clip | Op::Max | Op::Sub | Op::Sum | Op::Where)
            && unit.operands().any(tiny)
    }

    /// A huge constant counts even where no sample is masked by it.
    fn makes_a_mask(&self, unit: &Unit) -> bool {
        let graph = self.graph;
        let huge = |value: ValueId| self.ranges.peak(value) > FP16_MAX;
        match unit.op(graph) {
            Op::ConstantOfShape => graph[unit.node]
                .tensor("value")
                .and_then(|value| value.item())
                .is_some_and(|x| x.is_finite() && x.abs() > FP16_MAX.into()),
            _ if is_heavy(graph, unit.node) || unit.op(graph) == Op::BatchNormalization => false,
            _ => unit.operands().any(|value| {
                graph[value].source() == Source::Constant
                    && huge(value)
                    && !is_limit(graph, unit.node, value)
            }),
        }
    }

    /// An input that is added to scores may be a mask, even if the samples hold only zeros.
    fn reads_a_given_mask(&self, unit: &Unit) -> bool {
        let is_input = |value: ValueId| {
            self.graph[value].source() == Source::Input && self.graph[value].block() == Graph::MAIN
        };
        unit.operands().any(|value| {
            is_input(value)
                && self.graph[value].weight.is_none()
                && biases_scores(self.graph, value, 6)
        })
    }

    /// Pins the arithmetic that leads to an operand whose small errors have large effects.
    fn backward(&mut self) {
        let (graph, flow) = (self.graph, self.flow);
        let mut pending: Vec<(ValueId, Reason)> = Vec::new();
        for (index, unit) in flow.units.iter().enumerate() {
            let to_integer = graph[unit.node].dtype("to").is_some_and(DType::is_integer);
            let reason = match unit.op(graph) {
                _ if unit.role == Role::State => Reason::LoopState,
                Op::Cos | Op::Sin | Op::Tan => Reason::Angles,
                Op::Ceil | Op::Floor | Op::Mod | Op::Round => Reason::Rounding,
                Op::Cast if to_integer => Reason::Rounding,
                Op::Log => Reason::Logarithm,
                Op::CumSum => Reason::RunningSum,
                Op::AffineGrid | Op::GridSample | Op::Range | Op::RoiAlign => Reason::Coordinates,
                _ => {
                    let fixed = unit
                        .reads
                        .iter()
                        .filter(|read| read.2 == Slot::Fixed && unit.role == Role::Node);
                    pending.extend(fixed.map(|read| (read.1, Reason::Coordinates)));
                    continue;
                }
            };
            self.found[index].get_or_insert(reason);
            // The image that is sampled is ordinary data.
            let samples = matches!(unit.op(graph), Op::GridSample | Op::RoiAlign);
            pending.extend(unit.reads.iter().skip(samples.into()).map(|read| (read.1, reason)));
        }
        let mut visited = vec![false; flow.units.len()];
        while let Some((value, reason)) = pending.pop() {
            let Some((index, _)) = flow.writer(value) else { continue };
            let unit = &flow.units[index];
            if !is_heavy(graph, unit.node) && !std::mem::replace(&mut visited[index], true) {
                self.found[index].get_or_insert(reason);
                if !Op::normalises(unit.op(graph)) {
                    pending.extend(unit.operands().map(|value| (value, reason)));
                }
            }
        }
    }

    /// Pins all that a shape is computed from: one flipped rounding changes the size of an output.
    fn shapes(&mut self) {
        let graph = self.graph;
        let mut pending: Vec<ValueId> =
            graph.walk().into_iter().flat_map(|node| size_operands(graph, node)).collect();
        let mut visited = vec![false; graph.node_capacity()];
        while let Some(value) = pending.pop() {
            if let Some((index, _)) = self.flow.writer(value) {
                self.found[index].get_or_insert(Reason::Shape);
            }
            let Some(node) = graph
                .producer(value)
                .filter(|node| !std::mem::replace(&mut visited[node.index()], true))
            else {
                continue;
            };
            // A choice among values is not arithmetic on them.
            let chooses = matches!(
                graph[node].kind(),
                Op::ArgMax
                    | Op::ArgMin
                    | Op::NonMaxSuppression
                    | Op::NonZero
                    | Op::Shape
                    | Op::Size
                    | Op::TopK
            );
            if !chooses && graph[value].ty.dtype() != Some(DType::Bool) {
                pending.extend(graph[node].operands());
            }
        }
    }
}

/// Whether `value` reaches a Softmax or an Attention's mask by sums and copies alone.
fn biases_scores(graph: &Graph, value: ValueId, steps: usize) -> bool {
    let takes_bias = |value: ValueId, user: NodeId| match graph[user].kind() {
        Op::Attention => graph[user].input(3) == Some(value),
        op => op == Op::Softmax,
    };
    let passes = |op: Op| matches!(op, Op::Add | Op::Max | Op::Sub) || op.moves_data();
    let reached = graph.downstream(value, steps, passes);
    reached.into_iter().any(|value| graph.consumers(value).any(|user| takes_bias(value, user)))
}

/// The operands of a node that set the size of its result.
fn size_operands(graph: &Graph, node: NodeId) -> Vec<ValueId> {
    let positions = match graph[node].kind() {
        Op::ConstantOfShape | Op::Range => 0..3,
        Op::Expand | Op::Pad | Op::Reshape | Op::Tile | Op::TopK => 1..2,
        Op::Slice => 1..3,
        Op::Resize => 2..4,
        _ => 0..0,
    };
    positions.filter_map(|index| graph[node].input(index)).collect()
}

/// Whether a constant is an outer limit that saturation keeps: Clip's bounds, or the like in Min or Max.
pub(super) fn is_limit(graph: &Graph, node: NodeId, value: ValueId) -> bool {
    let (op, node) = (graph[node].kind(), &graph[node]);
    let Some(number) = graph.item(value) else { return false };
    match op {
        Op::Clip => node.input(if number < 0.0 { 1 } else { 2 }) == Some(value),
        _ => op == if number < 0.0 { Op::Max } else { Op::Min },
    }
}
