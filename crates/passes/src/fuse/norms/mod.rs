//! Normalisations. Each rule matches with `statistics`, and leaves checking and rewriting to `norm`.

pub mod layer_norm;
mod norm;
pub mod rms_norm;
mod statistics;
