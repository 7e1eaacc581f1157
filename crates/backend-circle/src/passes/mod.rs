//! The target and the passes for Circle.
//!
//! A model goes through three forms. `circle-decompose` leaves the standard operators that have a
//! kernel, and Circle's own operators on images, each between two transposes. `circle-layout`
//! removes those transposes. After `circle-select` every node is Circle's, but for QuantizeLinear
//! and DequantizeLinear, which `circle-quantize` folds into the types of tensors.

#[macro_use]
mod emit;

mod axes;
mod decompose;
mod dialect;
mod finish;
mod fit;
mod fuse;
mod infinities;
mod kernels;
mod layout;
mod mask;
mod matchers;
mod prepare;
mod quantize;
mod ranks;
mod refusal;
mod regroup;
mod select;

use graphlathe_ir::Model;
use graphlathe_rewrite::Context;
use graphlathe_rewrite::manager::{Options, PassInfo};
use itertools::Itertools;

pub use crate::opcode::DOMAIN;
pub use dialect::register;
pub use kernels::target;
pub use refusal::Refusal;

/// The pipeline that comes before the standard cleaning.
pub const PREPARE: &str = "circle-prepare";
/// The pipeline that takes a prepared model to Circle's operators.
pub const LEGALIZE: &str = "fixpoint(circle-decompose,simplify,share,infer-shapes{outputs=false}),\
    fixpoint(circle-regroup,circle-layout,simplify,share),\
    fixpoint(move-transposes,circle-regroup,circle-layout,simplify,share),\
    circle-fit,share,circle-select,circle-fuse,circle-quantize";
/// The pipeline that makes a legalized model ready to be written.
pub const FINISH: &str = "circle-finish";

/// The passes, for a registry.
pub fn passes() -> Vec<PassInfo> {
    register();
    let finite_mask = |options: &Options| {
        let value = options.get("value")?.unwrap_or(mask::DEFAULT);
        Ok(move |model: &mut Model, context: &mut Context<'_>| mask::run(model, context, value))
    };
    vec![
        PassInfo::with_options(
            "finite-mask",
            "Gives attention masks a finite value, for a model that will be quantized.",
            finite_mask,
        )
        .option("value", "what stands for minus infinity; -120 by default")
        .canonical(),
        PassInfo::with_options(
            "circle-prepare",
            "Sets Circle as the target, demands fixed shapes, and widens half types to f32.",
            prepare::build,
        )
        .option("set-target", "false keeps the run's own target")
        .essential(),
        PassInfo::of_essential_rules(
            "circle-decompose",
            "Spells out what Circle lacks, and puts its operators on images between transposes.",
            decompose::rules(),
        ),
        PassInfo::new(
            "circle-layout",
            "Changes the layout of whole regions, so that the transposes around them cancel.",
            layout::run,
        )
        .with_rewrites(&[layout::RULE])
        .canonical(),
        PassInfo::of_rules(
            "circle-regroup",
            "Merges transposes that have a reshape between them.",
            regroup::RULES.to_vec(),
        ),
        PassInfo::of_essential_rules(
            "circle-fit",
            "Brings operators to the ranks and forms that Circle's kernels take.",
            fit::rules(),
        )
        // The rules that it borrows are listed by the passes that they belong to.
        .with_rewrites(&fit::RULES.iter().map(|rule| rule.name).collect_vec()),
        PassInfo::new(
            "circle-select",
            "Replaces standard operators by Circle's, or lists those that have no such form.",
            select::run,
        )
        .canonical()
        .essential(),
        PassInfo::of_rules(
            "circle-fuse",
            "Fuses activations into Circle's operators.",
            fuse::RULES.to_vec(),
        ),
        PassInfo::new(
            "circle-quantize",
            "Folds QuantizeLinear and DequantizeLinear into tensor types and integer operators.",
            quantize::run,
        )
        .canonical()
        .essential(),
        PassInfo::new(
            "circle-finish",
            "Gives each output an operator of its own, and notes what a runtime lacks.",
            finish::run,
        )
        .essential(),
    ]
}
