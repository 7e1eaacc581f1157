//! Matches by name between a model and its quantized form.
//!
//! Quantized values are too far from the original's to be told from their neighbours by their
//! elements, so names count for more than elsewhere. Quantizing changes them in three ways: a copy
//! in the branch of an If starts with the branch's name, and there are the two suffixes below.

use graphlathe_ir::{Graph, Name, Op, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::names::is_named_and_computed;
use super::pairs::{Evidence, Matching};
use super::structure::Strictness;

/// Of a value that has other factors in its channels, and so is another quantity.
const SCALED: &str = "_scaled";
/// Of a value before it is rounded. The rounded one has the plain name.
const EXACT: &str = "_exact";

/// The names of the subgraphs of all Ifs.
pub(crate) fn branch_names(graph: &Graph) -> Vec<Name> {
    let ifs = graph.walk().into_iter().filter(|&node| graph[node].op.is(Op::If));
    let branches = ifs.flat_map(|node| graph[node].blocks());
    branches.map(|branch| graph[branch].name.clone()).unique().collect()
}

/// What the name of a value says about it.
enum Relation {
    /// It is this value of the original.
    Same(ValueId),
    /// Likewise, before a rounding.
    Unrounded(ValueId),
    Scaled,
}

/// The original's values by their names.
struct Originals<'a> {
    values: FxHashMap<&'a str, ValueId>,
    branches: &'a [Name],
}

impl Originals<'_> {
    /// A name that the original has is taken as it is, whatever it starts or ends with.
    fn relation(&self, name: &str) -> Option<Relation> {
        if let Some(&value) = self.values.get(name) {
            return Some(Relation::Same(value));
        }
        let outside = |branch: &Name| name.strip_prefix(branch.as_str())?.strip_prefix('/');
        if let Some(name) = self.branches.iter().find_map(outside) {
            return self.relation(name);
        }
        if name.trim_end_matches(EXACT).ends_with(SCALED) {
            return Some(Relation::Scaled);
        }
        Some(Relation::Unrounded(*self.values.get(name.strip_suffix(EXACT)?)?))
    }
}

/// The result of the QuantizeLinear and DequantizeLinear that alone read `value`.
fn rounded(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let through = |value: ValueId, op: Op| {
        let reader = &graph[graph.only_consumer(value)?];
        if reader.op.is(op) { reader.output(0) } else { None }
    };
    through(through(value, Op::QuantizeLinear)?, Op::DequantizeLinear)
}

impl<'a> Matching<'a> {
    /// Like [`Matching::new`], where `b` is quantized and has had Ifs with these `branches`.
    pub fn of_quantized(a: &'a Graph, b: &'a Graph, branches: &[Name]) -> Matching<'a> {
        let values = a.values().map(|value| (a[value].name.as_str(), value)).collect();
        let originals = Originals { values, branches };
        let mut matching = Matching::empty(a, b);
        matching.match_ports(a.inputs(), b.inputs());
        matching.match_ports(a.outputs(), b.outputs());

        let mut pairs = Vec::new();
        let mut has_scaled_values = false;
        let is_inner = |&value: &ValueId| is_named_and_computed(b, value) && !b.is_interface(value);
        for value in b.values().filter(is_inner) {
            match originals.relation(&b[value].name) {
                Some(Relation::Same(namesake)) => pairs.push((value, namesake)),
                Some(Relation::Unrounded(namesake)) => {
                    // The rounding may clip what the readers ignore, as before a Relu. With no
                    // rounding, the value still lacks a bias or a factor.
                    let Some(rounded) = rounded(b, value) else { continue };
                    matching.exclude(rounded);
                    pairs.push((value, namesake));
                }
                Some(Relation::Scaled) => {
                    matching.exclude(value);
                    has_scaled_values = true;
                }
                None => {}
            }
        }
        pairs.retain(|&(value, namesake)| matching.may_match(value, namesake));

        // A quantized layer has another operator than its namesake, which speaks for nothing.
        let keeps_operator = |&(value, _): &(ValueId, ValueId)| {
            let op = b.producer(value).map_or(Op::Other, |node| b[node].op.id());
            !op.quantizes() && !op.is_matmul()
        };
        if matching.are_coincidences(&pairs.iter().copied().filter(keeps_operator).collect_vec()) {
            pairs.clear();
        }
        matching.names_hold = has_scaled_values || !pairs.is_empty();
        for (value, namesake) in pairs {
            matching.set(value, namesake, Evidence::Name);
        }
        matching.follow_structure(Strictness::EqualNodes);
        matching
    }
}
