//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use graphlathe_ir::{NodeId, Op, op};
use graphlathe_rewrite::{Declined, Matching, Patch, Rewrite};

pub fn activation(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let ([input], source) = (patch.operands(node)?, patch[node].clone());
    let dtype = patch.dtype(input)?;
    let alpha = f64::from(source.float("alpha").unwrap_or(1.0));
    // In a half type, `1 + erf(x)` would cancel to nothing.
    let x = crate::halves::widen_half(patch, input)?;
    let y = match source.kind() {
        Op::HardSwish => {
            op!(patch, Mul(x, op!(patch, HardSigmoid(x; alpha = 1.0 / 6.0, beta = 0.5))))
        }
        Op::Mish => op!(patch, Mul(x, op!(patch, Tanh(op!(patch, Softplus(x)))))),
        // Below 0, ONNX Runtime and the specification's function part ways.
        Op::Celu if alpha <= 0.0 => return Err(Declined::Because("alpha is not positive".into())),
        Op::Celu => op!(patch, Mul(op!(patch, Elu(op!(patch, Div(x, alpha)))), alpha)),
        Op::Elu => {
            let below = op!(patch, Mul(op!(patch, Sub(op!(patch, Exp(x)), 1.0)), alpha));
            op!(patch, Where(op!(patch, Less(x, 0.0)), below, x))
        }
        Op::Selu => {
            let gamma = f64::from(source.float("gamma").unwrap_or(1.0));
            op!(patch, Mul(op!(patch, Elu(x; alpha = alpha as f32)), gamma))
        }
        Op::Swish | Op::SwiGLU => {
            let scaled = if alpha == 1.0 { x } else { op!(patch, Mul(x, alpha)) };
            op!(patch, Mul(x, op!(patch, Sigmoid(scaled))))
        }
        _ => {
            let odd = if source.string("approximate") == Some("tanh") {
                let cube = op!(patch, Mul(op!(patch, Mul(x, x)), x));
                let inner = op!(patch, Add(x, op!(patch, Mul(cube, 0.044715))));
                op!(patch, Tanh(op!(patch, Mul(inner, FRAC_2_PI.sqrt()))))
            } else {
                op!(patch, Erf(op!(patch, Mul(x, FRAC_1_SQRT_2))))
            };
            op!(patch, Mul(op!(patch, Mul(x, 0.5)), op!(patch, Add(odd, 1.0))))
        }
    };
    let y = patch.cast(y, dtype);
    let gated = source.input(1).map_or(y, |linear| op!(patch, Mul(y, linear)));
    patch.finish(gated)
}
