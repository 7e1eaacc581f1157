//! Quantization, as a choice of one form for each layer.
//!
//! | Module | Job |
//! | --- | --- |
//! | `layer`, `unit` | find the layers and tables, and group those that are decided together |
//! | `form`, `cost` | say which forms a unit can take on the target, and what each costs there |
//! | `fit` | sweeps the samples through the model, and rounds the weights of each form |
//! | `sensitivity` | measures how much of each unit's noise reaches the outputs |
//! | `choose` | has the search pick the forms |
//! | `emit` | writes them into the graph, with `fold`, `integers` and `levels` |
//! | `pass` | does all that in order |
//!
//! The arithmetic is in the crate `quantize`.

mod choose;
mod cost;
mod emit;
mod fit;
mod fitted;
mod fold;
mod form;
mod integers;
mod layer;
mod levels;
mod pass;
mod planned;
mod report;
mod sensitivity;
mod state;
mod unit;

pub(crate) use pass::quantize;
pub use report::{CurvePoint, QuantizationReport, QuantizedLayer, UsualLevel};
pub use state::{Progress, Quantizer};
