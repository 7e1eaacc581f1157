//! Looking rows up in a quantized table.

use graphlathe_ir::{DType, Graph, NodeBuilder, NodeId, Place, Tensor, ValueId, op};
use graphlathe_quantize::{Transform, rotation_matrix};
use graphlathe_rewrite::Error;

use super::nodes::{add_nodes, divert, rotate, take_over, transposed};
use super::weights::Stored;

/// Has `lookup` read the stored table, whose rows undo `transform` for a layer that shares them.
pub(super) fn look_up(
    graph: &mut Graph,
    lookup: NodeId,
    table: &Stored<'_>,
    transform: &Transform,
) -> Result<(), Error> {
    let (Some(indices), Some(result)) = (graph[lookup].input(1), graph[lookup].output(0)) else {
        return Ok(());
    };
    // The node itself then stays, and reads the whole table as floats.
    let mut from_floats = None;
    if !table.can_be_gathered() {
        if transform.factors.is_none() {
            return Ok(());
        }
        from_floats = divert(graph, result);
    }
    let rows = add_nodes(graph, Place::After(lookup), lookup, |builder| {
        let mut rows = from_floats.unwrap_or_else(|| gather(builder, table, indices));
        if let Some(size) = transform.rotation {
            rows = rotate(builder, rows, transposed(&rotation_matrix(size)));
        }
        if let Some(factors) = &transform.factors {
            rows = op!(builder, Mul(rows, Tensor::vector(factors)));
        }
        rows
    })?;
    take_over(graph, result, rows);
    Ok(())
}

fn gather(builder: &mut NodeBuilder<'_>, table: &Stored<'_>, indices: ValueId) -> ValueId {
    let Stored { codes, scales, .. } = *table;
    if table.is_packed_for_ort() {
        let (bits, size) = (table.form.bits() as i64, table.kernels.block_size as i64);
        return op!(builder, MsGatherBlockQuantized(codes, indices, scales; bits = bits, block_size = size));
    }
    let rows = op!(builder, Cast(op!(builder, Gather(codes, indices)); to = DType::F32));
    let factors = op!(builder, Unsqueeze(op!(builder, Gather(scales, indices)), [-1]));
    op!(builder, Mul(rows, factors))
}
