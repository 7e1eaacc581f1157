//! One product for the queries, keys and values of an attention, where they have one source.

use graphlathe_ir::{Graph, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure, matches};

use super::{without_bias, zeros};

pub const RULE: Rule = Rule { name: "pack-projections", roots: &[Op::Attention], rewrite };

/// `result = source · weights + bias`.
struct Projection {
    result: ValueId,
    nodes: Vec<NodeId>,
    source: ValueId,
    weights: Tensor,
    bias: Option<Tensor>,
}

/// The projection that `value` comes from, past rotation, scaling and the splitting of heads.
fn projection(graph: &Graph, mut value: ValueId) -> Option<Projection> {
    let passed = [Op::Mul, Op::Reshape, Op::RotaryEmbedding, Op::Transpose];
    while let Some(node) = passed.iter().find_map(|&op| graph.made_by(value, op)) {
        value = graph[node].input(0)?;
    }
    let (product, bias) = without_bias(graph, value);
    let node = graph.made_by(product, Op::MatMul)?;
    let [source, weights] = graph.operands(node).ok()?;
    // A weight that others read would be stored twice.
    let owned = graph[weights].uses().len() == 1;
    Some(Projection {
        result: value,
        nodes: vec![node, graph.producer(value)?],
        source,
        weights: graph.constant(weights).filter(|weights| owned && weights.shape().len() == 2)?,
        bias: bias.and_then(|bias| graph.constant(bias)),
    })
}

fn rewrite(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    matches(patch.legality.target().prefers_contrib(Op::MsAttention))?;
    let [Some(q), Some(k), Some(v)] = patch.operands(node)?.map(|x| projection(patch, x)) else {
        return matches(false);
    };
    let (source, dtype, parts) = (q.source, q.weights.dtype(), [q, k, v]);
    ensure(parts.iter().all(|part| part.source == source), "they have different sources")?;
    let [a, b, c] = parts.each_ref().map(|part| part.nodes[0]);
    ensure(a != b && b != c && a != c, "they are one product already")?;
    let widths = parts.each_ref().map(|part| part.weights.shape()[1]);
    parts.iter().flat_map(|part| &part.nodes).for_each(|&node| patch.absorb(node));
    patch.build_after(source);

    let weights = Tensor::side_by_side(&parts.each_ref().map(|part| part.weights.clone()));
    let mut packed = op!(patch, MatMul(source, weights.or_no_match()?));
    if parts.iter().any(|part| part.bias.is_some()) {
        let biases = parts
            .iter()
            .zip(widths)
            .map(|(part, width)| part.bias.clone().or_else(|| zeros(dtype, width)));
        let biases = biases.collect::<Option<Vec<_>>>().or_no_match()?;
        packed = op!(patch, Add(packed, Tensor::side_by_side(&biases).or_no_match()?));
    }
    let inputs = vec![packed.into(), widths.map(|width| width as i64).into()];
    let results = patch.emit_results(Op::Split, inputs, attrs![axis = -1], 3);
    patch.keep(node);
    parts.iter().zip(results).try_for_each(|(part, new)| patch.replace(part.result, new))
}
