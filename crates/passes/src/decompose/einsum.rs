//! Einsum, as transposes, sums, and elementwise or matrix products, from left to right.

use graphlathe_ir::einsum::terms_and_result;
use graphlathe_ir::{Dim, NodeId, Op, Operand, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, ensure};
use itertools::Itertools;

use super::sizes::{product, reshape};

pub fn einsum(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let node = patch[id].clone();
    let equation = node.string("equation").or_no_match()?.replace(' ', "");
    let (operand_terms, result) = terms_and_result(&equation);
    let wanted = labels(&result, patch.rank(patch.result(id)?)?)?;
    let mut terms = Vec::new();
    for (text, value) in operand_terms.split(',').zip(node.operands()) {
        let term = Term { value, labels: labels(text, patch.rank(value)?)? };
        terms.push(term.without_repeats(patch)?);
    }
    let (first, rest) = terms.split_first().or_no_match()?;
    let mut product = first.clone();
    for (index, factor) in rest.iter().enumerate() {
        let later = rest[index + 1..].iter().flat_map(|term| &term.labels);
        let needed = later.chain(&wanted).copied().collect_vec();
        product = multiply(patch, &product, factor, &needed)?;
    }
    let y = product.summed_to(patch, &wanted).aligned(patch, &wanted);
    patch.finish(y)
}

/// The labels of a term of `rank`. An ellipsis becomes digits that count down to 0, so that its
/// axes line up from the right in all terms, as broadcasting needs.
fn labels(text: &str, rank: i64) -> Rewrite<Vec<char>> {
    let mut labels = text.to_string();
    if let Some((before, after)) = text.split_once("...") {
        let hidden = (0..rank - (before.len() + after.len()) as i64).rev();
        let digits: Option<String> = hidden.map(|axis| char::from_digit(axis as u32, 10)).collect();
        labels = [before, &digits.or_decline("its ellipsis hides over ten axes")?, after].concat();
    }
    ensure(labels.chars().count() as i64 == rank, "its equation does not fit its inputs")?;
    Ok(labels.chars().collect())
}

/// The product of two terms, with only the labels that are `needed` afterwards.
fn multiply(patch: &mut Patch<'_>, left: &Term, right: &Term, needed: &[char]) -> Rewrite<Term> {
    let left = left.summed_to(patch, &[needed, &right.labels].concat());
    let right = right.summed_to(patch, &[needed, &left.labels].concat());
    // A label that both have is a batch axis if it is needed later, and else is summed over.
    let (shared, rows): (Vec<char>, Vec<char>) =
        left.labels.iter().partition(|label| right.labels.contains(label));
    let (batch, inner): (Vec<char>, Vec<char>) =
        shared.iter().partition(|label| needed.contains(label));
    let columns =
        right.labels.iter().copied().filter(|label| !shared.contains(label)).collect_vec();
    if inner.is_empty() {
        let labels = [&left.labels[..], &columns].concat();
        let value = op!(patch, Mul(left.aligned(patch, &labels), right.aligned(patch, &labels)));
        return Ok(Term { value, labels });
    }

    // MatMul broadcasts the batch, but not the axes that it sums.
    let left = left.expanded(patch, &right, &inner)?;
    let right = right.expanded(patch, &left, &inner)?;
    // A single matrix on the right is broadcast, so the left's rows need no merging.
    let unmerged = if batch.is_empty() { rows.len().saturating_sub(1) } else { 0 };
    let (leading, rows) = rows.split_at(unmerged);
    let stack = [&batch, leading].concat();
    let a = left.matrices(patch, &stack, rows, &inner)?;
    let b = right.matrices(patch, &batch, &inner, &columns)?;
    let mut value = op!(patch, MatMul(a, b));
    if rows.len() > 1 || columns.len() > 1 {
        let mut sizes = (0..stack.len() as i64).map(|axis| patch.size(value, axis)).collect_vec();
        sizes.extend(left.sizes(patch, rows)?);
        sizes.extend(right.sizes(patch, &columns)?);
        value = reshape(patch, value, &sizes);
    } else if rows.is_empty() || columns.is_empty() {
        value = op!(patch, Squeeze(value, unit_axes(rows, &columns)));
    }
    Ok(Term { value, labels: [&stack, rows, &columns].concat() })
}

/// The axes of size 1 that turn a vector or a scalar into a matrix.
fn unit_axes(rows: &[char], columns: &[char]) -> Vec<i64> {
    let mut axes = Vec::new();
    if rows.is_empty() {
        axes.push(-2);
    }
    if columns.is_empty() {
        axes.push(-1);
    }
    axes
}

/// A tensor with a label for each axis.
#[derive(Clone)]
struct Term {
    value: ValueId,
    labels: Vec<char>,
}

impl Term {
    fn axis(&self, label: char) -> Option<i64> {
        self.labels.iter().position(|&own| own == label).map(|axis| axis as i64)
    }

