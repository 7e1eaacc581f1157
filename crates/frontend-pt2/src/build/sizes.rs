//! Which dynamic sizes can be 0. Several ONNX operators treat an empty tensor otherwise than
//! PyTorch does, and their longer forms are written only where one can occur.

use graphlathe_ir::{Dim, Name};
use rustc_hash::FxHashMap;

/// When a program runs, PyTorch checks a size against its minimum only if that is at least this.
const LEAST_ENFORCED_MINIMUM: i64 = 3;

/// The lower bounds of the program's symbolic sizes.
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

    /// Whether `size` can be 0, going by the minimums that PyTorch enforces.
    pub fn may_be_zero(&self, size: &Dim) -> bool {
        self.reaches_zero(size, LEAST_ENFORCED_MINIMUM)
    }

    /// Whether `size` can be 0, going by every recorded minimum.
    pub fn was_exported_for_zero(&self, size: &Dim) -> bool {
        self.reaches_zero(size, 1)
    }

    /// Records that each of `sizes` is positive, and so is their product.
    pub fn rule_out_zero(&mut self, sizes: &[Dim]) {
        for size in sizes.iter().cloned().chain([Dim::product(sizes)]) {
            let is_symbolic = size.is_known() && size.fixed().is_none();
            if is_symbolic && self.may_be_zero(&size) {
                self.positive.push(size);
            }
        }
    }

    /// Whether `size` can be 0 if recorded minimums below `least_trusted` are ignored.
    fn reaches_zero(&self, size: &Dim, least_trusted: i64) -> bool {
        if self.positive.iter().any(|positive| positive.same_as(size)) {
            return false;
        }
        // `Dim::bounds` takes each symbol to start at 0, so add its minimum to it.
        let shifted = size.substitute(&|symbol: &Name| match self.minimums.get(symbol) {
            Some(&minimum) if minimum >= least_trusted => {
                Some(Dim::symbol(symbol.clone()) + minimum)
            }
            _ => None,
        });
        let (lowest, _) = shifted.bounds();
        lowest < 1
    }
}
