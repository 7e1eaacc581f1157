//! Pictures of graphs, as DOT or as SVG that is laid out here.

mod layers;
mod placement;
mod svg;

use std::fmt::Write;

use itertools::Itertools;

use crate::text::printable;

const MOST_BOXES: usize = 20_000;
/// In rows passed, over all long arrows.
const LONGEST_LANES: usize = 2_000_000;

/// Boxes and arrows. Arrows are drawn downwards if their boxes were added in that order.
#[derive(Clone, Debug, Default)]
pub struct Diagram {
    shapes: Vec<Shape>,
    arrows: Vec<Arrow>,
    /// Colours and what they mean.
    pub legend: Vec<(String, String)>,
}

/// One box.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// The first is the heading.
    pub lines: Vec<String>,
    /// As `#rrggbb`.
    pub fill: String,
    /// Shown when the pointer rests on it.
    pub tooltip: String,
    /// How it is set off from the others.
    pub outline: Outline,
}

/// The border of a box.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outline {
    /// A thin line.
    #[default]
    Plain,
    /// With round ends, for inputs and outputs.
    Round,
    /// A broken line.
    Dashed,
    /// A thick red line.
    Marked,
}

#[derive(Clone, Debug)]
struct Arrow {
    from: usize,
    to: usize,
    label: String,
}

impl Diagram {
    /// Adds a plain box, and returns its number.
    pub fn add(&mut self, lines: impl IntoIterator<Item = impl Into<String>>, fill: &str) -> usize {
        let lines = lines.into_iter().map(Into::into).collect();
        self.add_shape(Shape { lines, fill: fill.into(), ..Shape::default() })
    }

    /// Adds a box, and returns its number.
    pub fn add_shape(&mut self, shape: Shape) -> usize {
        self.shapes.push(shape);
        self.shapes.len() - 1
    }

    /// Adds an arrow between two boxes, which may be the same. The label may be empty.
    pub fn connect(&mut self, from: usize, to: usize, label: impl Into<String>) {
        if from.max(to) < self.shapes.len() {
            self.arrows.push(Arrow { from, to, label: label.into() });
        }
    }

    /// How many boxes it has.
    pub fn boxes(&self) -> usize {
        self.shapes.len()
    }

    /// Whether it is small enough to be laid out in seconds, and to be opened in a browser.
    pub fn fits_svg(&self) -> bool {
        self.boxes() <= MOST_BOXES
            && layers::lane_length(self.boxes(), &self.edges()) <= LONGEST_LANES
    }

    /// The pairs of boxes that are connected, the earlier one first.
    fn edges(&self) -> Vec<(usize, usize)> {
        let ends =
            self.arrows.iter().map(|arrow| (arrow.from.min(arrow.to), arrow.from.max(arrow.to)));
        ends.filter(|(a, b)| a != b).unique().collect()
    }

    /// The picture as a self-contained SVG element.
    pub fn svg(&self) -> String {
        svg::draw(self)
    }

    /// The picture in Graphviz's language.
    pub fn dot(&self) -> String {
        let mut dot = String::from(
            "digraph model {\n  node [shape=box, fontname=monospace, fontsize=10];\n  \
             edge [fontname=monospace, fontsize=9];\n",
        );
        for (index, shape) in self.shapes.iter().enumerate() {
            let label = shape.lines.iter().map(|line| quoted(line)).join("\\n");
            let style = match shape.outline {
                Outline::Plain => "filled",
                Outline::Round => "\"filled,rounded\"",
                Outline::Dashed => "\"filled,dashed\"",
                Outline::Marked => "filled, color=\"#c1121f\", penwidth=3",
            };
            let (fill, tooltip) = (quoted(&shape.fill), quoted(&shape.tooltip));
            let _ = writeln!(
                dot,
                "  n{index} [label=\"{label}\", tooltip=\"{tooltip}\", fillcolor=\"{fill}\", style={style}];"
            );
        }
        for Arrow { from, to, label } in &self.arrows {
            let _ = match label.as_str() {
                "" => writeln!(dot, "  n{from} -> n{to};"),
                _ => writeln!(dot, "  n{from} -> n{to} [label=\"{}\"];", quoted(label)),
            };
        }
        dot + "}\n"
    }
}

/// The inside of a DOT string. Graphviz expands both backslash escapes and entities there.
fn quoted(text: &str) -> String {
    printable(text).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}
