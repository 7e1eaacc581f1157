//! Decides the units that no rule pins, so that the fewest bytes are moved.
//!
//! This is a minimum cut. The source is fp32 and the sink is the low type. A value costs one cast
//! if its writer and readers are not all on one side, and an fp32 unit costs its wider traffic.

use graphlathe_ir::{Graph, NodeId, Source, ValueId};
use itertools::Itertools;

use super::classify::Pin;
use super::flow::{Flow, Slot, is_f32};
use super::max_flow::{Network, UNBOUNDED};
use super::work::is_heavy;

/// A cast reads 4 bytes and writes 2, where an fp32 result only takes 2 more than a low one.
const CAST_FACTOR: i64 = 3;
/// What launching a kernel costs, in elements.
const LAUNCH: i64 = 1024;
/// The size that is assumed for a dynamic axis, and the elements of a value of unknown rank.
const DYNAMIC_SIZE: i64 = 64;
const UNKNOWN_ELEMENTS: i64 = 1 << 16;

/// For each unit, whether it computes in the low type.
pub(super) fn place(graph: &Graph, flow: &Flow, pins: &[Option<Pin>]) -> Vec<bool> {
    let mut network = Network::default();
    let (wide, low) = (network.add_vertex(), network.add_vertex());
    let mut vertices: Vec<usize> = pins
        .iter()
        .map(|pin| {
            pin.as_ref()
                .map_or_else(|| network.add_vertex(), |pin| if pin.low { low } else { wide })
        })
        .collect();
    let members = |vertices: &[usize], value: ValueId| {
        let side = |place: Option<(usize, Slot)>| match place {
            Some((unit, Slot::Follows)) => Some(vertices[unit]),
            Some((_, Slot::Any)) => None,
            _ => Some(wide),
        };
        let writer = (graph.constant(value).is_none() || graph.producer(value).is_some())
            .then(|| flow.writer(value));
        let readers = graph[value].uses().iter().map(|&used| flow.reader(used));
        writer.into_iter().chain(readers).filter_map(side).sorted_unstable().dedup().collect_vec()
    };
    let floats = graph.values().filter(|&value| is_f32(graph, value)).collect_vec();
    // A sequence cannot be cast, so fp32 spreads along it, and a request for the low type gives way.
    let containers =
        floats.iter().copied().filter(|&value| graph[value].ty.as_tensor().is_none()).collect_vec();
    for &value in &containers {
        let units =
            flow.writer(value).map(|(unit, _)| unit).into_iter().chain(flow.readers(graph, value));
        units
            .filter(|&unit| vertices[unit] == low)
            .collect_vec()
            .into_iter()
            .for_each(|unit| vertices[unit] = network.add_vertex());
    }
    for value in floats {
        let (members, size) = (members(&vertices, value), elements(graph, value));
        if graph[value].source() == Source::Constant && graph.constant(value).is_some() {
            members.into_iter().for_each(|reader| network.add_edge(reader, low, size));
            continue;
        }
        if let Some((writer, Slot::Follows)) = flow.writer(value) {
            network.add_edge(vertices[writer], low, size);
        }
        let cost = if graph[value].ty.as_tensor().is_some() {
            CAST_FACTOR * size + LAUNCH
        } else {
            UNBOUNDED
        };
        match members.as_slice() {
            [] | [_] => {}
            &[a, b] => {
                [(a, b), (b, a)].into_iter().for_each(|(from, to)| network.add_edge(from, to, cost))
            }
            _ if members.contains(&wide) && members.contains(&low) => {}
            _ => {
                // The edge between these two is cut exactly when the members are divided.
                let (entry, exit) = (network.add_vertex(), network.add_vertex());
                network.add_edge(entry, exit, cost);
                for member in members {
                    network.add_edge(member, entry, UNBOUNDED);
                    network.add_edge(exit, member, UNBOUNDED);
                }
            }
        }
    }
    let is_wide = network.source_side(wide, low);
    vertices.into_iter().map(|vertex| !is_wide[vertex]).collect()
}

/// How many weights a node multiplies by, if it is a matrix product or convolution.
pub(super) fn multiplied_weights(graph: &Graph, node: NodeId) -> f64 {
    let weights = graph[node].input(1).filter(|_| is_heavy(graph, node));
    weights.map_or(0.0, |weights| {
        graph[weights].ty.fixed_shape().map_or(1.0, |_| elements(graph, weights) as f64)
    })
}

/// An estimate of how many elements a value has.
fn elements(graph: &Graph, value: ValueId) -> i64 {
    let Some(shape) = graph[value].ty.leaf().and_then(|leaf| leaf.shape.as_ref()) else {
        return UNKNOWN_ELEMENTS;
    };
    shape
        .iter()
        .fold(1i64, |count, dim| count.saturating_mul(dim.fixed().unwrap_or(DYNAMIC_SIZE)))
        .clamp(1, 1 << 36)
}
