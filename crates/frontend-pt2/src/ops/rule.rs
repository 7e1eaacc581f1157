//! What a rule is: the operators that it serves, its body, and what its results alias.

use crate::build::Val;
use crate::call::{Call, Lowered};

/// The result of a rule that has one.
pub type One<'a> = Lowered<Val<'a>>;
/// The first results, in order. It is an error only to use one that is left out.
pub type Many<'a> = Lowered<Vec<Val<'a>>>;

/// The translation of one or more PyTorch operators.
pub struct Rule {
    /// Separated by spaces, with no overload, and with no namespace if that is `aten`.
    pub names: &'static str,
    body: Body,
    pub aliasing: Aliasing,
    pub takes_complex: bool,
    pub needs_older_opset: bool,
}

enum Body {
    One(for<'a> fn(&Call<'a>) -> One<'a>),
    Many(for<'a> fn(&Call<'a>) -> Many<'a>),
}

/// What memory the results share with the first argument.
#[derive(Clone, Copy)]
pub enum Aliasing {
    /// The results are new tensors.
    None,
    /// The result is that very tensor.
    Same,
    /// Each result is a view of it.
    View(Inverse),
    /// A view of all elements in their order if the strides allow it, and otherwise a copy.
    ViewIfPossible,
    /// The results may view any argument, so none of them may be written afterwards.
    Untracked,
}

/// How a write to a view reaches the tensor that it views.
#[derive(Clone, Copy)]
pub enum Inverse {
    /// The view holds all elements in their order.
    Reshape,
    /// From the view's call and its new value, the new value of the first argument.
    By(for<'a> fn(&Call<'a>, Val<'a>) -> One<'a>),
    /// Element by element. The same view of a tensor of positions says where each one goes.
    Scatter,
}

/// A rule with one result.
pub const fn one(names: &'static str, body: for<'a> fn(&Call<'a>) -> One<'a>) -> Rule {
    Rule::new(names, Body::One(body))
}

/// A rule with any number of results.
pub const fn many(names: &'static str, body: for<'a> fn(&Call<'a>) -> Many<'a>) -> Rule {
    Rule::new(names, Body::Many(body))
}

impl Rule {
    const fn new(names: &'static str, body: Body) -> Rule {
        Rule {
            names,
            body,
            aliasing: Aliasing::None,
            takes_complex: false,
            needs_older_opset: false,
        }
    }

    /// Says that the rule itself handles complex tensors, with their last axis of two parts.
    pub const fn complex(self) -> Rule {
        Rule { takes_complex: true, ..self }
    }

    pub const fn aliasing(self, aliasing: Aliasing) -> Rule {
        Rule { aliasing, ..self }
    }

    pub const fn view(self, inverse: Inverse) -> Rule {
        self.aliasing(Aliasing::View(inverse))
    }

    /// Says that ONNX Runtime runs the rule's nodes only up to opset 21.
    pub const fn older_opset(self) -> Rule {
        Rule { needs_older_opset: true, ..self }
    }

    /// Runs the body, even on complex tensors that it was not written for.
    pub fn apply_as_written<'a>(&self, call: &Call<'a>) -> Many<'a> {
        match self.body {
            Body::One(body) => Ok(vec![body(call)?]),
            Body::Many(body) => body(call),
        }
    }
}
