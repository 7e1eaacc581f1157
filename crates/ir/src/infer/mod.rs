//! Type and shape inference, with symbolic dimensions and symbolic values of small integer tensors.
//!
//! Only the inputs' declarations and the weights are trusted, and not the names of dimensions; every
//! other type is worked out anew, but for the results of operators that have no rule. What inference
//! states holds on every run that ends without an error. Element types come from the schemas, and
//! shapes from each dialect's [`ShapeRules`], which see one node through a [`Site`]. What those rules
//! require of sizes becomes the graph's [`Constraints`](crate::Constraints).

mod contents;
mod control;
mod driver;
mod fresh;
mod labels;
mod outcome;
pub(crate) mod rules;
mod site;

pub use driver::{infer, infer_again, infer_by_labels, infer_node};
pub use fresh::is_fresh;
pub use labels::{label_of, without_labels};
pub use outcome::{Outcome, Stop};
pub use rules::ShapeRules;
pub use site::{Fact, Site};
