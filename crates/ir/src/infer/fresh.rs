//! The symbols that inference makes up for sizes that it cannot express.

use crate::{Dim, Graph, Name, Type, name};

/// Symbols that inference makes up start with this.
const FRESH: &str = "unk__";

/// Whether inference made this symbol up, for a size that depends on data or that it cannot follow.
pub fn is_fresh(symbol: &str) -> bool {
    symbol.starts_with(FRESH)
}

/// Names each unknown axis of a tensor. Those of a sequence stay unknown: its elements may differ.
pub(super) fn name_unknowns(graph: &mut Graph, ty: Type) -> Type {
    name_unknowns_from(graph, ty, 0)
}

/// The same, for axes that are known to be `least` or more.
pub(super) fn name_unknowns_from(graph: &mut Graph, ty: Type, least: i64) -> Type {
    if !has_unknowns(&ty) {
        return ty;
    }
    ty.map_dims(|dim| {
        if dim.is_known() {
            return dim.clone();
        }
        graph.fresh_symbols += 1;
        Dim::symbol_at_least(name!("{FRESH}{}", graph.fresh_symbols - 1), least)
    })
}

pub(super) fn has_unknowns(ty: &Type) -> bool {
    ty.shape().is_some_and(|shape| !shape.iter().all(Dim::is_known))
}

/// The number after those of the made-up symbols that the interface has as labels.
pub(super) fn first_free_symbol(graph: &Graph) -> u64 {
    let ports = graph.inputs().iter().chain(graph.outputs()).map(|port| &port.declared);
    let mut first = 0;
    for dim in ports.flat_map(Type::leaf_dims) {
        dim.for_each_symbol(&mut |symbol| {
            if let Some(number) = fresh_number(symbol) {
                first = first.max(number + 1);
            }
        });
    }
    first
}

/// `ty`, with the made-up symbols from number `first` on turned back into unknowns.
pub(super) fn forget_fresh(ty: &Type, first: u64) -> Type {
    let replacement = |symbol: &Name| match fresh_number(symbol) {
        Some(number) if number >= first => Some(Dim::Unknown),
        _ => None,
    };
    ty.map_dims(|dim| dim.substitute(&replacement))
}

fn fresh_number(symbol: &str) -> Option<u64> {
    symbol.strip_prefix(FRESH)?.parse::<u32>().ok().map(u64::from)
}
