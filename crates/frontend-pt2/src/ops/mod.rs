//! One rule for each PyTorch operator, in a table for each family.
//!
//! A rule serves every overload of its operators, and their in-place forms. Three checks around it
//! keep an overload that it was not written for from being mistranslated: it must have read every
//! argument, its nodes must be valid, and its results must have the shapes that PyTorch recorded.
//! Results are cast to PyTorch's element types, so a rule may compute in a wider one.

mod activations;
mod arithmetic;
mod attention;
mod complex;
mod convolution;
mod cumulative;
mod division;
mod einsum;
mod extremes;
mod factories;
mod fourier;
mod images;
mod indexing;
mod integers;
mod joining;
mod linear;
mod logic;
mod norms;
mod pooling;
mod promotion;
mod quantization;
mod recurrent;
mod reductions;
mod resizing;
mod rule;
mod scatter;
mod slices;
mod special;
mod ties;
mod views;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::call::Call;
use rule::Many;
pub use rule::{Aliasing, Inverse, Rule};

const FAMILIES: &[&[Rule]] = &[
    activations::RULES,
    arithmetic::RULES,
    attention::RULES,
    complex::RULES,
    convolution::RULES,
    cumulative::RULES,
    division::RULES,
    einsum::RULES,
    extremes::RULES,
    factories::RULES,
    fourier::RULES,
    images::RULES,
    indexing::RULES,
    joining::RULES,
    linear::RULES,
    logic::RULES,
    norms::RULES,
    pooling::RULES,
    quantization::RULES,
    recurrent::RULES,
    reductions::RULES,
    resizing::RULES,
    scatter::RULES,
    slices::RULES,
    special::RULES,
    views::RULES,
];

static BY_NAME: LazyLock<FxHashMap<&str, &Rule>> = LazyLock::new(|| named_rules().collect());

/// The rule that serves an operator.
#[derive(Clone, Copy)]
pub struct RuleMatch {
    /// Which of the rule's names matched.
    pub name: &'static str,
    pub rule: &'static Rule,
    pub form: Form,
}

/// How an operator differs from the one that its rule names.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Plain,
    /// `add_` or `__iand__`: it writes its result to its first argument.
    InPlace,
    /// `permute_copy`: it is a view's operator, but shares nothing.
    Copy,
}

impl Rule {
    /// Adds the nodes for one call.
    pub fn apply<'a>(&self, call: &Call<'a>) -> Many<'a> {
        if call.is_complex() && !self.takes_complex {
            complex::apply(self, call)
        } else {
            self.apply_as_written(call)
        }
    }

    /// What the results of this call alias.
    pub fn aliasing_in(&self, call: &Call<'_>) -> Aliasing {
        if call.name == "einsum" && einsum::is_rearrangement(call) {
            return Aliasing::Untracked;
        }
        match self.aliasing {
            // An inverse function knows nothing of the axis that holds the parts.
            Aliasing::View(Inverse::By(_)) if call.is_complex() => Aliasing::View(Inverse::Scatter),
            aliasing => aliasing,
        }
    }
}

fn named_rules() -> impl Iterator<Item = (&'static str, &'static Rule)> {
    FAMILIES
        .iter()
        .copied()
        .flatten()
        .flat_map(|rule| rule.names.split(' ').map(move |name| (name, rule)))
}

/// The rule for an operator such as `aten.relu_.default` or `_operator.add`.
pub fn find(operator: &str) -> Option<RuleMatch> {
    let has_overload = operator.matches('.').count() == 2;
    let name = if has_overload { operator.rsplit_once('.')?.0 } else { operator };
    let name = name.strip_prefix("aten.").unwrap_or(name);
    look_up(name, Form::Plain).or_else(|| find_in_place(name)).or_else(|| find_copy(name))
}

/// The rule of `add` for `add_`, and that of `__and__` for `__iand__`.
fn find_in_place(name: &str) -> Option<RuleMatch> {
    look_up(name.strip_suffix('_')?, Form::InPlace)
        .or_else(|| look_up(&format!("__{}", name.strip_prefix("__i")?), Form::InPlace))
}

/// The rule of `permute` for `permute_copy`.
fn find_copy(name: &str) -> Option<RuleMatch> {
    let matched = look_up(name.strip_suffix("_copy")?, Form::Copy)?;
    match matched.rule.aliasing {
        Aliasing::Same | Aliasing::View(_) => Some(matched),
        _ => None,
    }
}

fn look_up(name: &str, form: Form) -> Option<RuleMatch> {
    let (&name, &rule) = BY_NAME.get_key_value(name)?;
    Some(RuleMatch { name, rule, form })
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    #[test]
    fn no_operator_has_two_rules() {
        let twice = super::named_rules().map(|(name, _)| name).duplicates().collect_vec();
        assert_eq!(twice, [""; 0]);
    }
}
