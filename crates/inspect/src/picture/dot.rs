//! Writes a diagram for Graphviz.

use std::fmt::Write;

use itertools::Itertools;

use super::diagram::{Arrow, Diagram, Outline};
use crate::text::printable;

impl Diagram {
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
            let fill = quoted(&shape.fill);
            let tooltip = quoted(&shape.tooltip);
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
