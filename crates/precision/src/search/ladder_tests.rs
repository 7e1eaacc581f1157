//! The ladder, on errors that are known.

use graphlathe_rewrite::Error;

use super::{Candidate, Candidates, Choices, Ladder};

/// A form is its number of bits, and costs as much. Each bit halves a unit's error.
struct Units {
    sensitivities: Vec<f64>,
    /// What a run shows, given the error by the estimates and the forms.
    truth: fn(f64, &[u32]) -> f64,
    runs: usize,
}

const EXACT: u32 = 32;

impl Units {
    fn new(sensitivities: &[f64], truth: fn(f64, &[u32]) -> f64) -> Units {
        Units { sensitivities: sensitivities.to_vec(), truth, runs: 0 }
    }

    fn estimate(&self, unit: usize, bits: u32) -> f64 {
        if bits == EXACT { 0.0 } else { (self.sensitivities[unit] / f64::from(1 << bits)).powi(2) }
    }

    fn ladder(&self) -> Ladder<u32> {
        Ladder::new(&self.candidates(), |unit, bits| self.estimate(unit, bits))
    }

    fn search(&mut self) -> Vec<u32> {
        let mut ladder = self.ladder();
        let rung = ladder.within_aim(self, 5).unwrap();
        ladder.forms(rung)
    }
}

impl Choices for Units {
    type Form = u32;

    fn candidates(&self) -> Vec<Candidates<u32>> {
        let candidate = |form: u32| Candidate { form, cost: form.into() };
        let unit = Candidates { exact: candidate(EXACT), lossy: [4, 8].map(candidate).into() };
        vec![unit; self.sensitivities.len()]
    }

    fn measure(&mut self, forms: &[u32]) -> Result<f64, Error> {
        self.runs += 1;
        let squares = forms.iter().enumerate().map(|(unit, &bits)| self.estimate(unit, bits));
        Ok((self.truth)(squares.sum::<f64>().sqrt(), forms))
    }
}

#[test]
fn right_estimates_take_one_run() {
    let mut units = Units::new(&[1.0, 100.0, 2.0, 1e4, 1.0], |error, _| error);
    assert_eq!((units.search(), units.runs), (vec![4, 8, 4, EXACT, 4], 1));
}

#[test]
fn estimates_that_are_off_by_a_factor_are_corrected() {
    let mut worse = Units::new(&[1.0, 8.0, 2.0], |error, _| 4.0 * error);
    assert_eq!((worse.search(), worse.runs), (vec![4, 8, 4], 2));
    let mut better = Units::new(&[1.0, 30.0, 20.0], |error, _| error / 10.0);
    assert_eq!((better.search(), better.runs), (vec![4, 4, 4], 2));
}

#[test]
fn an_error_that_no_estimate_foresaw_is_still_escaped() {
    let sensitivities: Vec<_> = (0..200).map(|unit| 1.0 / f64::from(unit + 1)).collect();
    let mut units =
        Units::new(&sensitivities, |x, forms| if forms[50] == 4 { f64::INFINITY } else { x });
    let forms = units.search();
    assert!(forms[50] > 4 && units.runs <= 12, "{} runs", units.runs);
    assert_eq!(Units::new(&[1.0, 2.0], |_, _| 2.0).search(), [EXACT; 2]);
}

#[test]
fn a_result_that_only_just_passes_gives_way_to_one_that_costs_little_more() {
    let mut sensitivities = vec![0.1; 20];
    sensitivities[0] = 14.5;
    assert_eq!(Units::new(&sensitivities, |error, _| error).search()[0], 8);
    // Here the step is too large a share of the cost, and there it does not help.
    assert_eq!(Units::new(&sensitivities[..2], |error, _| error).search()[0], 4);
    assert_eq!(Units::new(&sensitivities, |_, _| 0.95).search()[0], 4);
}

#[test]
fn a_budget_goes_to_the_most_sensitive_units() {
    let ladder = Units::new(&[1.0, 1e4, 30.0], |error, _| error).ladder();
    assert_eq!(ladder.within_cost(0.0), [4, 4, 4]);
    assert_eq!(ladder.within_cost(16.0), [4, 8, 4]);
    // The second step of the middle unit does not fit, and smaller ones take its place.
    assert_eq!(ladder.within_cost(24.0), [8, 8, 8]);
    assert_eq!(ladder.within_cost(40.0), [4, EXACT, 4]);
}
