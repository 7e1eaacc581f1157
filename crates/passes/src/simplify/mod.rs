//! Rewrites that leave fewer or cheaper nodes, and exactly the same results.

mod no_ops;

use crate::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![PassInfo::of_rules(
        "simplify",
        "Removes nodes that do nothing, and folds known values.",
        no_ops::RULES.to_vec(),
    )]
}
