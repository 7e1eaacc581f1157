//! Pictures of graphs, as DOT or as SVG that is laid out here.

mod diagram;
mod dot;
mod layers;
mod placement;
mod svg;

pub use diagram::{Diagram, Outline, Shape};
