//! Passes that make a model well formed without changing what it computes.

pub(crate) mod constants;
mod custom;
pub(crate) mod dead_code;
pub(crate) mod inline;
pub(crate) mod ir_version;
pub(crate) mod names;
pub(crate) mod structure;

use crate::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::new("sort", "Puts nodes in topological order.", structure::sort),
        PassInfo::new(
            "prune-outputs",
            "Removes outputs that nothing produces.",
            structure::prune_outputs,
        ),
        PassInfo::new(
            "unique-names",
            "Gives every graph, node and value a name of its own.",
            names::run,
        ),
        PassInfo::new(
            "remove-dead",
            "Removes nodes, weights and functions that no output needs.",
            dead_code::run,
        ),
        PassInfo::new("constants-to-weights", "Turns Constant nodes into weights.", constants::run),
        PassInfo::new(
            "inline-functions",
            "Replaces calls of local functions by their bodies.",
            inline::run,
        ),
        PassInfo::new(
            "report-custom-ops",
            "Lists the operators that are not standard.",
            custom::report,
        ),
        ir_version::info(),
    ]
}
