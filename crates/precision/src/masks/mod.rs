//! Attention masks that fp16 can hold.
//!
//! In fp32, a score is lost when -3.4e38 is added to it, so a row with every key masked comes out
//! uniform. Adding -65504 keeps the scores apart, and such rows go wrong. Selecting -65504 in place
//! of the score keeps them right.

mod find;

use graphlathe_ir::{
    Graph, NodeBuilder, NodeId, Op, Origin, Place, Source, Tensor, Use, ValueId, name,
};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::matchers::masks::original_bias;
use graphlathe_rewrite::{Context, Matching};
use rustc_hash::FxHashMap;

use crate::limits::{CalibratedOptions, FP16_MAX};
use crate::ranges::Ranges;
use find::{Mask, Masks, find_masks};

const RULE: &str = "select-mask";
/// The position among Attention's inputs of the mask, which it adds to the scores.
pub(crate) const ATTENTION_MASK: usize = 3;

/// Rewrites the masks of each Softmax and each Attention, so that no huge finite number reaches them.
pub(crate) fn fit_to_fp16(
    graph: &mut Graph,
    ranges: &mut Ranges,
    options: &CalibratedOptions,
    context: &mut Context<'_>,
) {
    let masks = find_masks(graph, ranges);
    let fits = |mask: Mask| mask.moderate <= options.activation_limit();

    // The layers of a model share one mask, and so they share what is made from it.
    let mut shared_parts = FxHashMap::default();
    for softmax in graph.walk() {
        if let Some(found) = match_softmax(graph, &masks, softmax)
            && fits(masks[&found.masked])
            && context.permit(RULE, || graph.describe(found.node))
        {
            let mut rewrite = Rewrite { graph, ranges, subject: found.node };
            let selected = rewrite.select(&found, &masks, &mut shared_parts);
            graph.set_use(Use::by_node(softmax, 0), selected);
        }
    }

    let mut shared_infinite = FxHashMap::default();
    for attention in graph.walk() {
        if let Some(value) = match_attention(graph, &masks, attention)
            && fits(masks[&value])
            && context.permit(RULE, || graph.describe(attention))
        {
            let mut rewrite = Rewrite { graph, ranges, subject: attention };
            let infinite = *shared_infinite
                .entry(value)
                .or_insert_with(|| rewrite.with_infinity(value, masks[&value]));
            graph.set_use(Use::by_node(attention, ATTENTION_MASK), infinite);
        }
    }
    remove_dead(graph);
}

/// The masking of the scores that a Softmax reads.
struct Masking {
    /// The Add or the Where that masks them.
    node: NodeId,
    /// Its result.
    masked: ValueId,
    /// Its operand that holds the huge number.
    mask: ValueId,
    method: Method,
}

enum Method {
    /// `Add(scores, mask)`.
    Added { scores: ValueId },
    /// A Where that selects between the scores and the huge number.
    Selected,
}

fn match_softmax(graph: &Graph, masks: &Masks, softmax: NodeId) -> Option<Masking> {
    if graph[softmax].kind() != Op::Softmax {
        return None;
    }
    let masked = graph[softmax].input(0)?;
    if !masks.contains_key(&masked) || graph.only_consumer(masked).is_none() {
        return None;
    }
    let node = graph.producer(masked)?;
    let mask = graph[node].operands().find(|value| masks.contains_key(value))?;
    let is_one_number = graph[mask].source() == Source::Constant && graph.item(mask).is_some();
    let method = match graph[node].kind() {
        Op::Add => Method::Added { scores: graph.other_operand(node, mask)? },
        Op::Where if is_one_number => Method::Selected,
        _ => return None,
    };
    Some(Masking { node, masked, mask, method })
}

/// The mask of an Attention, if minus infinity can take the place of its huge number.
fn match_attention(graph: &Graph, masks: &Masks, attention: NodeId) -> Option<ValueId> {
    if graph[attention].kind() != Op::Attention {
        return None;
    }
    let value = graph[attention].input(ATTENTION_MASK)?;
    // The two differ only in a row with every key masked. The operator treats a row of the lowest
    // f32 as it does one of minus infinity.
    let is_lowest = masks.get(&value)?.huge <= f32::MIN;
    if is_lowest || leaves_a_key_in_each_row(graph, value) { Some(value) } else { None }
}

