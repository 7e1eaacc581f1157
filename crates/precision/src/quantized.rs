//! Q/DQ nodes, which a runtime fuses with the product between them if all have one precision.

use graphlathe_ir::{Graph, NodeId, Op};
use graphlathe_rewrite::Matching;
use rustc_hash::FxHashMap;

use crate::flow::{Flow, UnitId, UnitTable};
use crate::form::{Form, Pin, Pins};
use crate::reason::Reason;
use crate::work::is_heavy;

/// Whether a node quantizes to narrow numbers, or makes floats of them. The half types do
/// not hold wider integers, such as those of a bias.
pub(crate) fn has_half_form(graph: &Graph, node: NodeId) -> bool {
    let quantized = match graph[node].kind() {
        Op::QuantizeLinear => graph[node].output(0),
        Op::DequantizeLinear | Op::MsGatherBlockQuantized => graph[node].input(0),
        _ => None,
    };
    quantized.and_then(|value| graph[value].ty.dtype()).is_some_and(|dtype| dtype.bits() <= 8)
}

/// Pins all of a quantized computation to fp32 if any of it is: a QuantizeLinear with the
/// DequantizeLinear nodes that share its scale, and those with the products that read them.
pub(crate) fn keep_together(graph: &Graph, flow: &Flow, pins: &mut Pins) {
    let mut tied = UnitTable::<Vec<UnitId>>::default();
    let mut pending = Vec::new();
    let quantizers = flow.units().filter(|(_, unit)| graph[unit.node].op.is(Op::QuantizeLinear));
    let quantizers: FxHashMap<_, _> = quantizers.map(|(id, unit)| (unit.node, id)).collect();
    for (id, unit) in flow.units().filter(|(_, unit)| unit.op(graph) == Op::DequantizeLinear) {
        let source = graph[unit.node].input(0).and_then(|x| graph.made_by(x, Op::QuantizeLinear));
        let mut partners = Vec::from_iter(source.and_then(|node| quantizers.get(&node).copied()));
        for result in unit.results() {
            let multiplies = |reader: &UnitId| {
                let node = flow[*reader].node;
                is_heavy(graph, node) && graph[node].operands().take(2).any(|x| x == result)
            };
            partners.extend(flow.readers(graph, result).filter(multiplies));
        }
        for partner in partners {
            tied[id].push(partner);
            tied[partner].push(id);
            pending.extend([id, partner]);
        }
    }
    while let Some(unit) = pending.pop() {
        if pins[unit].as_ref().is_none_or(|pin| pin.form == Form::Low) {
            continue;
        }
        for &partner in &tied[unit] {
            if pins[partner].as_ref().is_none_or(Pin::is_preference) {
                pins[partner] = Some(Pin::fp32(Reason::Quantized));
                pending.push(partner);
            }
        }
    }
}
