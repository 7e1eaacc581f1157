//! Which dynamic sizes can be 0. Several ONNX operators treat an empty tensor otherwise than
//! PyTorch does, and their longer forms are written only where one can occur.

use graphlathe_ir::{Dim, Graph, Name};
use rustc_hash::FxHashMap;

use super::Builder;

/// PyTorch checks a size against its minimum only from here on.
const LEAST_ENFORCED: i64 = 3;

pub struct Sizes {
    /// The least value that the export records for each symbol.
    minimums: FxHashMap<Name, i64>,
    /// Sizes for which an earlier operator would have raised an error if they were 0.
    positive: Vec<Dim>,
}

impl Sizes {
    pub fn new(minimums: FxHashMap<Name, i64>) -> Sizes {
        Sizes { minimums, positive: Vec::new() }
    }

    /// Whether `size` can be 0, going by the recorded minimums of at least `trusted`.
    fn reaches_zero(&self, size: &Dim, trusted: i64) -> bool {
        let from_minimum = |symbol: &Name| match self.minimums.get(symbol) {
            Some(&minimum) if minimum >= trusted => Some(Dim::symbol(symbol.clone()) + minimum),
            _ => None,
        };
        let is_positive = self.positive.iter().any(|positive| positive.same_as(size));
        !is_positive && size.substitute(&from_minimum).bounds().0 < 1
    }
}

impl Builder {
    /// Whether the program can run with this size at 0.
    pub fn may_be_zero(&self, size: &Dim) -> bool {
        self.sizes.borrow().reaches_zero(size, LEAST_ENFORCED)
    }

    /// Whether 0 is also among the sizes that the program was exported for.
    pub fn was_exported_for_zero(&self, size: &Dim) -> bool {
        self.sizes.borrow().reaches_zero(size, 1)
    }

    /// Records that the operator at hand rejects a 0 among `sizes`.
    pub fn rule_out_zero(&self, sizes: &[Dim]) {
        // A branch or a loop may not run.
        if self.block() != Graph::MAIN {
            return;
        }
        for size in sizes.iter().cloned().chain([Dim::product(sizes)]) {
            if size.is_known() && size.fixed().is_none() && self.may_be_zero(&size) {
                self.sizes.borrow_mut().positive.push(size);
            }
        }
    }
}
