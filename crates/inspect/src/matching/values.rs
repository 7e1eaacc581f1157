//! Matches that follow from the elements that values had on a run.

use graphlathe_ir::ValueId;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pairs::{Evidence, Matching};
use super::sketch::Sketch;
use super::structure::Strictness;

impl Matching<'_> {
    /// Gives each of `of_b` the nearest of `of_a`, if that is within a relative `tolerance`
    /// and any counterpart that it has is not.
    pub fn match_values(
        &mut self,
        of_a: &[(ValueId, Sketch)],
        of_b: &[(ValueId, Sketch)],
        tolerance: f64,
    ) {
        let sorted = of_a
            .iter()
            .sorted_by(|a, b| a.1.projection.total_cmp(&b.1.projection).then(a.0.cmp(&b.0)));
        let by_shape = sorted.into_group_map_by(|(_, sketch)| &sketch.shape);
        let by_value: FxHashMap<_, _> =
            of_a.iter().map(|(value, sketch)| (*value, sketch)).collect();
        let mut far = Vec::new();
        for (value, sketch) in of_b {
            let Some(alike) = by_shape.get(&sketch.shape) else { continue };
            let reach = tolerance * sketch.norm();
            if let Some(counterpart) = self.of(*value)
                && let Some(other) = by_value.get(&counterpart)
                && other.shape == sketch.shape
                && sketch.distance(other) <= reach
            {
                continue;
            }
            far.push(*value);
            let first =
                alike.partition_point(|other| other.1.projection < sketch.projection - reach);
            let near = alike[first..]
                .iter()
                .take_while(|other| other.1.projection <= sketch.projection + reach);
            let nearest = near
                .map(|other| (sketch.distance(&other.1), other.0))
                .min_by(|a, b| a.0.total_cmp(&b.0));
            if let Some((distance, counterpart)) = nearest
                && distance <= reach
            {
                self.unset(*value);
                self.set(*value, counterpart, Evidence::Values);
            }
        }
        self.follow_structure(Strictness::EqualNodes);
        self.unset_disproved_names(&far);
    }

    /// A name proves nothing if its two values differ, and that of `a` has been matched elsewhere.
    fn unset_disproved_names(&mut self, differing: &[ValueId]) {
        let is_proved = |&value: &ValueId| {
            matches!(self.evidence(value), Some(Evidence::Values | Evidence::Structure))
        };
        let proved: FxHashSet<ValueId> =
            self.b.values().filter(is_proved).filter_map(|value| self.of(value)).collect();
        for &value in differing {
            if self.evidence(value) == Some(Evidence::Name)
                && self.of(value).is_some_and(|counterpart| proved.contains(&counterpart))
            {
                self.unset(value);
            }
        }
    }
}
