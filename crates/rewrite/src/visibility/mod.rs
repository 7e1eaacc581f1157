//! Where a change of rounding changes the result by much more than a rounding error.
//!
//! The mean of 25 ones is 1. If a rewrite makes it 0.99999994, a comparison with 1 flips: the change
//! is *visible* to that node. So each node that is sensitive to a last digit, a tiny number or the
//! sign of a zero marks its operands, and the marks are propagated back through the graph. They end
//! at a product with trained weights, whose last digits are arbitrary and differ between runtimes
//! already.

mod change;
mod digits;
mod marks;

use std::cell::OnceCell;

use graphlathe_ir::{Graph, ValueId, ValueTable};

use crate::edit::Edit;
pub use change::Visible;
pub use digits::is_short;

/// Two analyses of a graph. Each is made when a rule first asks for it, and then kept up to date.
#[derive(Default)]
pub(crate) struct Visibility {
    /// Which changes of each value are visible.
    marks: OnceCell<ValueTable<Visible>>,
    /// Which results of nodes have arbitrary last digits.
    arbitrary: OnceCell<ValueTable<bool>>,
}

impl Visibility {
    /// Whether some later node is sensitive to one of the changes in `change`.
    pub fn is_visible(&self, graph: &Graph, value: ValueId, change: Visible) -> bool {
        let marks = self.marks.get_or_init(|| marks::of_graph(graph));
        marks[value].intersects(change)
    }

    /// Whether `value` is a trained weight or is computed from one, so that its elements are
    /// unlikely to meet any threshold exactly.
    pub fn has_arbitrary_digits(&self, graph: &Graph, value: ValueId) -> bool {
        let arbitrary = self.arbitrary.get_or_init(|| digits::of_graph(graph));
        arbitrary[value] || digits::is_trained(graph, value)
    }

    /// Carries what is known over to the values of a patch that is about to be applied.
    pub fn update(&mut self, graph: &Graph, edit: &Edit) {
        if let Some(marks) = self.marks.get_mut() {
            // Each new value gets the marks of all the values that the patch replaces.
            let mut inherited = Visible::NONE;
            for &(old, _) in &edit.replacements {
                inherited = inherited | marks[old];
            }
            let results = edit.added.nodes.iter().flat_map(|&node| graph[node].results());
            for value in results.chain(edit.replacements.iter().map(|&(_, new)| new)) {
                marks[value] = marks[value] | inherited;
            }
        }
        if let Some(arbitrary) = self.arbitrary.get_mut() {
            for &node in &edit.added.nodes {
                digits::propagate(graph, node, arbitrary);
            }
        }
    }
}
