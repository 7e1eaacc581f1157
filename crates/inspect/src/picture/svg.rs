//! Draws a diagram as SVG.

use std::fmt::{self, Write};

use itertools::Itertools;

use super::diagram::{Diagram, Outline, Shape};
use super::layers::{self, Layers};
use super::placement::place;
use crate::text::{markup, printable};

const MOST_BOXES: usize = 20_000;
/// In rows passed, over all long arrows.
const LONGEST_LANES: usize = 2_000_000;

/// The advance of a character of an 11-pixel monospaced font.
const CHARACTER: f64 = 6.7;
const LINE: f64 = 13.0;
const PADDING: f64 = 5.0;
/// Between the boxes of a row, and between rows.
const GAP: f64 = 14.0;
const ROW_GAP: f64 = 24.0;
const MARGIN: f64 = 12.0;
const INK: &str = "#56606b";

struct Layout<'a> {
    diagram: &'a Diagram,
    layers: Layers,
    /// The middle of each vertex.
    x: Vec<f64>,
    /// The top and the bottom of each row.
    bands: Vec<(f64, f64)>,
    width: f64,
    /// For each box, the labels of the arrows that end at it.
    labels: Vec<Vec<&'a str>>,
}

impl Diagram {
    /// Whether it is small enough to be laid out in seconds, and to be opened in a browser.
    pub fn fits_svg(&self) -> bool {
        self.boxes() <= MOST_BOXES
            && layers::lane_length(self.boxes(), &self.edges()) <= LONGEST_LANES
    }

    /// The picture as a self-contained SVG element.
    pub fn svg(&self) -> String {
        let mut svg = String::new();
        // Writing to a string cannot fail.
        let _ = Layout::new(self).write(&mut svg);
        svg
    }
}

fn text_width(text: &str) -> f64 {
    // CJK and what follows it in Unicode is mostly twice as wide.
    printable(text).chars().map(|c| if c >= '\u{2e80}' { 2.0 } else { 1.0 }).sum::<f64>()
        * CHARACTER
}

fn size(shape: &Shape) -> (f64, f64) {
    let widest = shape.lines.iter().map(|line| text_width(line)).fold(0.0, f64::max);
    (widest + 4.0 * PADDING, shape.lines.len() as f64 * LINE + 2.0 * PADDING)
}

