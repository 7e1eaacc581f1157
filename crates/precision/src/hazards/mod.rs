//! Arithmetic that a narrow type can break on inputs that no change of level, length or padding
//! makes of the samples: another token, a later position, a row of zeros.
//!
//! A hazard is a set of units that stay fp32 together. Some start at a value that the low type
//! cannot hold (`sources`) and follow it through the graph (`forward`). Others start at an operand
//! that must be exact, and go back through what computes it (`backward`).

mod backward;
mod forward;
mod sources;
mod sums;

use graphlathe_ir::Graph;

use crate::flow::{Flow, Unit, UnitId, UnitTable};
use crate::limits::CalibratedOptions;
use crate::precision::LowPrecision;
use crate::ranges::Ranges;
use crate::reason::Reason;
use forward::Forward;
pub(crate) use sources::is_clamp_limit;

/// For each unit, the first hazard that it is part of.
pub(crate) fn find(
    graph: &Graph,
    flow: &Flow,
    ranges: &Ranges,
    options: &CalibratedOptions,
) -> UnitTable<Option<Reason>> {
    let precision = options.precision;
    let forward = Forward::new(graph, flow, ranges);
    let mut found = Found { forward, reasons: UnitTable::default() };

    found.add(Reason::Quantized, backward::before_dynamic_quantizers(graph, flow));
    found.add(Reason::Shape, backward::shape_arithmetic(graph, flow));
    found.spread(Reason::Positions, |unit| sources::makes_large_integers(graph, ranges, unit));
    found.spread(Reason::Statistics, |unit| sources::squares_for_a_sum(graph, unit));
    // These are hazards of range, and bf16 has the range of fp32.
    if precision == LowPrecision::Fp16 {
        found.spread(Reason::Epsilon, |unit| sources::guards_with_epsilon(graph, unit, precision));
        found.spread(Reason::Mask, |unit| sources::makes_a_mask(graph, ranges, unit));
    }
    found.spread(Reason::Mask, |unit| sources::reads_a_given_mask(graph, unit));
    for (unit, reason) in backward::sensitive_arithmetic(graph, flow) {
        found.add(reason, [unit]);
    }
    found.add(Reason::RunningSum, sums::long_chains(graph, flow, options.most_roundings()));
    found.add(Reason::Copied, backward::copies_of_inputs(graph, flow));
    found.reasons
}

/// The hazards found so far.
struct Found<'a> {
    forward: Forward<'a>,
    reasons: UnitTable<Option<Reason>>,
}

impl Found<'_> {
    /// Gives `reason` to those of `units` that have none yet.
    fn add(&mut self, reason: Reason, units: impl IntoIterator<Item = UnitId>) {
        for unit in units {
            self.reasons[unit].get_or_insert(reason);
        }
    }

    /// Adds the sources of a hazard, and the units that it reaches from them.
    fn spread(&mut self, reason: Reason, is_source: impl Fn(&Unit) -> bool) {
        let units = self.forward.spread(reason, is_source);
        self.add(reason, units);
    }
}

#[cfg(test)]
mod tests;
