//! Passes about the shapes of values: inferring them, and fixing those of the inputs.

mod fix;
mod infer;
mod outputs;

use graphlathe_rewrite::manager::PassInfo;

pub use fix::{Assignment, FixShapes};
pub use infer::establish_types;

pub(crate) fn passes() -> Vec<PassInfo> {
    vec![
        PassInfo::with_options(
            "infer-shapes",
            "Works out the type and shape of every value.",
            infer::infer_shapes,
        )
        .option("outputs", "false leaves the declared shapes of the model's outputs as they are"),
        PassInfo::with_options(
            FixShapes::NAME,
            "Fixes or renames dimensions of the inputs.",
            FixShapes::from_options,
        )
        .option(
            "input",
            "\"NAME=1,3,224,224\": the shape of an input; an axis can also be a name; repeatable",
        )
        .option("dim", "\"batch=1\" fixes a named dimension, \"batch=N\" renames it; repeatable"),
    ]
}
