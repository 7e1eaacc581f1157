//! The reasons for which a node gets its precision.

macro_rules! reasons {
    ($($variant:ident => $phrase:literal,)*) => {
        /// Why a node has its precision.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Reason { $(#[doc = $phrase] $variant),* }

        impl Reason {
            /// As the summary words it.
            pub fn phrase(self) -> &'static str {
                match self { $(Reason::$variant => $phrase),* }
            }
        }
    };
}

reasons! {
    NoLowForm => "the operator has no such form at this opset",
    CustomOperator => "custom operator",
    Requested => "asked for",
    CallersRule => "the caller's rule",
    Unchecked => "follows a custom operator, so it cannot be checked",
    Quantized => "part of a quantized computation",
    Random => "draws random numbers",
    Shape => "a shape is computed from it",
    Positions => "arithmetic on positions or counts",
    Statistics => "a sum of squares",
    Epsilon => "depends on an epsilon that would vanish",
    Mask => "carries a mask value that would overflow",
    LoopState => "the state of a loop, where errors add up",
    Angles => "computes an angle",
    Rounding => "feeds a rounding",
    Logarithm => "feeds a logarithm",
    RunningSum => "a running sum",
    Coordinates => "computes coordinates or scales",
    Copied => "copies an input to an output",
    WeightRange => "a weight is too large",
    ActivationRange => "a value is too large",
    Underflow => "a value is too small",
    Unreached => "no input of the check reaches it",
    Unproven => "its outputs are all zeros in the check",
    ReductionDepth => "the sum is too long",
    LowSum => "the target would sum it in fp16",
    InexactKernel => "the target's fp16 kernel is inexact",
    Target => "the target computes no faster in the low type",
    Repair => "its rounding cost too much of the tolerance",
    NoQuantizedForm => "the target has no quantized form of it, or a weight is not finite",
    NoGain => "a narrower form would be no faster",
    Sensitive => "a cheaper form causes too much error",
    Cheapest => "the cheapest form",
    Plan => "the plan says so",
    Heavy => "a matrix product or convolution",
    Placement => "fewest bytes moved, given its neighbours",
}
