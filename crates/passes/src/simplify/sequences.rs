//! Sequences whose length is known, as plain tensors.

use graphlathe_ir::{Dim, Graph, NodeId, Op, Operand, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};
use itertools::Itertools;

pub const RULES: &[Rule] = &[
    Rule { name: "split-sequence", roots: &[Op::SplitToSequence], rewrite: split },
    Rule {
        name: "known-sequence",
        roots: &[
            Op::ConcatFromSequence,
            Op::SequenceAt,
            Op::SequenceErase,
            Op::SequenceInsert,
            Op::SequenceLength,
        ],
        rewrite: known_elements,
    },
];

/// Longer sequences stay, since each edit of one lists all its elements.
const MAX_LENGTH: usize = 1024;

fn construct(patch: &mut Patch<'_>, elements: Vec<ValueId>) -> Rewrite {
    ensure((1..=MAX_LENGTH).contains(&elements.len()), "the sequence is empty or very long")?;
    let sequence = patch.emit(
        Op::SequenceConstruct,
        elements.into_iter().map(Operand::from).collect(),
        Vec::new(),
    );
    patch.finish(sequence)
}

fn split(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node, sequence) = (patch.operands(id)?, patch[id].clone(), patch.result(id)?);
    let resolves = |user: NodeId| {
        patch[user].kind() != Op::SequenceAt
            || patch[user].input(1).and_then(|index| patch.ints(index)).is_some()
    };
    let reads = |user: NodeId| RULES[1].roots.contains(&patch[user].kind()) && resolves(user);
    ensure(
        !patch.is_output(sequence) && patch.consumers(sequence).all(reads),
        "the sequence itself is needed",
    )?;
    let axis = patch.axis(x, node.int("axis").or_no_match()?)?;
    ensure(
        node.input(1).is_none() || node.flag("keepdims"),
        "runtimes differ on whether it keeps the axis",
    )?;
    let given = patch.constant_ints(id, 1)?;
    let sizes = match given
        .clone()
        .filter(|_| node.input(1).is_some_and(|sizes| patch[sizes].ty.rank() == Some(1)))
    {
        Some(sizes) => sizes,
        None => {
            let total = patch
                .shape(x)?
                .get(axis as usize)
                .and_then(Dim::fixed)
                .or_decline("the length is not known")?;
            let each = given
                .as_ref()
                .map_or(Some(1), |size| size.first().copied())
                .filter(|&each| each > 0)
                .or_no_match()?;
            (0..total)
                .step_by(each as usize)
                .take(MAX_LENGTH + 1)
                .map(|start| each.min(total - start))
                .collect()
        }
    };
    matches(!sizes.is_empty())?;
    let count = sizes.len();
    let mut parts =
        patch.emit_results(Op::Split, vec![x.into(), sizes.into()], attrs![axis = axis], count);
    if given.is_none() && !node.flag("keepdims") {
        parts = parts.into_iter().map(|part| op!(patch, Squeeze(part, [axis]))).collect();
    }
    construct(patch, parts)
}

fn elements(graph: &Graph, sequence: ValueId) -> Option<Vec<ValueId>> {
    let node = &graph[graph.producer(sequence)?];
    matches!(node.kind(), Op::SequenceConstruct | Op::SequenceEmpty)
        .then(|| node.operands().collect())
}

fn known_elements(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([sequence], node) = (patch.operands(id)?, patch[id].clone());
    let mut elements = elements(patch, sequence).or_no_match()?;
    let length = elements.len() as i64;
    let position = |input: usize, default: i64, limit: i64| {
        let index = patch
            .constant_ints(id, input)?
            .map_or(Some(default), |index| index.first().copied())
            .or_no_match()?;
        Some(if index < 0 { index + length } else { index })
            .filter(|index| (0..limit).contains(index))
            .map(|index| index as usize)
            .or_no_match()
    };
    let result = match node.kind() {
        Op::SequenceAt => elements[position(1, 0, length)?],
        Op::SequenceLength => patch.add_constant(Tensor::scalar(length)),
        Op::SequenceErase => {
            elements.remove(position(1, -1, length)?);
            return construct(patch, elements);
        }
        Op::SequenceInsert => {
            elements.insert(position(2, length, length + 1)?, node.input(1).or_no_match()?);
            return construct(patch, elements);
        }
        _ => {
            let axis = node.int("axis").or_no_match()?;
            let part = |element: ValueId| {
                if node.flag("new_axis") { op!(patch, Unsqueeze(element, [axis])) } else { element }
                    .into()
            };
            let parts = elements.into_iter().map(part).collect_vec();
            patch.emit(Op::Concat, parts, attrs![axis = axis])
        }
    };
    patch.finish(result)
}