    fn dim(&self, patch: &Patch<'_>, label: char) -> Rewrite<Dim> {
        let axis = self.axis(label).or_no_match()? as usize;
        patch.shape(self.value)?.get(axis).cloned().or_no_match()
    }

    fn sizes(&self, patch: &mut Patch<'_>, labels: &[char]) -> Rewrite<Vec<ValueId>> {
        let size = |&label: &char| Ok(patch.size(self.value, self.axis(label).or_no_match()?));
        labels.iter().map(size).collect()
    }

    /// A label that occurs twice takes the diagonal: every `n + 1`th element of its two axes.
    fn without_repeats(self, patch: &mut Patch<'_>) -> Rewrite<Term> {
        let mut pairs = (0..self.labels.len()).tuple_combinations();
        let Some((first, second)) = pairs.find(|&(a, b)| self.labels[a] == self.labels[b]) else {
            return Ok(self);
        };
        // The two axes go to the end, where they are flattened into one.
        let others =
            (0..self.labels.len()).filter(|&axis| axis != first && axis != second).collect_vec();
        let labels = others.iter().chain([&first]).map(|&axis| self.labels[axis]).collect();
        let mut sizes =
            others.iter().map(|&axis| patch.size(self.value, axis as i64)).collect_vec();
        let order = others.into_iter().chain([first, second]).map(|axis| axis as i64).collect();
        let moved = transpose(patch, self.value, order);
        let side = patch.size(self.value, first as i64);
        sizes.push(op!(patch, Mul(side, side)));
        let flat = reshape(patch, moved, &sizes);
        let value = op!(patch, Slice(flat, [0], [i64::MAX], [-1], op!(patch, Add(side, 1))));
        Term { value, labels }.without_repeats(patch)
    }

    /// Summed over the labels that are not `kept`.
    fn summed_to(&self, patch: &mut Patch<'_>, kept: &[char]) -> Term {
        let (labels, summed): (Vec<char>, Vec<char>) =
            self.labels.iter().partition(|label| kept.contains(label));
        if summed.is_empty() {
            return self.clone();
        }
        let axes = summed.into_iter().filter_map(|label| self.axis(label)).collect_vec();
        Term { value: op!(patch, ReduceSum(self.value, axes; keepdims = 0)), labels }
    }

    /// With its axes in the order of `labels`, ready to broadcast along those that it lacks.
    fn aligned(&self, patch: &mut Patch<'_>, labels: &[char]) -> ValueId {
        let order = labels.iter().filter_map(|&label| self.axis(label)).collect();
        let ordered = transpose(patch, self.value, order);
        // Broadcasting adds the leading axes by itself.
        let is_lacking = |&label: &char| self.axis(label).is_none();
        let lacking = labels.iter().skip_while(|label| is_lacking(label)).positions(is_lacking);
        let axes = lacking.map(|axis| axis as i64).collect_vec();
        if axes.is_empty() { ordered } else { op!(patch, Unsqueeze(ordered, axes)) }
    }

    /// As large as `other` along those of `labels` on which it may be 1 and `other` not.
    fn expanded(&self, patch: &mut Patch<'_>, other: &Term, labels: &[char]) -> Rewrite<Term> {
        let mut growing = Vec::new();
        for &label in labels {
            let own = self.dim(patch, label)?;
            let others = other.dim(patch, label)?;
            let may_be_one = own.fixed().is_none_or(|size| size == 1);
            if may_be_one && !others.is(1) && !own.same_as(&others) {
                growing.push(label);
            }
        }
        if growing.is_empty() {
            return Ok(self.clone());
        }
        let size = |&label: &char| match other.axis(label) {
            Some(axis) if growing.contains(&label) => Operand::from(patch.size(other.value, axis)),
            _ => Operand::from([1]),
        };
        let sizes = self.labels.iter().map(size).collect();
        let shape = patch.emit(Op::Concat, sizes, attrs![axis = 0]);
        Ok(Term { value: op!(patch, Expand(self.value, shape)), labels: self.labels.clone() })
    }

    /// With an axis for each of `batch`, one for all `rows` and one for all `columns`.
    fn matrices(
        &self,
        patch: &mut Patch<'_>,
        batch: &[char],
        rows: &[char],
        columns: &[char],
    ) -> Rewrite<ValueId> {
        let ordered = self.aligned(patch, &[batch, rows, columns].concat());
        if rows.len() == 1 && columns.len() == 1 {
            return Ok(ordered);
        }
        if rows.len() <= 1 && columns.len() <= 1 {
            return Ok(op!(patch, Unsqueeze(ordered, unit_axes(rows, columns))));
        }
        let mut sizes = self.sizes(patch, batch)?;
        for group in [rows, columns] {
            let factors = self.sizes(patch, group)?;
            sizes.push(product(patch, factors));
        }
        Ok(reshape(patch, ordered, &sizes))
    }
}

fn transpose(patch: &mut Patch<'_>, x: ValueId, order: Vec<i64>) -> ValueId {
    if order.is_sorted() { x } else { op!(patch, Transpose(x; perm = order)) }
}
