//! The forms that a saved plan gives the units.

use graphlathe_ir::{Graph, Name, NodeTable};
use rustc_hash::{FxHashMap, FxHashSet};

use super::form::Form;
use super::unit::Unit;
use crate::error::{Error, PlanProblem};
use crate::form::Pin;
use crate::plan::PlannedQuantization;
use crate::reason::Reason;

/// What plans and reports call a unit: its first reader.
pub(super) fn name_of<'a>(graph: &'a Graph, unit: &Unit) -> Option<&'a Name> {
    Some(graph.label(unit.matrices[0].readers().next()?))
}

/// Pins the layers that were kept apart from their neighbours when the plan was made, so that the
/// units are the same.
pub(super) fn pins(plan: &PlannedQuantization, graph: &Graph) -> NodeTable<Option<Pin>> {
    let apart = FxHashSet::from_iter(&plan.apart);
    let nodes = graph.walk().into_iter().filter(|&node| apart.contains(graph.label(node)));
    nodes.map(|node| (node, Some(Pin::fp32(Reason::Plan)))).collect()
}

/// For each unit its planned form, which must be among its `candidates`, or none if it stays as it
/// is. Also says whether the plan was made for other units, and so has been fitted to these.
pub(super) fn read(
    plan: &PlannedQuantization,
    is_edited: bool,
    graph: &Graph,
    units: &[Unit],
    candidates: &[Vec<Form>],
) -> Result<(Vec<Vec<Form>>, bool), Error> {
    let names = units.iter().enumerate().filter_map(|(n, unit)| Some((name_of(graph, unit)?, n)));
    let by_name: FxHashMap<&Name, usize> = names.collect();
    let mut forms = vec![Vec::new(); units.len()];
    let mut is_listed = vec![false; units.len()];
    let mut was_fitted = false;
    for entry in &plan.layers {
        let refusal = |problem| Error::PlanEntry { node: entry.node.clone(), problem };
        let Some(&unit) = by_name.get(&entry.node) else {
            if is_edited {
                return Err(refusal(PlanProblem::NotInModel));
            }
            was_fitted = true;
            continue;
        };
        if std::mem::replace(&mut is_listed[unit], true) {
            return Err(refusal(PlanProblem::ListedTwice));
        }
        let form = Form::ALL.into_iter().find(|form| form.to_string() == entry.precision);
        match form {
            Some(Form::Float) => {}
            Some(form) if candidates[unit].contains(&form) => forms[unit].push(form),
            Some(_) if !is_edited => was_fitted = true,
            _ => {
                let known = candidates[unit].iter().chain([&Form::Float]).map(Form::to_string);
                let given = entry.precision.clone();
                return Err(refusal(PlanProblem::NoSuchForm { given, known: known.collect() }));
            }
        }
    }
    Ok((forms, was_fitted || (!is_edited && is_listed.contains(&false))))
}
