//! Rotary position embeddings that turn the two halves of each head.

use graphlathe_ir::{Dim, Graph, NodeId, Op, ValueId, op};
use graphlathe_rewrite::matchers::reshapes::{regrouped, reshape_to};
use graphlathe_rewrite::matchers::slices::part_of;
use graphlathe_rewrite::matchers::transposes::transposed;
use graphlathe_rewrite::matchers::values::take;
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, Visible, ensure};
use rustc_hash::FxHashSet;

use super::statistics::attempt;

pub const RULES: &[Rule] = &[
    Rule { name: "rotary-embedding", roots: &[Op::Add], rewrite: with_rotated_half },
    Rule { name: "rotary-embedding", roots: &[Op::Concat], rewrite: half_by_half },
];

/// What `first` and `second` are the two halves of, along its last axis of four.
fn whole(graph: &Graph, first: ValueId, second: ValueId) -> Option<ValueId> {
    let (x, axis, range) = part_of(graph, first)?;
    let is_halved = graph[x].ty.shape()?.get(3)?.is(2 * range.end) && graph[x].ty.rank() == Some(4);
    (is_halved
        && axis == 3
        && range.start == 0
        && part_of(graph, second)? == (x, 3, range.end..2 * range.end))
        .then_some(x)
}

/// The two operands of a Concat along the last axis of four.
fn joined(graph: &Graph, node: NodeId) -> Option<[ValueId; 2]> {
    let &[Some(first), Some(second)] = graph[node].inputs() else { return None };
    matches!(graph[node].int("axis")?, -1 | 3).then_some([first, second])
}

/// `x * cos + concat(-second, first) * sin`, with tables that hold each angle twice.
fn with_rotated_half(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let (graph, mut inner): (&Graph, _) = (patch, Vec::new());
    let found = graph.commuted(root).find_map(|(straight, turned)| {
        let (straight, turned) =
            (graph.made_by(straight, Op::Mul)?, graph.made_by(turned, Op::Mul)?);
        graph.commuted(turned).find_map(|(rotated, sin)| {
            attempt(&mut inner, |inner| {
                let concat = graph.made_by(rotated, Op::Concat)?;
                let [negated, first] = joined(graph, concat)?;
                let x = whole(graph, first, take::<1>(graph, negated, Op::Neg, inner)?[0])?;
                inner.extend([straight, turned, concat]);
                Some((x, [graph.other_operand(straight, x)?, sin]))
            })
        })
    });
    let (x, tables) = found.or_no_match()?;
    let width = patch.shape(x)?[3].clone();
    let repeats = |&table: &ValueId| {
        patch[table].ty.shape().and_then(<[Dim]>::last) == Some(&width)
            && repeats_halves(patch, table)
    };
    ensure(
        tables.iter().all(repeats),
        "its tables do not provably hold each angle in both halves",
    )?;
    let tables =
        tables.map(|table| op!(patch, Slice(table, [0], [width.fixed().unwrap_or(0) / 2], [-1])));
    fuse(patch, root, x, tables, inner)
}

/// `concat(first * cos - second * sin, second * cos + first * sin)`.
fn half_by_half(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let (graph, mut inner): (&Graph, _) = (patch, Vec::new());
    let [real, imaginary] = joined(graph, root).or_no_match()?;
    let products = |terms: [ValueId; 2]| terms.map(|term| graph.made_by(term, Op::Mul));
    let ([Some(plus), Some(minus)], [Some(one), Some(other)]) = (
        products(take(graph, real, Op::Sub, &mut inner).or_no_match()?),
        products(take(graph, imaginary, Op::Add, &mut inner).or_no_match()?),
    ) else {
        return None.or_no_match();
    };
    let found = graph.commuted(plus).find_map(|(first, cos)| {
        graph.commuted(minus).find_map(|(second, sin)| {
            let crossed = |(a, b)| {
                graph.other_operand(a, second) == Some(cos)
                    && graph.other_operand(b, first) == Some(sin)
            };
            Some((whole(graph, first, second)?, [cos, sin]))
                .filter(|_| [(one, other), (other, one)].into_iter().any(crossed))
        })
    });
    let (x, tables) = found.or_no_match()?;
    inner.extend([plus, minus, one, other]);
    fuse(patch, root, x, tables, inner)
}

/// A value, and one of its axes, counted from 1 at the end.
type Axis = (ValueId, usize);

/// Whether the last axis provably holds the same values in both halves.
fn repeats_halves(graph: &Graph, table: ValueId) -> bool {
    const MAX_VALUES: usize = 64;
    let (mut pending, mut seen) = (vec![(table, 1)], FxHashSet::default());
    while let Some(axis) = pending.pop() {
        if !seen.insert(axis) {
            continue;
        }
        match repeats_if(graph, axis) {
            Some(sources) if seen.len() <= MAX_VALUES => pending.extend(sources),
            _ => return false,
        }
    }
    true
}

