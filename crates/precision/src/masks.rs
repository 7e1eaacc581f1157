//! Attention masks that fp16 can hold.
//!
//! In fp32, adding -3.4e38 swallows a score, so a row with every key masked is uniform. Adding
//! -65504 does not, and such rows go wrong. Selecting -65504 in place of the score keeps them right.

use graphlathe_ir::{
    DType, Graph, NodeId, Op, Operator, Origin, Place, Source, Tensor, Type, Use, ValueId, name,
};
use graphlathe_passes::sanitize;
use graphlathe_rewrite::matchers::masks::bias_as_given;
use graphlathe_rewrite::{Context, Matching};
use rustc_hash::FxHashMap;

use super::options::{FP16_MAX, PrecisionOptions};
use super::ranges::Ranges;

const RULE: &str = "select-mask";
/// From here down, a constant swallows the scores that it is added to.
const SWALLOWS: f32 = -1e9;

/// A value whose elements are either one huge negative number or moderate.
#[derive(Clone, Copy)]
struct Mask {
    huge: f32,
    /// The peak of the moderate elements.
    moderate: f32,
}

/// The two parts of a mask, shared by all the layers that use it.
#[derive(Clone, Copy)]
struct Parts {
    hidden: ValueId,
    bias: Option<ValueId>,
}

pub(super) fn select_instead_of_adding(
    graph: &mut Graph,
    ranges: &mut Ranges,
    options: &PrecisionOptions,
    context: &mut Context<'_>,
) {
    let masks = find_masks(graph, ranges);
    let (mut parts, mut narrowed) = (FxHashMap::default(), FxHashMap::default());
    for softmax in graph.walk() {
        let Some(masked) = graph[softmax].input(0).filter(|_| graph[softmax].kind() == Op::Softmax)
        else {
            continue;
        };
        let (Some(mask), Some(node)) = (masks.get(&masked), graph.producer(masked)) else {
            continue;
        };
        let fits =
            mask.moderate <= options.activation_limit() && graph.only_consumer(masked).is_some();
        let operands = graph[node].operands().filter(|value| masks.contains_key(value));
        let Some(source) = operands.into_iter().next().filter(|_| fits) else { continue };
        let is_filled = graph[node].kind() == Op::Where
            && graph[source].source() == Source::Constant
            && graph.item(source).is_some();
        let scores = graph.other_operand(node, source).filter(|_| graph[node].kind() == Op::Add);
        if !(is_filled || scores.is_some()) || !context.permit(RULE, || graph.describe(node)) {
            continue;
        }
        let fill = if mask.huge.is_finite() { -FP16_MAX } else { mask.huge };
        let mut builder = Builder { graph, ranges, like: node };
        let fill = builder.constant(fill);
        let inputs = match scores {
            Some(scores) => {
                let Parts { hidden, bias } =
                    *parts.entry(source).or_insert_with(|| builder.split(source, masks[&source]));
                let biased = bias.map_or(scores, |bias| {
                    builder.add(Place::Before(node), Op::Add, &[scores, bias], mask.moderate)
                });
                vec![hidden, fill, biased]
            }
            None => builder.graph[node]
                .operands()
                .map(|value| if value == source { fill } else { value })
                .collect(),
        };
        let selected = builder.add(Place::Before(node), Op::Where, &inputs, mask.moderate);
        graph[selected].name = graph[masked].name.clone();
        graph.set_use(Use::by_node(softmax, 0), selected);
    }
    for attention in graph
        .walk()
        .into_iter()
        .filter(|&node| graph[node].kind() == Op::Attention)
        .collect::<Vec<_>>()
    {
        let Some((source, mask)) =
            graph[attention].input(3).and_then(|source| Some((source, *masks.get(&source)?)))
        else {
            continue;
        };
        // The operator treats a row of the lowest f32 as it does one of minus infinity.
        let hides = mask.huge <= f32::MIN || has_no_dead_rows(graph, source);
        if hides
            && mask.moderate <= options.activation_limit()
            && context.permit(RULE, || graph.describe(attention))
        {
            let mut builder = Builder { graph, ranges, like: attention };
            let narrow =
                *narrowed.entry(source).or_insert_with(|| builder.with_infinity(source, mask));
            graph.set_use(Use::by_node(attention, 3), narrow);
        }
    }
    sanitize::dead_code::remove_dead(graph);
}

fn has_no_dead_rows(graph: &Graph, mask: ValueId) -> bool {
    let source = graph
        .producer(mask)
        .filter(|&node| matches!(graph[node].kind(), Op::Expand | Op::Unsqueeze));
    source
        .and_then(|node| graph[node].input(0))
        .map_or(bias_as_given(graph, mask).is_some(), |source| has_no_dead_rows(graph, source))
}

