//! Lossy conversion: moves as much of an fp32 model to narrower types as a tolerance allows.
//!
//! The graph is divided into *units* (`flow`), and each unit gets one of its candidate *forms*
//! (`form`). The pass for fp16 and bf16 (`convert`) has these steps:
//!
//! 1. `prepare` checks the options against the model, and raises the opset.
//! 2. `ranges` measures how large each value gets over the envelope, and bounds those that it cannot measure.
//! 3. `masks` and `rescale` rewrite, exactly, what would not fit the low type.
//! 4. `classify` pins units to a form, each for a reason; `hazards` supplies the reasons that
//!    the envelope would not show, and `unchecked` what the check cannot see. A saved `plan` takes the place of both, and of the measuring.
//! 5. If an earlier result had too much error, `candidates` has the `search` pin more to fp32.
//! 6. `placement` decides the rest by a minimum cut, so that the fewest bytes are moved.
//! 7. `apply` retypes values and inserts casts.
//!
//! `quantization` is a second pass, for int8, int4 and fp8. Its header lists its own steps.
//!
//! Two parts know nothing of float types: `search` chooses among any candidate forms by their cost
//! and their measured error, and [`Repair`] repeats a whole conversion until its check passes.

mod apply;
mod bounds;
mod candidates;
mod classify;
mod convert;
mod doubles;
mod error;
mod fingerprint;
mod flow;
mod form;
mod hazards;
mod insert;
mod interface;
mod limits;
mod masks;
mod max_flow;
mod options;
mod pass;
mod placement;
mod plan;
mod plan_pins;
mod precision;
mod prepare;
mod quantization;
mod quantized;
mod ranges;
mod reason;
mod repair;
mod report;
mod rescale;
mod resources;
mod rule;
mod search;
mod selector;
mod unchecked;
mod weights;
mod work;

pub use candidates::Repairs;
pub use convert::Converted;
pub use doubles::NARROW_FP64;
pub use error::{Error as PrecisionError, PlanProblem};
pub use fingerprint::fingerprint;
pub use options::PrecisionOptions;
pub use pass::{Conversion, Finished, passes};
pub use plan::{Plan, PlannedNode, PlannedQuantization};
pub use precision::{ByteSize, LowPrecision};
pub use quantization::{
    CurvePoint, Progress, QuantizationReport, QuantizedLayer, Quantizer, UsualLevel,
};
pub use reason::Reason;
pub use repair::{Advice, Attempt, Repair, Repaired, Score};
pub use report::{Decision, PrecisionReport};
pub use resources::{Resources, Retry};
pub use rule::{NodeFacts, PrecisionRule, Verdict};
pub use selector::{CustomPrecision, Selector};

/// The name of the pass that converts to fp16 or bf16.
pub const PASS: &str = "mixed-precision";
/// The name of the pass that quantizes.
pub const QUANTIZE: &str = "quantize";
