//! The target: the standard operators that are one kernel in both onert and LiteRT.
//!
//! A row of `kernels.tsv` is a standard operator, Circle's name for it, the element types that both
//! runtimes take, and the highest rank at which both are right.

use std::sync::LazyLock;

use graphlathe_ir::dialect::{NEWEST_OPSET, STANDARD};
use graphlathe_ir::{DType, Op};
use graphlathe_rewrite::{Contrib, Gap, Target};
use itertools::Itertools;

use crate::opcode::Opcode;

/// Operators that are not kernels, but stay until `circle-select` or `circle-quantize`.
const KEPT: [Op; 2] = [Op::DequantizeLinear, Op::QuantizeLinear];
/// The element types that a Circle file is written with.
pub const DTYPES: [DType; 7] =
    [DType::Bool, DType::F32, DType::I8, DType::I16, DType::I32, DType::I64, DType::U8];

/// A row of `kernels.tsv`.
pub struct Kernel {
    pub standard: Op,
    pub circle: Opcode,
    pub dtypes: Vec<DType>,
    pub max_rank: usize,
}

pub static KERNELS: LazyLock<Vec<Kernel>> =
    LazyLock::new(|| include_str!("kernels.tsv").lines().filter_map(parse_row).collect());

fn parse_row(row: &str) -> Option<Kernel> {
    let [standard, circle, dtypes, max_rank] = row.split('\t').collect_array()?;
    Some(Kernel {
        standard: Op::named(STANDARD, standard),
        circle: Opcode::named(circle)?,
        dtypes: dtypes.split(',').map(DType::from_name).collect::<Option<_>>()?,
        max_rank: max_rank.parse().ok()?,
    })
}

pub fn kernel(standard: Op) -> Option<&'static Kernel> {
    KERNELS.iter().find(|kernel| kernel.standard == standard)
}

/// Whether Circle has a kernel for `op` that computes each element from those at the same place.
pub fn is_pointwise(op: Op) -> bool {
    match op {
        // It becomes RELU6, which has no row.
        Op::Clip => true,
        Op::GreaterOrEqual | Op::LessOrEqual | Op::Mod => true,
        _ => op.is_elementwise() && kernel(op).is_some(),
    }
}

/// Circle as a target. It lacks each standard operator that is not one of its kernels.
pub fn target() -> Target {
    let mut missing = Vec::new();
    for &op in Op::ALL.iter().filter(|op| op.is_standard()) {
        if let Some(kernel) = kernel(op) {
            let lacking = DTYPES.into_iter().filter(|dtype| !kernel.dtypes.contains(dtype));
            missing.extend(lacking.map(|dtype| Gap { op, version: None, dtype: Some(dtype) }));
        } else if !KEPT.contains(&op) {
            missing.push(Gap { op, version: None, dtype: None });
        }
    }
    Target {
        preferred: Vec::new(),
        missing,
        contrib: Contrib::None,
        ..Target::default().at_opset(NEWEST_OPSET)
    }
}

#[cfg(test)]
mod tests {
    use graphlathe_ir::{Operator, Type};

    use super::*;

    #[test]
    fn every_kernel_is_in_both_dialects() {
        crate::passes::register();
        assert_eq!(KERNELS.len(), include_str!("kernels.tsv").lines().count());
        for Kernel { standard, circle, dtypes, .. } in KERNELS.iter() {
            assert!(Operator::from(*standard).schema().is_some(), "{standard}");
            let inputs = &Operator::from(*circle).schema().unwrap().inputs;
            let takes = |&dtype| inputs.iter().any(|x| x.types.allows(&Type::scalar(dtype)));
            assert!(dtypes.iter().all(takes), "{circle}");
        }
    }
}