impl<'a> Layout<'a> {
    fn new(diagram: &'a Diagram) -> Layout<'a> {
        let Diagram { shapes, arrows, legend } = diagram;
        let layers = Layers::new(shapes.len(), &diagram.edges());
        let mut labels = vec![Vec::new(); shapes.len()];
        for arrow in arrows.iter().filter(|arrow| !arrow.label.is_empty()) {
            labels[arrow.to].push(arrow.label.as_str());
        }
        let mut widths = vec![GAP; layers.row_of.len()];
        for (index, shape) in shapes.iter().enumerate() {
            widths[index] +=
                labels[index].iter().map(|l| text_width(l)).fold(size(shape).0, f64::max);
        }
        for arrow in arrows.iter().filter(|arrow| arrow.from == arrow.to) {
            widths[arrow.to] += 2.0 * ROW_GAP;
        }
        let mut x = place(&layers, &widths);
        let edges = x.iter().zip(&widths).flat_map(|(x, width)| [x - width / 2.0, x + width / 2.0]);
        let (left, right) = edges.minmax().into_option().unwrap_or_default();
        for x in &mut x {
            *x += MARGIN - left;
        }

        let mut top = MARGIN + if legend.is_empty() { 0.0 } else { LINE + ROW_GAP };
        let band = |row: &Vec<usize>| {
            let boxes = || row.iter().copied().filter(|&vertex| layers.is_box(vertex));
            top += boxes().map(|index| labels[index].len()).max().unwrap_or(0) as f64 * LINE;
            let band = (top, top + boxes().map(|index| size(&shapes[index]).1).fold(0.0, f64::max));
            top = band.1 + ROW_GAP;
            band
        };
        let bands = layers.rows.iter().map(band).collect();
        let legend_width: f64 = legend.iter().map(|(_, word)| text_width(word) + 2.0 * GAP).sum();
        let width = (right - left).max(legend_width) + 2.0 * MARGIN;
        Layout { diagram, layers, x, bands, width, labels }
    }

    /// Where a vertex starts and ends, from top to bottom.
    fn span(&self, vertex: usize) -> (f64, f64) {
        let (top, bottom) = self.bands[self.layers.row_of[vertex]];
        (top, self.diagram.shapes.get(vertex).map_or(bottom, |shape| top + size(shape).1))
    }

    /// Where an arrow from `towards` meets the border of a box: off its middle, so that arrows stay apart.
    fn port(&self, index: usize, towards: f64) -> f64 {
        let reach = size(&self.diagram.shapes[index]).0 / 2.0 - 3.0 * PADDING;
        let offset = towards - self.x[index];
        self.x[index] + reach.max(0.0) * offset / (offset.abs() + 60.0)
    }

    fn write(&self, svg: &mut String) -> fmt::Result {
        let width = self.width;
        let height = self.bands.last().map_or(0.0, |band| band.1) + MARGIN;
        writeln!(
            svg,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{height:.0}\" \
             viewBox=\"0 0 {width:.0} {height:.0}\" font-family=\"ui-monospace,Menlo,Consolas,monospace\" \
             font-size=\"11\" text-anchor=\"middle\" fill=\"#15191e\">\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>"
        )?;
        let mut left = MARGIN;
        for (colour, word) in &self.diagram.legend {
            writeln!(
                svg,
                "<rect x=\"{left:.0}\" y=\"{MARGIN}\" width=\"11\" height=\"11\" fill=\"{}\" stroke=\"{INK}\"/>\
                 <text x=\"{:.0}\" y=\"{}\" text-anchor=\"start\">{}</text>",
                markup(colour),
                left + GAP + 2.0,
                MARGIN + 10.0,
                markup(word)
            )?;
            left += text_width(word) + 2.0 * GAP;
        }
        writeln!(svg, "<g fill=\"none\" stroke=\"{INK}\">")?;
        (0..self.diagram.shapes.len()).try_for_each(|index| self.lane(svg, index))?;
        let ends = self.diagram.arrows.iter().map(|arrow| (arrow.from, arrow.to));
        ends.unique().try_for_each(|(from, to)| self.arrow(svg, from, to))?;
        writeln!(svg, "</g>")?;
        (0..self.diagram.shapes.len()).try_for_each(|index| self.shape(svg, index))?;
        writeln!(svg, "</svg>")
    }

    /// Continues a path from the bottom of the row of `upper` to the top of `lower`.
    fn bend(
        &self,
        svg: &mut String,
        (upper, from): (usize, f64),
        (lower, to): (usize, f64),
    ) -> fmt::Result {
        let top = self.bands[self.layers.row_of[upper]].1;
        let bottom = self.span(lower).0;
        let middle = (top + bottom) / 2.0;
        if (from - to).abs() < 0.5 {
            return Ok(());
        }
        write!(
            svg,
            "V{top:.0}C{from:.0} {middle:.0} {to:.0} {middle:.0} {to:.0} {:.0}",
            bottom - 4.0
        )
    }

    /// Where a path from `upper` to `lower` starts.
    fn start(&self, upper: usize, lower: usize) -> f64 {
        if self.layers.is_box(upper) { self.port(upper, self.x[lower]) } else { self.x[upper] }
    }

    fn lane(&self, svg: &mut String, owner: usize) -> fmt::Result {
        let lane = &self.layers.lanes[owner];
        let [_, first, ..] = lane[..] else { return Ok(()) };
        write!(svg, "<path d=\"M{:.0} {:.0}", self.start(owner, first), self.span(owner).1)?;
        for (&upper, &lower) in lane.iter().tuple_windows() {
            self.bend(svg, (upper, self.start(upper, lower)), (lower, self.x[lower]))?;
        }
        writeln!(svg, "V{:.0}\"/>", self.span(lane[lane.len() - 1]).1)
    }

    /// The last stretch of an arrow, and its head.
    fn arrow(&self, svg: &mut String, from: usize, to: usize) -> fmt::Result {
        let head = |svg: &mut String, x: f64, y: f64, wings: &str| {
            writeln!(svg, "<path d=\"M{x:.0} {y:.0}l{wings}z\" fill=\"{INK}\"/>")
        };
        if from == to {
            let (top, bottom) = self.span(to);
            let side = self.x[to] + size(&self.diagram.shapes[to]).0 / 2.0;
            let rise = top - bottom + 2.0 * PADDING;
            write!(
                svg,
                "<path d=\"M{side:.0} {:.0}c28 0 28 {rise:.0} 0 {rise:.0}\" stroke-dasharray=\"4 3\"/>",
                bottom - PADDING
            )?;
            return head(svg, side, top + PADDING, "6 -3v6");
        }
        let owner = from.min(to);
        let lower = from.max(to);
        let lane = &self.layers.lanes[owner];
        let upper = lane[self.layers.row_of[lower] - self.layers.row_of[owner] - 1];
        // An arrow that leads back up runs beside any that leads down.
        let aside = if from > to && upper == owner { 2.0 * PADDING } else { 0.0 };
        let start = self.start(upper, lower) + aside;
        let end = self.port(lower, self.x[upper]) + aside;
        write!(svg, "<path d=\"M{start:.0} {:.0}", self.span(upper).1)?;
        self.bend(svg, (upper, start), (lower, end))?;
        let dashes = if from > to { " stroke-dasharray=\"4 3\"" } else { "" };
        write!(svg, "V{:.0}\"{dashes}/>", self.span(lower).0)?;
        if from < to {
            return head(svg, end, self.span(lower).0, "-3 -5h6");
        }
        let origin = if upper == owner { start } else { self.start(owner, lane[1]) };
        head(svg, origin, self.span(owner).1, "-3 6h6")
    }

    fn shape(&self, svg: &mut String, index: usize) -> fmt::Result {
        let shape = &self.diagram.shapes[index];
        let (width, height) = size(shape);
        let x = self.x[index];
        let (top, _) = self.span(index);
        let (radius, stroke, more) = match shape.outline {
            Outline::Plain => (3.0, INK, ""),
            Outline::Round => (LINE, INK, ""),
            Outline::Dashed => (3.0, INK, " stroke-dasharray=\"4 3\""),
            Outline::Marked => (3.0, "#c1121f", " stroke-width=\"3\""),
        };
        write!(
            svg,
            "<g><title>{}</title><rect x=\"{:.0}\" y=\"{top:.0}\" width=\"{width:.0}\" height=\"{height:.0}\" \
             rx=\"{radius}\" fill=\"{}\" stroke=\"{stroke}\"{more}/>",
            markup(&shape.tooltip),
            x - width / 2.0,
            markup(&shape.fill)
        )?;
        let mut text = |y: f64, style: &str, line: &str| {
            write!(svg, "<text x=\"{x:.0}\" y=\"{y:.0}\"{style}>{}</text>", markup(line))
        };
        for (row, line) in shape.lines.iter().enumerate() {
            let style = if row == 0 { " font-weight=\"bold\"" } else { "" };
            text(top + PADDING + 10.0 + row as f64 * LINE, style, line)?;
        }
        for (row, label) in self.labels[index].iter().rev().enumerate() {
            let halo = " stroke=\"#fff\" stroke-width=\"4\" paint-order=\"stroke\"";
            text(top - 10.0 - row as f64 * LINE, halo, label)?;
        }
        writeln!(svg, "</g>")
    }
}
