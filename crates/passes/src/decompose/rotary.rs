//! Rotary position embeddings.

use graphlathe_ir::{NodeId, Tensor, ValueId, op};
use graphlathe_rewrite::{Matching, Patch, Rewrite};

use super::attention::unpack_heads;

/// Pairs of elements of each head are complex numbers, and are multiplied by `cos + i sin`.
pub fn rotary_embedding(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [input, cos, sin] = patch.operands(id)?;
    let node = patch[id].clone();
    let is_packed = patch.rank(input)? == 3;
    let x = if is_packed { unpack_heads(patch, input, node.int("num_heads"))? } else { input };
    let heads_axis = if is_packed { 2 } else { 1 };
    let [cos, sin] = [cos, sin].map(|mut table| {
        if let Some(positions) = node.input(3) {
            table = op!(patch, Gather(table, positions));
        }
        op!(patch, Unsqueeze(table, [heads_axis]))
    });
    // Only the first `width` elements of each head are rotated; 0 stands for all.
    let given_width = node.int("rotary_embedding_dim").unwrap_or(0);
    let is_partial = given_width > 0;
    let width = if is_partial {
        patch.add_constant(Tensor::vector(&[given_width]))
    } else {
        patch.size(x, 3)
    };
    let half = op!(patch, Div(width, [2]));

    let mut y = if node.flag("interleaved") {
        let even = op!(patch, Slice(x, [0], width, [3], [2]));
        let odd = op!(patch, Slice(x, [1], width, [3], [2]));
        let [real, imaginary] =
            rotate(patch, [even, odd], cos, sin).map(|part| op!(patch, Unsqueeze(part, [4])));
        let pairs = op!(patch, Concat(real, imaginary; axis = 4));
        op!(patch, Reshape(pairs, op!(patch, Concat([0, 0, 0], width; axis = 0))))
    } else {
        let first = op!(patch, Slice(x, [0], half, [3]));
        let second = op!(patch, Slice(x, half, width, [3]));
        let [real, imaginary] = rotate(patch, [first, second], cos, sin);
        op!(patch, Concat(real, imaginary; axis = 3))
    };
    if is_partial {
        let unrotated = op!(patch, Slice(x, width, [i64::MAX], [3]));
        y = op!(patch, Concat(y, unrotated; axis = 3));
    }
    if is_packed {
        y = op!(patch, Reshape(y, op!(patch, Concat([0, 0], patch.size(input, 2); axis = 0))));
    }
    patch.finish(y)
}

/// The real and the imaginary part of `(a + i b) (cos + i sin)`.
fn rotate(patch: &mut Patch<'_>, [a, b]: [ValueId; 2], cos: ValueId, sin: ValueId) -> [ValueId; 2] {
    let real = op!(patch, Sub(op!(patch, Mul(cos, a)), op!(patch, Mul(sin, b))));
    let imaginary = op!(patch, Add(op!(patch, Mul(sin, a)), op!(patch, Mul(cos, b))));
    [real, imaginary]
}