/// The axes of operands that must repeat their halves for this one to do so; `None` if nothing shows it.
fn repeats_if(graph: &Graph, (value, back): Axis) -> Option<Vec<Axis>> {
    let size = |(value, back): Axis| graph[value].ty.shape()?.iter().rev().nth(back - 1);
    if let Some(tensor) = graph.constant(value) {
        let row =
            tensor.shape().iter().rev().take(back).product::<usize>() * tensor.dtype().bits() / 8;
        let repeats = row > 0
            && tensor.bytes().chunks(row).all(|row| row[..row.len() / 2] == row[row.len() / 2..]);
        return repeats.then(Vec::new);
    }
    let (id, rank) = (graph.producer(value)?, graph[value].ty.rank()?);
    let (node, axis) = (&graph[id], rank as i64 - back as i64);
    let own_axis = || graph.axis(node.input(0)?, node.int("axis")?).ok();
    let is_broadcast =
        |x: ValueId| graph[x].ty.rank().is_some() && size((x, back)).is_none_or(|size| size.is(1));
    let sources = match node.kind() {
        Op::Concat if own_axis() == Some(axis) && matches!(node.inputs(), [a, b] if a == b) => {
            vec![]
        }
        Op::Transpose => {
            let (x, order) = transposed(graph, value)?;
            vec![(x, rank - order[axis as usize] as usize)]
        }
        Op::Slice => {
            let cuts = graph.constant_ints(id, 3).ok()??;
            if cuts.contains(&axis) || cuts.contains(&-(back as i64)) {
                return None;
            }
            vec![(node.input(0)?, back)]
        }
        Op::Gather if own_axis() == Some(0) && graph[node.input(0)?].ty.rank() > Some(back) => {
            vec![(node.input(0)?, back)]
        }
        Op::Expand => vec![(node.input(0)?, back)],
        op if op.is_elementwise() => {
            node.operands().filter(|&x| !is_broadcast(x)).map(|x| (x, back)).collect()
        }
        _ if back == 1 => vec![(regrouped(graph, id)?, 1)],
        _ => return None,
    };
    sources.iter().all(|&source| size(source) == size((value, back))).then_some(sources)
}

/// `tables` broadcast against one half of `x`, which has its heads on axis 1 or 2.
fn fuse(
    patch: &mut Patch<'_>,
    root: NodeId,
    x: ValueId,
    tables: [ValueId; 2],
    inner: Vec<NodeId>,
) -> Rewrite {
    let shape = patch.shape(x)?;
    patch.require(Op::RotaryEmbedding, patch.dtype(x)?)?;
    ensure(patch.same_shape(x, patch.result(root)?), "its tables may broadcast the result")?;
    patch.may_round_otherwise(x, patch.result(root)?, Visible::LAST_DIGIT)?;
    let padded = |table: ValueId| {
        patch
            .shape(table)
            .map(|own| [vec![Dim::ONE; 4usize.saturating_sub(own.len())], own].concat())
    };
    let shapes = [padded(tables[0])?, padded(tables[1])?];
    let heads = [1, 2].into_iter().find(|&axis| {
        shapes.iter().all(|table| table[axis].is(1) && table[3].clone() * 2 == shape[3])
    });
    let heads = heads.or_decline("its angles differ between heads")?;
    let mut caches = Vec::new();
    for (table, mut own) in tables.into_iter().zip(shapes) {
        own.remove(heads);
        let cache = reshape_to(patch, table, &own)?;
        // The operator does not broadcast its tables.
        let complete = own[0].same_as(&shape[0]) && own[1].same_as(&shape[3 - heads]);
        let full = |patch: &mut Patch<'_>| op!(patch, Concat(patch.size(x, 0), patch.size(x, 3 - heads as i64), [1]; axis = 0));
        caches.push(if complete { cache } else { op!(patch, Expand(cache, full(patch))) });
    }
    inner.into_iter().for_each(|node| patch.absorb(node));
    let turned = if heads == 1 {
        op!(patch, RotaryEmbedding(x, caches[0], caches[1]))
    } else {
        let count = shape[2].fixed().or_decline("the number of heads is not fixed")?;
        let packed =
            reshape_to(patch, x, &[shape[0].clone(), shape[1].clone(), shape[3].clone() * count])?;
        let turned = op!(patch, RotaryEmbedding(packed, caches[0], caches[1]; num_heads = count));
        reshape_to(patch, turned, &shape)?
    };
    patch.finish(turned)
}
