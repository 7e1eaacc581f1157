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
mod quantization;
mod recurrent;
mod reductions;
mod resizing;
mod scatter;
mod slices;
mod ties;
mod views;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::build::Val;
use crate::call::{Call, Lowered};

const FAMILIES: &[&[Rule]] = &[
    activations::RULES,
    arithmetic::RULES,
    attention::RULES,
    complex::RULES,
    convolution::RULES,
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
    views::RULES,
];

static BY_NAME: LazyLock<FxHashMap<&str, &Rule>> = LazyLock::new(|| named_rules().collect());

type One<'a> = Lowered<Val<'a>>;
/// The first results, in order. It is an error only to use one that is left out.
type Many<'a> = Lowered<Vec<Val<'a>>>;

pub struct Rule {
    /// Separated by spaces, with no overload, and with no namespace if that is `aten`.
    names: &'static str,
    body: Body,
    sharing: Sharing,
    takes_complex: bool,
    pub needs_older_opset: bool,
}

enum Body {
    One(for<'a> fn(&Call<'a>) -> One<'a>),
    Many(for<'a> fn(&Call<'a>) -> Many<'a>),
}

/// What the results share with the first argument.
#[derive(Clone, Copy)]
pub enum Sharing {
    Fresh,
    /// The result is that very tensor.
    Same,
    View(Inverse),
    /// A view of all elements in their order if the strides allow it, and otherwise a copy.
    ViewIfPossible,
    /// The results may view any argument, so none of them may be written afterwards.
    Untracked,
}

/// How a write to a view reaches the tensor that it views.
#[derive(Clone, Copy)]
pub enum Inverse {
    Reshape,
    /// From the view's call and its new value, the new value of the first argument.
    By(for<'a> fn(&Call<'a>, Val<'a>) -> One<'a>),
    /// Element by element, to where the view of a tensor of positions says.
    Scatter,
}

#[derive(Clone, Copy)]
pub struct Found {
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

const fn one(names: &'static str, body: for<'a> fn(&Call<'a>) -> One<'a>) -> Rule {
    Rule::new(names, Body::One(body))
}

const fn many(names: &'static str, body: for<'a> fn(&Call<'a>) -> Many<'a>) -> Rule {
    Rule::new(names, Body::Many(body))
}

impl Rule {
    const fn new(names: &'static str, body: Body) -> Rule {
        Rule {
            names,
            body,
            sharing: Sharing::Fresh,
            takes_complex: false,
            needs_older_opset: false,
        }
    }

    /// Says that the rule is written for complex tensors as they are held.
    const fn complex(self) -> Rule {
        Rule { takes_complex: true, ..self }
    }

    const fn sharing(self, sharing: Sharing) -> Rule {
        Rule { sharing, ..self }
    }

    const fn view(self, inverse: Inverse) -> Rule {
        self.sharing(Sharing::View(inverse))
    }

    /// Says that ONNX Runtime runs the rule's nodes only up to opset 21.
    const fn older_opset(self) -> Rule {
        Rule { needs_older_opset: true, ..self }
    }

    pub fn sharing_in(&self, call: &Call<'_>) -> Sharing {
        match self.sharing {
            _ if call.name == "einsum" && linear::is_rearrangement(call) => Sharing::Untracked,
            Sharing::View(Inverse::By(_)) if call.is_complex() => Sharing::View(Inverse::Scatter),
            sharing => sharing,
        }
    }

    pub fn apply<'a>(&self, call: &Call<'a>) -> Many<'a> {
        if call.is_complex() && !self.takes_complex {
            complex::apply(self, call)
        } else {
            self.apply_as_written(call)
        }
    }

    fn apply_as_written<'a>(&self, call: &Call<'a>) -> Many<'a> {
        match self.body {
            Body::One(body) => Ok(vec![body(call)?]),
            Body::Many(body) => body(call),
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
pub fn find(operator: &str) -> Option<Found> {
    let name = match operator.matches('.').count() {
        2 => operator.rsplit_once('.')?.0,
        _ => operator,
    };
    let name = name.strip_prefix("aten.").unwrap_or(name);
    let look_up = |name: &str, form| {
        BY_NAME.get_key_value(name).map(|(&name, &rule)| Found { name, rule, form })
    };
    let is_view = |found: &Found| matches!(found.rule.sharing, Sharing::Same | Sharing::View(_));
    look_up(name, Form::Plain)
        .or_else(|| look_up(name.strip_suffix('_')?, Form::InPlace))
        .or_else(|| look_up(&format!("__{}", name.strip_prefix("__i")?), Form::InPlace))
        .or_else(|| look_up(name.strip_suffix("_copy")?, Form::Copy).filter(is_view))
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
