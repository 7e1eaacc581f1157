//! The target: the standard operators that are one kernel in both onert and LiteRT.
//!
//! A row of `kernels.tsv` is a standard operator, Circle's name for it, the element types that both
//! runtimes take, and the highest rank at which both are right.

use std::sync::LazyLock;

use graphlathe_ir::dialect::{NEWEST_OPSET, STANDARD};
use graphlathe_ir::{DType, Op};
use graphlathe_rewrite::{Contrib, Gap, Target};
use itertools::Itertools;

/// Operators that are not kernels, but stay until `circle-select` or `circle-quantize`.
const KEPT: [Op; 2] = [Op::DequantizeLinear, Op::QuantizeLinear];
/// The element types that a Circle file is written with.
pub const DTYPES: [DType; 7] =
    [DType::Bool, DType::F32, DType::I8, DType::I16, DType::I32, DType::I64, DType::U8];

pub struct Kernel {
    pub standard: Op,
    pub circle: &'static str,
    pub dtypes: Vec<DType>,
    pub max_rank: usize,
}

pub static KERNELS: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
    let row = |line: &'static str| {
        let (standard, circle, dtypes, rank) = line.split('\t').collect_tuple()?;
        let dtypes = dtypes.split(',').map(DType::from_name).collect::<Option<_>>()?;
        Some(Kernel {
            standard: Op::named(STANDARD, standard),
            circle,
            dtypes,
            max_rank: rank.parse().ok()?,
        })
    };
    include_str!("kernels.tsv").lines().filter_map(row).collect()
});

pub fn kernel(standard: Op) -> Option<&'static Kernel> {
    KERNELS.iter().find(|kernel| kernel.standard == standard)
}

/// Circle as a target. It lacks each standard operator that is not one of its kernels.
pub fn target() -> Target {
    let gaps = |op: Op| {
        let dtypes = match kernel(op) {
            Some(kernel) => {
                let lacking = DTYPES.into_iter().filter(|dtype| !kernel.dtypes.contains(dtype));
                lacking.map(Some).collect()
            }
            None if KEPT.contains(&op) => Vec::new(),
            None => vec![None],
        };
        dtypes.into_iter().map(move |dtype| Gap { op, version: None, dtype })
    };
    let operators = Op::ALL.iter().copied().filter(|op| op.is_standard());
    Target {
        preferred: Vec::new(),
        missing: operators.flat_map(gaps).collect(),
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
            let inputs = &crate::passes::dialect::op(circle).schema().unwrap().inputs;
            let takes = |&dtype| inputs.iter().any(|x| x.types.allows(&Type::scalar(dtype)));
            assert!(dtypes.iter().all(takes), "{circle}");
        }
    }
}
