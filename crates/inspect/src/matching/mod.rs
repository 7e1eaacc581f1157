//! Finds, for each value of one graph, the value of another that it stands for.
//!
//! The evidence is taken from the strongest down: the interface, names, equal structure with equal
//! weights, equal values on a run, and at last structure alone.

mod names;
mod nodes;
mod pairs;
mod quantized;
mod sketch;
mod structure;
mod values;

use graphlathe_ir::Graph;

pub(crate) use nodes::{is_copy, same_operator, through_copies};
pub use pairs::Evidence;
pub(crate) use pairs::Matching;
pub(crate) use quantized::branch_names;
pub(crate) use sketch::Sketch;
use structure::Strictness;

impl<'a> Matching<'a> {
    /// The matches that need neither a run nor a guess.
    pub fn new(a: &'a Graph, b: &'a Graph) -> Matching<'a> {
        let mut matching = Matching::empty(a, b);
        matching.match_ports(a.inputs(), b.inputs());
        matching.match_ports(a.outputs(), b.outputs());
        matching.match_names();
        matching.follow_structure(Strictness::EqualNodes);
        matching
    }

    /// Where names have failed, takes nodes of the same form for each other even if their weights differ.
    pub fn guess_the_rest(&mut self) {
        self.match_by_weights();
        self.follow_structure(Strictness::EqualNodes);
        self.follow_structure_back();
        self.follow_structure(Strictness::SameForm);
    }
}
