//! Sequences whose length is known, as plain tensors.

use std::ops::Range;

use graphlathe_ir::{Dim, Graph, Node, NodeId, Op, Operand, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

pub const RULES: &[Rule] = &[
    Rule { name: "split-sequence", roots: &[Op::SplitToSequence], rewrite: split },
    Rule { name: "known-sequence", roots: READERS, rewrite: known_elements },
];

/// The operators that can be resolved once the elements of their sequence are known.
const READERS: &[Op] = &[
    Op::ConcatFromSequence,
    Op::SequenceAt,
    Op::SequenceErase,
    Op::SequenceInsert,
    Op::SequenceLength,
];

/// Longer sequences stay, since each edit of one lists all its elements.
const MAX_LENGTH: usize = 1024;

fn replace_by_sequence(patch: &mut Patch<'_>, elements: Vec<ValueId>) -> Rewrite {
    ensure((1..=MAX_LENGTH).contains(&elements.len()), "the sequence is empty or very long")?;
    let inputs = elements.into_iter().map(Operand::from).collect();
    let sequence = patch.emit(Op::SequenceConstruct, inputs, Vec::new());
    patch.finish(sequence)
}

/// A SplitToSequence as a Split and a SequenceConstruct, which [`known_elements`] then removes.
fn split(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let sequence = patch.result(id)?;
    let node = &patch[id];

    let will_vanish = !patch.is_output(sequence)
        && patch.consumers(sequence).all(|user| can_be_resolved(patch, &patch[user]));
    ensure(will_vanish, "the sequence itself is needed")?;
    let axis = patch.axis(x, node.int("axis").or_no_match()?)?;
    let keeps_axis = node.flag("keepdims");
    ensure(node.input(1).is_none() || keeps_axis, "runtimes differ on whether it keeps the axis")?;
    let sizes = part_sizes(patch, id, axis)?;
    matches(!sizes.is_empty())?;

    let count = sizes.len();
    let mut parts =
        patch.emit_results(Op::Split, vec![x.into(), sizes.into()], attrs![axis = axis], count);
    if !keeps_axis {
        for part in &mut parts {
            *part = op!(patch, Squeeze(*part, [axis]));
        }
    }
    replace_by_sequence(patch, parts)
}

fn can_be_resolved(graph: &Graph, reader: &Node) -> bool {
    match reader.kind() {
        Op::SequenceAt => reader.input(1).is_some_and(|index| graph.ints(index).is_some()),
        op => READERS.contains(&op),
    }
}

/// The sizes of the parts of a SplitToSequence. Its second input lists them, or gives one for all.
fn part_sizes(graph: &Graph, split: NodeId, axis: i64) -> Rewrite<Vec<i64>> {
    let [x] = graph.operands(split)?;
    let given = graph.constant_ints(split, 1)?.unwrap_or_else(|| vec![1]);
    if graph[split].input(1).is_some_and(|sizes| graph[sizes].ty.rank() == Some(1)) {
        return Ok(given);
    }
    let length = graph.shape(x)?.get(axis as usize).and_then(Dim::fixed);
    let total = length.or_decline("the length is not known")?;
    let each = *given.first().or_no_match()?;
    matches(each > 0)?;
    // One part too many is enough to have the sequence declined as too long.
    let starts = (0..total).step_by(each as usize).take(MAX_LENGTH + 1);
    Ok(starts.map(|start| each.min(total - start)).collect())
}

/// One of the [`READERS`], on a sequence that is constructed from a list of tensors.
fn known_elements(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [sequence] = patch.operands(id)?;
    let source = &patch[patch.producer(sequence).or_no_match()?];
    matches(matches!(source.kind(), Op::SequenceConstruct | Op::SequenceEmpty))?;
    let mut elements = source.operands().collect_vec();
    let length = elements.len() as i64;

    // The position in one input, counted from the front.
    let position = |input: usize, default: i64, valid: Range<i64>| -> Rewrite<usize> {
        let index = match patch.constant_ints(id, input)? {
            Some(given) => *given.first().or_no_match()?,
            None => default,
        };
        let index = if index < 0 { index + length } else { index };
        matches(valid.contains(&index))?;
        Ok(index as usize)
    };
    match patch[id].kind() {
        Op::SequenceAt => patch.finish(elements[position(1, 0, 0..length)?]),
        Op::SequenceLength => {
            let length = patch.add_constant(Tensor::scalar(length));
            patch.finish(length)
        }
        Op::SequenceErase => {
            elements.remove(position(1, -1, 0..length)?);
            replace_by_sequence(patch, elements)
        }
        Op::SequenceInsert => {
            elements.insert(position(2, length, 0..length + 1)?, patch[id].input(1).or_no_match()?);
            replace_by_sequence(patch, elements)
        }
        _ => concat_elements(patch, id, elements),
    }
}

fn concat_elements(patch: &mut Patch<'_>, node: NodeId, mut elements: Vec<ValueId>) -> Rewrite {
    let axis = patch[node].int("axis").or_no_match()?;
    if patch[node].flag("new_axis") {
        for element in &mut elements {
            *element = op!(patch, Unsqueeze(*element, [axis]));
        }
    }
    let inputs = elements.into_iter().map(Operand::from).collect();
    let concat = patch.emit(Op::Concat, inputs, attrs![axis = axis]);
    patch.finish(concat)
}
