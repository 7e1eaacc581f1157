//! The part of a page on a quantization: the choices that there were, and each layer's form.

use std::fmt::{self, Write};

use graphlathe_precision::{QuantizationReport, QuantizedLayer};
use itertools::Itertools;

use super::curve::{self, Cost};
use super::tables::table;
use crate::table::Table;

/// The fields of a layer, each with its heading.
const COLUMNS: [(&str, &str); 6] = [
    ("node", "node"),
    ("op", "op"),
    ("form", "form"),
    ("weights", "weights"),
    ("error", "error"),
    ("why", "reason"),
];

/// A quantization, as a page shows it.
#[derive(Clone, Copy)]
pub struct Quantization<'a> {
    /// What was chosen, and from what.
    pub report: &'a QuantizationReport,
    /// The limit of the error, if there was one.
    pub tolerance: Option<f64>,
}

impl Quantization<'_> {
    pub(super) fn write(&self, out: &mut String) -> fmt::Result {
        let QuantizationReport { curve, layers, .. } = self.report;
        if layers.is_empty() {
            return Ok(());
        }
        // A plan leaves nothing to choose.
        if !curve.is_empty() {
            writeln!(out, "<h2>Size and time against error</h2><div class=\"curves\">")?;
            curve::plot(out, curve, Cost::Size, self.tolerance)?;
            curve::plot(out, curve, Cost::Time, self.tolerance)?;
            writeln!(
                out,
                "</div><p>Each point is a choice of forms for all layers. \
                 An error below the axis, such as zero, is drawn on it.</p>"
            )?;
        }
        let wider = layers.iter().filter(|layer| layer.is_wider).collect_vec();
        writeln!(out, "<h2>Kept wider</h2><p>{} of {} layers.</p>", wider.len(), layers.len())?;
        if !wider.is_empty() {
            layer_table(out, &wider)?;
        }
        writeln!(
            out,
            "<h2>Forms of all layers</h2><p>Layers that read one input share a row. \
             Its error is the estimate of what it adds to the outputs; errors add in squares.</p>"
        )?;
        layer_table(out, &layers.iter().collect_vec())
    }
}

fn layer_table(out: &mut String, layers: &[&QuantizedLayer]) -> fmt::Result {
    writeln!(out, "<div class=\"layers\">")?;
    table(out, &Table::of("layers", layers).select(&COLUMNS), &|_| false)?;
    writeln!(out, "</div>")
}
