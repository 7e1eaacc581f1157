//! Range and error along the graph, on logarithmic axes.

use std::fmt::{self, Write};

use itertools::Itertools;

use crate::sbs::{Criterion, FP16_MAX, Report, Row, Status};
use crate::table::figure;
use crate::text::markup;

const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 230.0;
const LEFT: f64 = 48.0;
const TOP: f64 = 30.0;
const BOTTOM: f64 = HEIGHT - 22.0;
/// With more values than this, each place shows the largest of several.
const PLACES: usize = 1500;
pub(super) const RED: &str = "#c1121f";

struct Series {
    name: &'static str,
    colour: &'static str,
    of: fn(&Row) -> Option<f64>,
}

struct Panel<'a> {
    report: &'a Report,
    series: &'a [Series],
    /// A level to draw a line at, and its name.
    limit: Option<(f64, String)>,
    /// The powers of ten between which it may show anything. What lies outside is drawn at the edge.
    bounds: (f64, f64),
}

fn is_half(row: &Row) -> bool {
    row.b.ty.starts_with("f16") || row.b.ty.starts_with("bf16")
}

fn is_float(row: &Row) -> bool {
    row.b.ty.starts_with(['f', 'b']) && !row.b.ty.starts_with("bool")
}

pub(super) fn ranges(out: &mut String, report: &Report) -> fmt::Result {
    let series = [
        Series { name: "the reference", colour: "#b9c0c8", of: |row| row.a.peak() },
        Series {
            name: "held in fp32",
            colour: "#e07b00",
            of: |row| if is_half(row) { None } else { row.b.peak() },
        },
        Series {
            name: "held in 16 bits",
            colour: "#1f6fc5",
            of: |row| if is_half(row) { row.b.peak() } else { None },
        },
        Series {
            name: "NaN or infinite",
            colour: RED,
            of: |row| {
                let is_shown = row.status != Status::Ok && row.has_new_non_finite();
                if is_shown { Some(f64::MAX) } else { None }
            },
        },
    ];
    Panel {
        report,
        series: &series,
        limit: Some((FP16_MAX, "fp16 limit, 65504".into())),
        bounds: (-3.0, 9.0),
    }
    .write(out)
}

pub(super) fn errors(out: &mut String, report: &Report) -> fmt::Result {
    let series = [
        Series { name: "the node's own", colour: "#2a9d6a", of: |row| row.own_rel_error },
        Series { name: "with what it inherits", colour: "#6f42c1", of: |row| row.rel_error },
    ];
    let limit = match report.criterion {
        Criterion::Tolerance(tolerance) if tolerance > 0.0 => {
            Some((tolerance, format!("tolerance, {tolerance}")))
        }
        _ => None,
    };
    Panel { report, series: &series, limit, bounds: (-8.0, 1.0) }.write(out)
}

impl Panel<'_> {
    /// For each place, the row with the largest value.
    fn points(&self, series: &Series) -> Vec<(usize, f64)> {
        let rows = self.report.values.iter().enumerate().filter(|(_, row)| is_float(row));
        let points =
            rows.filter_map(|(index, row)| Some((index, (series.of)(row).filter(|&y| y > 0.0)?)));
        let places = points.chunk_by(|(index, _)| index * PLACES / self.report.values.len());
        places
            .into_iter()
            .filter_map(|(_, points)| points.max_by(|a, b| a.1.total_cmp(&b.1)))
            .collect()
    }

    fn write(&self, out: &mut String) -> fmt::Result {
        let rows = &self.report.values;
        let points = self.series.iter().map(|series| self.points(series)).collect_vec();
        let power = |y: f64| y.log10().clamp(self.bounds.0, self.bounds.1);
        let levels = points
            .iter()
            .flatten()
            .map(|point| point.1)
            .chain(self.limit.as_ref().map(|limit| limit.0));
        let (low, high) = levels.map(power).minmax().into_option().unwrap_or(self.bounds);
        let low = low.floor().min(high.ceil() - 2.0);
        let high = (high + 0.2).ceil().min(self.bounds.1);
        let x =
            |index: usize| LEFT + (WIDTH - LEFT - 8.0) * (index as f64 + 0.5) / rows.len() as f64;
        let y = |level: f64| BOTTOM - (BOTTOM - TOP) * (power(level) - low) / (high - low);
        writeln!(
            out,
            "<svg class=\"plot\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" font-size=\"12\" fill=\"#56606b\" role=\"img\">"
        )?;
        for exponent in (low as i32..=high as i32).step_by(if high - low > 8.0 { 2 } else { 1 }) {
            let y = y(10f64.powi(exponent));
            writeln!(
                out,
                "<path d=\"M{LEFT} {y:.0}H{WIDTH}\" stroke=\"#e9ecef\"/><text x=\"{}\" y=\"{:.0}\" text-anchor=\"end\">1e{exponent}</text>",
                LEFT - 6.0,
                y + 4.0
            )?;
        }
        writeln!(
            out,
            "<text x=\"{LEFT}\" y=\"{0}\">inputs</text><text x=\"{WIDTH}\" y=\"{0}\" text-anchor=\"end\">outputs</text>",
            HEIGHT - 4.0
        )?;
        if let Some(row) = self.report.culprit.as_ref().and_then(|culprit| culprit.row) {
            writeln!(
                out,
                "<path d=\"M{0:.0} {TOP}V{BOTTOM}\" stroke=\"{RED}\"/><text x=\"{1:.0}\" y=\"{2}\" fill=\"{RED}\" text-anchor=\"middle\">culprit</text>",
                x(row),
                x(row).clamp(LEFT + 64.0, WIDTH - 72.0),
                HEIGHT - 4.0
            )?;
        }
        let mut left = LEFT + 4.0;
        for (series, points) in
            self.series.iter().zip(&points).filter(|(_, points)| !points.is_empty())
        {
            let Series { name, colour, .. } = series;
            writeln!(
                out,
                "<text x=\"{:.0}\" y=\"14\">{name}</text><g fill=\"{colour}\"><circle cx=\"{left:.0}\" cy=\"10\" r=\"4\"/>",
                left + 9.0
            )?;
            left += 7.0 * name.len() as f64 + 28.0;
            for &(index, level) in points {
                let row = &rows[index];
                let shown = if level == f64::MAX { name.to_string() } else { figure(level) };
                let title = markup(&format!("{} {}: {shown}", row.op, row.node));
                writeln!(
                    out,
                    "<circle cx=\"{:.1}\" cy=\"{:.1}\" r=\"2.2\"><title>{title}</title></circle>",
                    x(index),
                    y(level)
                )?;
            }
            writeln!(out, "</g>")?;
        }
        if let Some((level, name)) = &self.limit {
            writeln!(
                out,
                "<path d=\"M{LEFT} {0:.0}H{WIDTH}\" stroke=\"{RED}\" stroke-dasharray=\"6 4\"/>\
                 <text x=\"{1}\" y=\"{2:.0}\" fill=\"{RED}\" stroke=\"#fff\" stroke-width=\"3\" paint-order=\"stroke\">{name}</text>",
                y(*level),
                LEFT + 4.0,
                y(*level) - 5.0
            )?;
        }
        writeln!(out, "</svg>")
    }
}
