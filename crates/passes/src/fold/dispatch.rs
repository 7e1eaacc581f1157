//! Finds the kernel of a node, and runs it.

use graphlathe_ir::{Graph, NodeId, Op, Tensor, ValueId};
use graphlathe_rewrite::{OrDecline, Rewrite, ensure};

use super::call::{Call, Kernel, MAX_ELEMENTS};
use super::{deferred, elementwise, generate, index, layout, matrix, reduce};

fn kernel(op: Op) -> Option<Kernel> {
    let families = [
        elementwise::kernel,
        layout::kernel,
        index::kernel,
        reduce::kernel,
        matrix::kernel,
        generate::kernel,
    ];
    families.into_iter().find_map(|family| family(op))
}

/// Whether [`evaluate`] knows `op`.
pub(super) fn has_kernel(op: Op) -> bool {
    kernel(op).is_some() || deferred::only_reshapes(op)
}

/// The results of a typed node whose operands are constants. `NoMatch` if it has no kernel.
pub fn evaluate(graph: &Graph, node: NodeId) -> Rewrite<Vec<Tensor>> {
    let call = Call::new(graph, node).or_no_match()?;
    if let Some(tensors) = deferred::evaluate(&call) {
        return Ok(tensors);
    }
    let kernel = kernel(call.node.kind()).or_no_match()?;
    ensure(call.most_elements() <= MAX_ELEMENTS, "it is too large to compute")?;
    let tensors = kernel(&call).or_decline("its types or values are not supported")?;

    let outputs = call.node.outputs();
    let fits = |(tensor, output): (&Tensor, &Option<ValueId>)| {
        output.is_none_or(|value| !tensor.ty().conflicts_with(&graph[value].ty))
    };
    let is_as_inferred = tensors.len() >= outputs.len() && tensors.iter().zip(outputs).all(fits);
    ensure(is_as_inferred, "the result has another type than was inferred")?;
    Ok(tensors)
}
