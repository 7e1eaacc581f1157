//! The pass that replaces com.microsoft operators by their standard equivalents.

use graphlathe_ir::NodeId;
use graphlathe_rewrite::manager::PassInfo;
use graphlathe_rewrite::{OrDecline, Patch, Rewrite, Rule, ensure};

use crate::decompose::equivalents::{HAVE_EQUIVALENT, standard_equivalent};
use crate::versions::is_native;

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![PassInfo::of_rules(
        "standardize-contrib",
        "Replaces com.microsoft operators by standard ones that mean the same and that the opset has.",
        vec![Rule { name: "standardize-contrib", roots: HAVE_EQUIVALENT, rewrite: standardize }],
    )]
}

fn standardize(patch: &mut Patch<'_>, node: NodeId) -> Rewrite {
    let result = standard_equivalent(patch, node)?;
    let standard = patch.producer(result).or_no_match()?;
    ensure(is_native(patch, standard, patch.legality), "the opset has no such standard operator")?;
    patch.finish(result)
}
