//! Passes that make a model well formed without changing what it computes.

pub mod constants;
mod custom;
pub mod dead_code;
mod defaults;
pub mod inline;
pub mod ir_version;
pub mod names;
pub mod structure;

use graphlathe_rewrite::manager::PassInfo;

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
        PassInfo::new(
            "freeze-weights",
            "Makes constants of the weights that are also inputs.",
            defaults::freeze,
        ),
        PassInfo::new(
            "suggest-freezing",
            "Says how many weights are also inputs.",
            defaults::suggest_freezing,
        ),
        ir_version::info(),
    ]
}
