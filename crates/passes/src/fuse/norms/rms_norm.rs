//! `x / sqrt(mean(x * x) + epsilon) * scale` as RMSNormalization.

use graphlathe_ir::{NodeId, Op};
use graphlathe_rewrite::{OrDecline, Patch, Rewrite, Rule, matches};

use super::norm::Norm;
use super::statistics::{Quotient, Reduction, before_widening, mean, plus_epsilon, square};
use crate::fuse::patterns::WithNumber;

pub const RULES: &[Rule] = &[Rule { name: "rms-norm", roots: &[Op::Div, Op::Mul], rewrite }];

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let mut inner = Vec::new();
    let mut quotient = Quotient::read(patch, root, &mut inner).or_no_match()?;
    let WithNumber { x: mean_square, number: epsilon } =
        plus_epsilon(patch, quotient.factor.radicand, &mut inner);
    let Reduction { of: squares, axes } = mean(patch, mean_square, &mut inner).or_no_match()?;
    let [wide, other_factor] = square(patch, squares, &mut inner).or_no_match()?;
    matches(wide == other_factor)?;

    // A model in a half type squares in f32, and may divide `x` in either type.
    let x = before_widening(patch, wide, &mut Vec::new());
    quotient
        .read_numerator(patch, &mut inner, |value, _| {
            if value == x || value == wide { Some(value) } else { None }
        })
        .or_decline("it divides another value than the one it measures")?;

    let scale = quotient.factor.scale;
    let norm = Norm { op: Op::RMSNormalization, x, axes, epsilon, scale, bias: None, inner };
    norm.fuse(patch, root)
}
