//! The symbols for the axes of the inputs.
//!
//! The name of a dimension is only a label: exporters give one name to axes of different sizes, and
//! runtimes accept that. So every dynamic axis gets a symbol of its own.

use rustc_hash::FxHashMap;

use super::fresh::name_unknowns;
use crate::{Dim, Graph, Name, NamePool, Type, name};

/// The type of each input of the main block. An axis whose label no other has is named by it; the
/// axes that share the label `batch` are `batch__1`, `batch__2` and so on.
pub(super) fn input_types(graph: &mut Graph, ir_version: i64) -> Vec<Type> {
    let declared = declared_types(graph, ir_version);
    let mut uses = FxHashMap::<Name, usize>::default();
    let mut pool = NamePool::default();
    for label in declared.iter().flat_map(Type::leaf_dims).filter_map(label_of) {
        pool.reserve(&label);
        *uses.entry(label).or_default() += 1;
    }
    let mut seen = FxHashMap::<Name, usize>::default();
    let mut symbol = |dim: &Dim| {
        let Some(label) = label_of(dim) else { return fixed_or_unknown(dim) };
        // A label that spells arithmetic would be mistaken for an expression in other symbols.
        let word = label.replace(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '.'), "_");
        if uses[&label] == 1 && word == label {
            return Dim::symbol(label);
        }
        let number = seen.entry(label).or_default();
        *number += 1;
        Dim::symbol(pool.fresh(&name!("{word}__{number}")))
    };
    let mut type_of = |declared: &Type| match declared {
        Type::Tensor(_) => name_unknowns(graph, declared.map_dims(&mut symbol)),
        Type::Optional(inner) if inner.as_tensor().is_some() => without_labels(declared),
        // The elements of a sequence need not be alike, and no runtime holds them to their sizes.
        _ => declared.map_dims(|_| Dim::Unknown),
    };
    declared.iter().map(&mut type_of).collect()
}

/// The type of each input if every label were true, arithmetic included.
pub(super) fn expected_types(graph: &mut Graph, ir_version: i64) -> Vec<Type> {
    let size = |dim: &Dim| match label_of(dim) {
        Some(_) => dim.read_label(),
        None => fixed_or_unknown(dim),
    };
    let declared = declared_types(graph, ir_version);
    declared.iter().map(|ty| name_unknowns(graph, ty.map_dims(size))).collect()
}

fn declared_types(graph: &Graph, ir_version: i64) -> Vec<Type> {
    let declared = graph.inputs().iter().map(|port| {
        let is_weight = ir_version < 4 || port.declared == Type::Unknown;
        match &graph[port.value()].weight {
            Some(weight) if is_weight => weight.ty(),
            _ => port.declared.clone(),
        }
    });
    declared.collect()
}

/// `None` also for the spellings of "any size" that look like a name.
pub fn label_of(dim: &Dim) -> Option<Name> {
    let Dim::Expr(_) = dim else { return None };
    let label = dim.as_symbol().cloned().unwrap_or_else(|| name!("{dim}"));
    let is_vague = label == "None" || !label.chars().any(char::is_alphabetic);
    if is_vague { None } else { Some(label) }
}

/// What a declared type proves: its element type, its rank and its fixed axes.
pub fn without_labels(declared: &Type) -> Type {
    declared.map_dims(fixed_or_unknown)
}

fn fixed_or_unknown(dim: &Dim) -> Dim {
    if let Dim::Fixed(0..) = dim { dim.clone() } else { Dim::Unknown }
}