/// Follows each huge constant through the operators that keep it what it is.
fn find_masks(graph: &Graph, ranges: &Ranges) -> FxHashMap<ValueId, Mask> {
    let of_tensor = |tensor: &Tensor| {
        let elements = tensor.to_vec::<f32>()?;
        let huge = elements.iter().copied().find(|&element| element <= SWALLOWS)?;
        let moderate = elements
            .iter()
            .filter(|&&element| element != huge)
            .fold(0f32, |peak, element| peak.max(element.abs()));
        Some(Mask { huge, moderate })
    };
    let candidates = graph
        .values()
        .filter(|&value| ranges.peak(value) >= -SWALLOWS || ranges.holds_infinity(value));
    let mut masks: FxHashMap<_, _> =
        candidates.filter_map(|value| Some((value, of_tensor(&graph.constant(value)?)?))).collect();
    for id in graph.walk() {
        let node = &graph[id];
        let floats =
            || node.operands().filter(|&value| graph[value].ty.dtype() == Some(DType::F32));
        let sources: Vec<Mask> = floats().filter_map(|value| masks.get(&value).copied()).collect();
        let others =
            || floats().filter(|value| !masks.contains_key(value)).map(|value| ranges.peak(value));
        let mask = match (node.kind(), sources.as_slice()) {
            (Op::ConstantOfShape, _) => node.tensor("value").and_then(of_tensor),
            (Op::Add, [mask]) => {
                Some(Mask { moderate: mask.moderate + others().sum::<f32>(), ..*mask })
            }
            (Op::Sub, [mask, ..])
                if node.output(0).is_some_and(|result| bias_as_given(graph, result).is_some()) =>
            {
                Some(*mask)
            }
            // The usual (1 - keep) * huge.
            (Op::Mul, [mask])
                if mask.moderate == 0.0
                    && mask.huge.is_finite()
                    && others().all(|peak| peak <= 1.0) =>
            {
                Some(*mask)
            }
            (op, [first, ..])
                if op.moves_data() && sources.iter().all(|mask| mask.huge == first.huge) =>
            {
                Some(Mask {
                    moderate: sources
                        .iter()
                        .map(|mask| mask.moderate)
                        .chain(others())
                        .fold(0.0, f32::max),
                    ..*first
                })
            }
            _ => None,
        };
        masks.extend(
            mask.into_iter().flat_map(|mask| node.results().map(move |value| (value, mask))),
        );
    }
    masks
}

struct Builder<'a> {
    graph: &'a mut Graph,
    ranges: &'a mut Ranges,
    /// The node that is being replaced.
    like: NodeId,
}

impl Builder<'_> {
    fn constant(&mut self, number: f32) -> ValueId {
        let value = self.graph.add_constant(
            Graph::MAIN,
            name!("{}/constant", self.graph.label(self.like)),
            Tensor::scalar(number),
        );
        self.ranges.set_bound(value, if number.is_finite() { number.abs() } else { 0.0 });
        value
    }

    fn add(&mut self, place: Place, op: Op, inputs: &[ValueId], peak: f32) -> ValueId {
        let graph = &mut *self.graph;
        let name = name!("{}/{op}", graph.label(self.like));
        let value = graph.add_op(
            place,
            Operator::from(op),
            inputs,
            Vec::new(),
            (name.clone(), Type::Unknown),
        );
        if let Some(node) = graph.producer(value) {
            // The shapes are those of the Add that these nodes replace, which did broadcast.
            let _ = graphlathe_ir::infer::infer_node(graph, node);
            (graph[node].name, graph[node].origin) =
                (name, Some(Origin::merge(RULE, [graph.origin(self.like)]).into()));
        }
        self.ranges.set_bound(value, peak);
        value
    }

    /// The mask with minus infinity for its huge number.
    fn with_infinity(&mut self, value: ValueId, mask: Mask) -> ValueId {
        let Parts { hidden, bias } = self.split(value, mask);
        let (infinity, zero) = (self.constant(f32::NEG_INFINITY), self.constant(0.0));
        self.add(
            self.graph.place_after(bias.unwrap_or(hidden)),
            Op::Where,
            &[hidden, infinity, bias.unwrap_or(zero)],
            mask.moderate,
        )
    }

    fn split(&mut self, value: ValueId, mask: Mask) -> Parts {
        let threshold = self.constant(mask.huge.max(f32::MIN) / 2.0);
        let hidden = self.add(self.graph.place_after(value), Op::Less, &[value, threshold], 1.0);
        let bias = (mask.moderate > 0.0).then(|| {
            let zero = self.constant(0.0);
            self.add(
                self.graph.place_after(hidden),
                Op::Where,
                &[hidden, zero, value],
                mask.moderate,
            )
        });
        Parts { hidden, bias }
    }
}
