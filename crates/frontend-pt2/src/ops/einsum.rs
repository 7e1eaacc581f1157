//! `einsum`. ONNX wants every ellipsis to be as long as the others and to reach the result, and
//! ONNX Runtime takes capitals only where the result is written out.

use graphlathe_ir::einsum::terms_and_result;
use graphlathe_ir::{Op, attrs};
use itertools::Itertools;

use super::integers::sum;
use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[one("einsum", einsum)];

const ELLIPSIS: &str = "...";

fn einsum<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["path"]);
    let equation = c.get::<&str>(0)?.replace(' ', "");
    let (terms, result) = terms_and_result(&equation);
    let given = terms.split(',').zip(c.vals(1)?).collect_vec();
    let longest_ellipsis = given.iter().filter_map(|&(term, x)| ellipsis_length(term, x)).max();
    let mut operands = Vec::new();
    for (term, x) in given {
        let x = x.cast(c.dtype());
        operands.push(lengthen_ellipsis(term, x, longest_ellipsis.unwrap_or(0)).into());
    }

    // Some axes that the result lacks are kept at its front, and summed afterwards. For integers
    // those are all that Einsum would only sum, since ONNX Runtime does not do that exactly.
    let mut kept = if c.dtype().is_integer() { only_summed(terms, &result) } else { String::new() };
    let mut kept_axes = kept.len() as i64;
    if let Some(length) = longest_ellipsis
        && !result.contains(ELLIPSIS)
    {
        kept.push_str(ELLIPSIS);
        kept_axes += length;
    }
    let equation = format!("{terms}->{kept}{result}");
    let product = c.builder.emit(Op::Einsum, operands, attrs![equation = equation.as_str()]);
    Ok(sum(product, &(0..kept_axes).collect_vec(), false))
}

/// How many axes of `x` the ellipsis in its term stands for, if there is one.
fn ellipsis_length(term: &str, x: Val<'_>) -> Option<i64> {
    let (before, after) = term.split_once(ELLIPSIS)?;
    Some(x.rank() - (before.len() + after.len()) as i64)
}

/// Adds axes of size 1 to `x` until its ellipsis, if it has one, stands for `length` axes.
fn lengthen_ellipsis<'a>(term: &str, x: Val<'a>, length: i64) -> Val<'a> {
    let Some(axis) = term.find(ELLIPSIS) else { return x };
    let own_length = ellipsis_length(term, x).unwrap_or(length);
    (own_length..length).fold(x, |x, _| x.unsqueeze(axis as i64))
}

/// The letters that are in one term only, and not in the result.
fn only_summed(terms: &str, result: &str) -> String {
    let is_in_one_term =
        |letter| terms.split(',').filter(|term| term.contains(letter)).count() == 1;
    let letters = terms.chars().filter(char::is_ascii_alphabetic).unique();
    letters.filter(|&letter| is_in_one_term(letter) && !result.contains(letter)).collect()
}

/// Whether an einsum has one operand, of which it may then return a view.
pub fn is_rearrangement(c: &Call<'_>) -> bool {
    c.vals(1).is_ok_and(|operands| operands.len() == 1)
}
