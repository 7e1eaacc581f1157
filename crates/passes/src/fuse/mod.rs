//! Fusion of spelled-out computations into single operators.

mod affine;
mod layer_norm;
mod statistics;

use crate::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![PassInfo::of_rules(
        "fuse-layer-norm",
        "Fuses spelled-out layer normalisation.",
        layer_norm::RULES.to_vec(),
    )]
}