/// Whether the rows of a mask that hid every key have been shifted up to zero.
fn leaves_a_key_in_each_row(graph: &Graph, mut mask: ValueId) -> bool {
    while let Some(node) = graph.producer(mask)
        && matches!(graph[node].kind(), Op::Expand | Op::Unsqueeze)
        && let Some(operand) = graph[node].input(0)
    {
        mask = operand;
    }
    original_bias(graph, mask).is_some()
}

/// A mask, taken apart.
#[derive(Clone, Copy)]
struct Parts {
    /// True where the mask holds its huge number.
    hidden: ValueId,
    /// The moderate elements, with zero for the huge ones; `None` if all are zero.
    bias: Option<ValueId>,
}

/// The rewrite of one node's mask. Each value that it makes gets a range.
struct Rewrite<'a> {
    graph: &'a mut Graph,
    ranges: &'a mut Ranges,
    /// The node from which the new ones take their names and their origin.
    subject: NodeId,
}

impl Rewrite<'_> {
    /// The masked scores as a Where, which selects a number that fp16 holds.
    fn select(
        &mut self,
        masking: &Masking,
        masks: &Masks,
        shared_parts: &mut FxHashMap<ValueId, Parts>,
    ) -> ValueId {
        let Masking { node, masked, mask, .. } = *masking;
        let Mask { huge, moderate: peak } = masks[&masked];
        let place = Place::Before(node);
        let fill = self.scalar(if huge.is_finite() { -FP16_MAX } else { huge });
        let inputs = match masking.method {
            Method::Added { mut scores } => {
                let Parts { hidden, bias } =
                    *shared_parts.entry(mask).or_insert_with(|| self.split(mask, masks[&mask]));
                if let Some(bias) = bias {
                    scores = self.emit(place, Op::Add, &[scores, bias], peak);
                }
                vec![hidden, fill, scores]
            }
            Method::Selected => {
                let operands = self.graph[node].operands();
                operands.map(|value| if value == mask { fill } else { value }).collect()
            }
        };
        let selected = self.emit(place, Op::Where, &inputs, peak);
        self.graph[selected].name = self.graph[masked].name.clone();
        selected
    }

    /// The mask with minus infinity for its huge number.
    fn with_infinity(&mut self, value: ValueId, mask: Mask) -> ValueId {
        let Parts { hidden, bias } = self.split(value, mask);
        let infinity = self.scalar(f32::NEG_INFINITY);
        let zero = self.scalar(0.0);
        let place = self.graph.place_after(bias.unwrap_or(hidden));
        self.emit(place, Op::Where, &[hidden, infinity, bias.unwrap_or(zero)], mask.moderate)
    }

    fn split(&mut self, value: ValueId, mask: Mask) -> Parts {
        let threshold = self.scalar(mask.huge.max(f32::MIN) / 2.0);
        let hidden = self.emit(self.graph.place_after(value), Op::Less, &[value, threshold], 1.0);
        let mut bias = None;
        if mask.moderate > 0.0 {
            let zero = self.scalar(0.0);
            let place = self.graph.place_after(hidden);
            bias = Some(self.emit(place, Op::Where, &[hidden, zero, value], mask.moderate));
        }
        Parts { hidden, bias }
    }

    fn scalar(&mut self, number: f32) -> ValueId {
        let name = name!("{}/constant", self.graph.label(self.subject));
        let value = self.graph.add_constant(Graph::MAIN, name, Tensor::scalar(number));
        // As for any weight, the peak leaves infinities out.
        self.ranges.set_peak(value, if number.is_finite() { number.abs() } else { 0.0 });
        value
    }

    /// Adds a node whose result reaches `peak`, apart from any masked elements.
    fn emit(&mut self, place: Place, op: Op, inputs: &[ValueId], peak: f32) -> ValueId {
        let graph = &mut *self.graph;
        let operands = inputs.iter().map(|&input| input.into()).collect();
        // This cannot fail: the operands did broadcast in the node that is being replaced.
        let value = NodeBuilder::new(graph, place).emit(op, operands, Vec::new());
        graph[value].name = name!("{}/{op}", graph.label(self.subject));
        if let Some(node) = graph.producer(value) {
            graph[node].name = graph[value].name.clone();
            graph[node].origin = Some(Origin::merge(RULE, [graph.origin(self.subject)]).into());
        }
        self.ranges.set_peak(value, peak);
        value
    }
}
