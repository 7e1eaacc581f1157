//! Finds the few nodes that cause most of an error, in a few runs.
//!
//! Rounding errors are roughly independent, so their squares add up. The converted units are cut
//! into segments, in the order in which they run, and each run measures one segment's part of the
//! squared error by converting nothing else. The segments that would have to be widened are halved
//! again and again, so that the innocent halves can stay.

use graphlathe_ir::Graph;
use graphlathe_rewrite::Error;
use itertools::Itertools;

use super::classify::Pin;
use super::flow::Flow;
use super::placement::{multiplied_weights, place};
use super::report::Reason;

const HALVINGS: usize = 12;
/// Each time a plan misses, the next leaves half as much squared error.
const PLANS: usize = 5;
/// The share of the squared aim that the first plan leaves, since the parts are estimates.
const MARGIN: f64 = 0.8;

/// How many widened segments are tried in the low type again, and the least worth of one.
const PARDONS: usize = 4;
const WORTH_A_RUN: f64 = 0.05;

/// Runs a conversion, and returns the share of the tolerance that it uses.
pub(super) type Trial<'a> = dyn FnMut(&[Option<Pin>]) -> Result<f64, Error> + 'a;

struct Segment<'a> {
    /// Each unit, and what it is worth to have it in the low type.
    units: &'a [(usize, f64)],
    squared_error: f64,
}

impl Segment<'_> {
    fn worth(&self) -> f64 {
        self.units.iter().map(|(_, worth)| worth).sum()
    }
}

pub(super) fn repair(
    graph: &Graph,
    flow: &Flow,
    pins: &[Option<Pin>],
    missed: f64,
    aim: f64,
    trial: &mut Trial<'_>,
) -> Result<Vec<Option<Pin>>, Error> {
    let is_demanded =
        |unit: usize| pins[unit].as_ref().is_some_and(|pin| pin.reason != Reason::Heavy);
    let units = place(graph, flow, pins)
        .into_iter()
        .positions(|low| low)
        .filter(|&unit| !is_demanded(unit))
        .collect_vec();
    let weights =
        units.iter().map(|&unit| multiplied_weights(graph, flow.units[unit].node)).collect_vec();
    let total = weights.iter().sum::<f64>().max(1.0);
    let units = units
        .iter()
        .zip(weights)
        .map(|(&unit, weights)| (unit, weights / total + 0.5 / units.len() as f64))
        .collect_vec();
    let widened = |wide: &mut dyn Iterator<Item = &(usize, f64)>| {
        let mut pins = pins.to_vec();
        wide.for_each(|&(unit, _)| {
            pins[unit] = Some(Pin { low: false, reason: Reason::Repair, detail: None })
        });
        pins
    };

    let mut segments = vec![Segment { units: &units, squared_error: missed.powi(2) }];
    for _ in 0..HALVINGS {
        let guilty = culprits(&mut segments, MARGIN * aim.powi(2));
        let divisible = (0..guilty).filter(|&index| segments[index].units.len() > 1);
        let Some(index) =
            divisible.max_by(|&a, &b| segments[a].worth().total_cmp(&segments[b].worth()))
        else {
            break;
        };
        let whole = segments.swap_remove(index);
        let mut worth = whole
            .units
            .iter()
            .scan(0.0, |sum, (_, worth)| Some(std::mem::replace(sum, *sum + worth) + worth / 2.0));
        let middle = worth
            .position(|before| before > whole.worth() / 2.0)
            .unwrap_or(0)
            .clamp(1, whole.units.len() - 1);
        let (first, second) = whole.units.split_at(middle);
        let mut alone = |kept: &[(usize, f64)]| {
            let outside =
                |(unit, _): &&(usize, f64)| !(kept[0].0..=kept[kept.len() - 1].0).contains(unit);
            Ok::<_, Error>(trial(&widened(&mut units.iter().filter(outside)))?.powi(2))
        };
        let early = alone(first)?;
        // Subtracting is only good enough while it leaves a good part of the whole.
        let late = if early < 0.75 * whole.squared_error {
            whole.squared_error - early
        } else {
            alone(second)?
        };
        segments.extend([
            Segment { units: first, squared_error: early },
            Segment { units: second, squared_error: late },
        ]);
    }

    let mut tried = 0;
    for plan in 0..PLANS {
        let guilty =
            culprits(&mut segments, MARGIN * aim.powi(2) / 2f64.powi(plan as i32)).max(tried + 1);
        if guilty >= segments.len() {
            break;
        }
        let pins = widened(&mut segments[..guilty].iter().flat_map(|segment| segment.units));
        if trial(&pins)? > aim {
            tried = guilty;
            continue;
        }
        // The parts are estimates, so the dearest of several may not have been needed.
        let mut wide = segments[..guilty]
            .iter()
            .sorted_by(|a, b| b.worth().total_cmp(&a.worth()))
            .collect_vec();
        let mut needed = 0;
        for _ in 0..PARDONS {
            if needed >= wide.len() || wide.len() == 1 || wide[needed].worth() < WORTH_A_RUN {
                break;
            }
            let pardoned = wide.remove(needed);
            if trial(&widened(&mut wide.iter().flat_map(|segment| segment.units)))? > aim {
                wide.insert(needed, pardoned);
                needed += 1;
            }
        }
        return Ok(widened(&mut wide.iter().flat_map(|segment| segment.units)));
    }
    Ok(widened(&mut units.iter()))
}

/// Sorts the segments by error for their worth, and returns how many must go to leave `allowed`.
fn culprits(segments: &mut [Segment<'_>], allowed: f64) -> usize {
    segments
        .sort_by(|a, b| (b.squared_error / b.worth()).total_cmp(&(a.squared_error / a.worth())));
    let left = segments.iter().rev().scan(0.0, |sum, segment| {
        *sum += segment.squared_error;
        Some(*sum)
    });
    segments.len() - left.take_while(|&sum| sum <= allowed).count()
}
