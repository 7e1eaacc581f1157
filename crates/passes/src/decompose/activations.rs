//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use graphlathe_ir::{NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Declined, Matching, Patch, Rewrite};

use crate::halves::widen_half;

/// An activation, or a gated one, which is then multiplied by its second input.
pub fn activation(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [input] = patch.operands(id)?;
    let node = patch[id].clone();
    let dtype = patch.dtype(input)?;
    let alpha = f64::from(node.float("alpha").unwrap_or(1.0));
    // In a half type, `1 + erf(x)` would cancel to nothing.
    let x = widen_half(patch, input)?;
    let y = match node.kind() {
        Op::HardSwish => {
            op!(patch, Mul(x, op!(patch, HardSigmoid(x; alpha = 1.0 / 6.0, beta = 0.5))))
        }
        Op::Mish => op!(patch, Mul(x, op!(patch, Tanh(op!(patch, Softplus(x)))))),
        // For such an alpha, ONNX Runtime and the specification's function give different results.
        Op::Celu if alpha <= 0.0 => return Err(Declined::Because("alpha is not positive".into())),
        Op::Celu => op!(patch, Mul(op!(patch, Elu(op!(patch, Div(x, alpha)))), alpha)),
        Op::Elu => {
            let below = op!(patch, Mul(op!(patch, Sub(op!(patch, Exp(x)), 1.0)), alpha));
            op!(patch, Where(op!(patch, Less(x, 0.0)), below, x))
        }
        Op::Selu => {
            let gamma = f64::from(node.float("gamma").unwrap_or(1.0));
            op!(patch, Mul(op!(patch, Elu(x; alpha = alpha as f32)), gamma))
        }
        Op::Swish | Op::SwiGLU => {
            let scaled = if alpha == 1.0 { x } else { op!(patch, Mul(x, alpha)) };
            op!(patch, Mul(x, op!(patch, Sigmoid(scaled))))
        }
        // Gelu and GeGLU.
        _ => gelu(patch, x, node.string("approximate")),
    };
    let mut y = patch.cast(y, dtype);
    if let Some(linear) = node.input(1) {
        y = op!(patch, Mul(y, linear));
    }
    patch.finish(y)
}

fn gelu(patch: &mut Patch<'_>, x: ValueId, approximation: Option<&str>) -> ValueId {
    let erf = if approximation == Some("tanh") {
        let cube = op!(patch, Mul(op!(patch, Mul(x, x)), x));
        let inner = op!(patch, Add(x, op!(patch, Mul(cube, 0.044715))));
        op!(patch, Tanh(op!(patch, Mul(inner, FRAC_2_PI.sqrt()))))
    } else {
        op!(patch, Erf(op!(patch, Mul(x, FRAC_1_SQRT_2))))
    };
    op!(patch, Mul(op!(patch, Mul(x, 0.5)), op!(patch, Add(erf, 1.0))))
}
