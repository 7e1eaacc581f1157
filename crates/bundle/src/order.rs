//! An order in which models can run.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;

use crate::{Problems, Stage, Wiring};

/// One model has to run before another.
#[derive(Clone, Copy)]
struct Constraint<'a> {
    before: usize,
    after: usize,
    wire: &'a (String, String),
    feedback: bool,
}

/// Keeps the given order as far as the wires allow. A model runs after those that feed it, and
/// before those that feed back to it: LEAPP would otherwise deliver that value in the same step.
pub fn in_running_order(stages: Vec<Stage>, wiring: &Wiring) -> Result<Vec<Stage>, Problems> {
    let constraints = constraints(&stages, wiring);
    let mut waiting = vec![0; stages.len()];
    constraints.iter().for_each(|constraint| waiting[constraint.after] += 1);
    let followers = constraints.iter().map(|each| (each.before, each.after)).into_group_map();
    let mut ready: BTreeSet<_> = waiting.iter().positions(|&count| count == 0).collect();
    let mut order = Vec::new();
    while let Some(stage) = ready.pop_first() {
        order.push(stages[stage].clone());
        for &follower in followers.get(&stage).into_iter().flatten() {
            waiting[follower] -= 1;
            ready.extend((waiting[follower] == 0).then_some(follower));
        }
    }
    match waiting.iter().position(|&count| count > 0) {
        None => Ok(order),
        Some(stuck) => Err(describe(&cycle(stuck, &constraints, &waiting)).into()),
    }
}

/// A wire to an unknown model is left for [`Pipeline::new`](crate::Pipeline::new) to report.
fn constraints<'a>(stages: &[Stage], wiring: &'a Wiring) -> Vec<Constraint<'a>> {
    let positions: HashMap<_, _> =
        stages.iter().map(|stage| stage.name.as_str()).zip(0..).collect();
    let stage = |key: &str| positions.get(key.split_once('/')?.0).copied();
    let constraint = |wire: &'a (String, String), feedback: bool| {
        let (from, to) = (stage(&wire.0)?, stage(&wire.1)?);
        let (before, after) = if feedback { (to, from) } else { (from, to) };
        (!feedback || from != to).then_some(Constraint { before, after, wire, feedback })
    };
    let data = wiring.data.iter().filter_map(|wire| constraint(wire, false));
    data.chain(wiring.feedback.iter().filter_map(|wire| constraint(wire, true))).collect()
}

/// Goes back from a model that still waits, through others that do, until one comes up again.
fn cycle<'a>(
    start: usize,
    constraints: &[Constraint<'a>],
    waiting: &[usize],
) -> Vec<Constraint<'a>> {
    let unmet = constraints.iter().filter(|each| waiting[each.before] > 0);
    let cause: HashMap<_, _> = unmet.map(|each| (each.after, *each)).collect();
    let (mut path, mut seen, mut stage) = (Vec::new(), HashMap::new(), start);
    while !seen.contains_key(&stage) {
        seen.insert(stage, path.len());
        path.push(cause[&stage]);
        stage = cause[&stage].before;
    }
    path.split_off(seen[&stage]).into_iter().rev().collect()
}

fn describe(cycle: &[Constraint<'_>]) -> String {
    let wire = |each: &Constraint<'_>| {
        let kind = if each.feedback { " (feedback)" } else { "" };
        format!("{:?} -> {:?}{kind}", each.wire.0, each.wire.1)
    };
    let wires = cycle.iter().map(wire).join(", ");
    match cycle.iter().any(|each| each.feedback) {
        true => format!(
            "no order of the models suits {wires}: feedback must lead to the same model or an earlier one"
        ),
        false => format!("these connections form a cycle: {wires}; make one of them feedback"),
    }
}
