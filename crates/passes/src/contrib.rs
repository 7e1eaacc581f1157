//! com.microsoft operators that have a standard twin.

use graphlathe_ir::NodeId;
use graphlathe_rewrite::manager::PassInfo;
use graphlathe_rewrite::{OrDecline, Patch, Rewrite, Rule, ensure};

use crate::decompose::twins::{TWINNED, standard_twin};

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![PassInfo::of_rules(
        "standardize-contrib",
        "Replaces com.microsoft operators by standard ones that mean the same and that the opset has.",
        vec![Rule { name: "standardize-contrib", roots: TWINNED, rewrite: standardize }],
    )]
}

fn standardize(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = standard_twin(patch, node)?;
    let standard = patch.producer(result).or_no_match()?;
    ensure(
        crate::versions::is_native(patch, standard, patch.legality),
        "the opset has no such standard operator",
    )?;
    patch.finish(result)
}
