//! Matrix products. One with a matrix of weights is a FULLY_CONNECTED, with the bias that follows.

use graphlathe_ir::{Graph, NodeId, ValueId};
use itertools::Itertools;

use super::convolution::zeros;
use crate::circle::emit::{count, is_f32, is_weight, reshape, sizes, transpose};
use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

pub const RULES: &[Rule] = &[
    Rule { name: "vector-as-matrix", roots: &["MatMul"], rewrite: vectors },
    Rule { name: "fully-connected", roots: &["MatMul"], rewrite: fully_connected },
    Rule { name: "einsum-as-matmul", roots: &["Einsum"], rewrite: einsum },
];

fn vectors(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let [a, b] = patch.operands(node)?;
    let (left, right) = (sizes(patch, a)?, sizes(patch, b)?);
    matches(left.len() == 1 || right.len() == 1)?;
    let a = if let [length] = left[..] { reshape(patch, a, &[1, length]) } else { a };
    let b = if let [length] = right[..] { reshape(patch, b, &[length, 1]) } else { b };
    let (product, to) = (op!(patch, MatMul(a, b)), sizes(patch, patch.result(node)?)?);
    let y = reshape(patch, product, &to);
    patch.finish(y)
}

/// The Add that gives each of `columns` of a product its bias, and that bias.
fn bias_after(graph: &Graph, product: ValueId, columns: i64) -> Option<(NodeId, ValueId)> {
    let add = graph.only_used_by(product, "Add")?;
    let bias = graph.other_operand(add, product).filter(|&bias| is_weight(graph, bias))?;
    let shape = sizes(graph, bias).ok()?;
    (shape.last() == Some(&columns) && count(&shape) == columns).then_some((add, bias))
}

/// Its operand is always a matrix, since onert gets the shape wrong with `keep_num_dims`.
fn fully_connected(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([x, weights], product) = (patch.operands(node)?, patch.result(node)?);
    matches(is_f32(patch, x) && is_weight(patch, weights))?;
    let [inner, columns] = sizes(patch, weights)?.into_iter().collect_array().or_no_match()?;
    let (last, bias) = match bias_after(patch, product, columns) {
        Some((add, bias)) => {
            patch.build_before(add);
            (add, reshape(patch, bias, &[columns]))
        }
        None => (node, zeros(patch, columns)),
    };
    let to = sizes(patch, patch.result(last)?)?;
    let rows = reshape(patch, x, &[count(&to) / columns, inner]);
    let weights = transpose(patch, weights, &[1, 0]);
    let y = circle!(patch, FULLY_CONNECTED(rows, weights, bias));
    let y = reshape(patch, y, &to);
    patch.finish(y)
}

/// An operand of an Einsum, with a label for each axis.
struct Term {
    value: ValueId,
    labels: Vec<char>,
}

impl Term {
    fn sizes(&self, graph: &Graph, labels: &[char]) -> Rewrite<Vec<i64>> {
        let shape = sizes(graph, self.value)?;
        Ok(self.axes(labels)?.into_iter().map(|axis| shape[axis as usize]).collect())
    }

    fn axes(&self, labels: &[char]) -> Rewrite<Vec<i64>> {
        let axis = |label| Some(self.labels.iter().position(|own| own == label)? as i64);
        labels.iter().map(axis).collect::<Option<_>>().or_no_match()
    }

    /// With one axis for each of `groups`, and summed over the labels that none of them has.
    fn arranged(&self, patch: &mut Patch<'_>, groups: &[&[char]]) -> Rewrite<ValueId> {
        let kept = groups.concat();
        let summed =
            self.labels.iter().copied().filter(|label| !kept.contains(label)).collect_vec();
        let x = op!(patch, ReduceSum(self.value, self.axes(&summed)?; noop_with_empty_axes = 1));
        let ordered = transpose(patch, x, &self.axes(&[kept, summed].concat())?);
        let lengths = groups.iter().map(|group| Ok(count(&self.sizes(patch, group)?)));
        let lengths: Vec<_> = lengths.try_collect()?;
        Ok(reshape(patch, ordered, &lengths))
    }

    /// The product of two terms, with only the labels that are `needed` afterwards.
    fn times(&self, patch: &mut Patch<'_>, other: &Term, needed: &[char]) -> Rewrite<Term> {
        let among = |term: &Term, peer: &Term, shared: bool, stays: bool| {
            let fits = |label: &char| {
                peer.labels.contains(label) == shared && needed.contains(label) == stays
            };
            term.labels.iter().copied().filter(fits).collect_vec()
        };
        let (batch, inner) = (among(self, other, true, true), among(self, other, true, false));
        let (rows, columns) = (among(self, other, false, true), among(other, self, false, true));
        let shared = [&batch[..], &inner].concat();
        ensure(self.sizes(patch, &shared)? == other.sizes(patch, &shared)?, "it broadcasts")?;
        let a = self.arranged(patch, &[&batch, &rows, &inner])?;
        let b = other.arranged(patch, &[&batch, &inner, &columns])?;
        let own = [batch, rows].concat();
        let shape = [self.sizes(patch, &own)?, other.sizes(patch, &columns)?].concat();
        let product = op!(patch, MatMul(a, b));
        Ok(Term { value: reshape(patch, product, &shape), labels: [own, columns].concat() })
    }
}

/// The labels of a term of `rank`. An ellipsis becomes digits, which count down to 0.
fn labels(text: &str, rank: usize) -> Option<Vec<char>> {
    let Some((before, after)) = text.split_once("...") else { return Some(text.chars().collect()) };
    let hidden = (0..rank.checked_sub(before.len() + after.len())?).rev();
    let hidden: Option<String> = hidden.map(|axis| char::from_digit(axis as u32, 10)).collect();
    Some([before, &hidden?, after].concat().chars().collect())
}

fn einsum(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let equation = patch[id].string("equation").or_no_match()?.replace(' ', "");
    let (given, wanted) = equation.split_once("->").unzip();
    let term = |(text, value): (&str, ValueId)| {
        let rank = sizes(patch, value)?.len();
        let labels = labels(text, rank).filter(|labels| labels.len() == rank).or_no_match()?;
        ensure(labels.iter().all_unique(), "it takes a diagonal")?;
        Ok(Term { value, labels })
    };
    let texts = given.unwrap_or(&equation).split(',');
    let mut terms: Vec<Term> = texts.zip(patch[id].operands()).map(term).try_collect()?;
    let to = sizes(patch, patch.result(id)?)?;
    let implied = || {
        let letters = equation.chars().filter(char::is_ascii_alphabetic);
        let once = letters.filter(|&letter| equation.matches(letter).count() == 1);
        format!("...{}", once.sorted().collect::<String>())
    };
    let wanted = labels(&wanted.map_or_else(implied, String::from), to.len()).or_no_match()?;
    let mut product = terms.pop().or_no_match()?;
    while let Some(term) = terms.pop() {
        let needed =
            terms.iter().flat_map(|term| &term.labels).chain(&wanted).copied().collect_vec();
        product = term.times(patch, &product, &needed)?;
    }
    let y = product.arranged(patch, &wanted.chunks(1).collect_vec())?;
    patch.finish(y)
}
