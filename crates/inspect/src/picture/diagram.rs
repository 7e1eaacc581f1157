//! Boxes and arrows, before they have places.

use itertools::Itertools;

/// Boxes and arrows. Arrows are drawn downwards if their boxes were added in that order.
#[derive(Clone, Debug, Default)]
pub struct Diagram {
    pub(super) shapes: Vec<Shape>,
    pub(super) arrows: Vec<Arrow>,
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
pub(super) struct Arrow {
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) label: String,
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

    /// The pairs of boxes that are connected, the earlier one first.
    pub(super) fn edges(&self) -> Vec<(usize, usize)> {
        let ends =
            self.arrows.iter().map(|arrow| (arrow.from.min(arrow.to), arrow.from.max(arrow.to)));
        ends.filter(|(a, b)| a != b).unique().collect()
    }
}
