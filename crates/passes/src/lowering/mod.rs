//! From standard operators to the fastest forms that the target has.
//!
//! These passes run last, on a model whose precision is settled. For a target that has nothing but
//! standard operators they do nothing.

mod attention;
mod blocks;
mod projections;
mod unmasked;

use graphlathe_ir::{Attribute, DType, Graph, Op, Operand, Operator, Tensor, ValueId};
use graphlathe_rewrite::manager::PassInfo;
use graphlathe_rewrite::{Matching, Patch, Rewrite, matches};

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::of_rules(
            "pack-projections",
            "Computes the queries, keys and values of an attention in one product.",
            vec![projections::RULE],
        ),
        PassInfo::new(
            "branch-on-mask",
            "Tests at run time whether masks are all ones or causal, and then runs without them.",
            unmasked::run,
        )
        .canonical(),
        PassInfo::of_rules(
            "lower-to-target",
            "Uses the target's own fused operators.",
            [attention::RULES, blocks::RULES].concat(),
        ),
    ]
}

/// Adds a com.microsoft node, or ends the match if the target does not ask for it.
fn emit_fused(
    patch: &mut Patch<'_>,
    (name, results): (Op, usize),
    inputs: &[Option<ValueId>],
    attributes: Vec<Attribute>,
) -> Rewrite<Vec<ValueId>> {
    let dtype = inputs[0].and_then(|x| patch[x].ty.dtype());
    matches(
        patch.legality.target().prefers_contrib(name)
            && dtype.is_some_and(|dtype| dtype.bits() <= 32),
    )?;
    let inputs = inputs.iter().copied().map(Operand::from).collect();
    Ok(patch.emit_results(Operator::at(name, 1), inputs, attributes, results))
}

/// Whether `value` is a constant with one number for each element of the last axis of `x`.
fn is_row_of(graph: &Graph, value: ValueId, x: ValueId) -> bool {
    let width = || usize::try_from(graph[x].ty.shape()?.last()?.fixed()?).ok();
    graph.constant(value).zip(width()).is_some_and(|(row, width)| row.shape() == [width])
}

/// `value` before a bias was added, and that bias, if nothing else reads the sum.
fn without_bias(graph: &Graph, value: ValueId) -> (ValueId, Option<ValueId>) {
    let add = graph.made_by(value, Op::Add).filter(|_| graph[value].uses().len() == 1);
    add.and_then(|add| graph.commuted(add).find(|&(x, bias)| is_row_of(graph, bias, x)))
        .map_or((value, None), |(x, bias)| (x, Some(bias)))
}

fn zeros(dtype: DType, width: usize) -> Option<Tensor> {
    Tensor::from_f64s(dtype, &[width], vec![0.0; width])
}
