//! What each choice of quantized forms costs, against its error.

use std::fmt::{self, Write};

use graphlathe_precision::CurvePoint;
use itertools::Itertools;

use super::plot::RED;
use crate::table::figure;
use crate::text::ByteCount;

const WIDTH: f64 = 500.0;
const HEIGHT: f64 = 290.0;
const LEFT: f64 = 48.0;
const RIGHT: f64 = WIDTH - 30.0;
const TOP: f64 = 32.0;
const BOTTOM: f64 = HEIGHT - 42.0;
/// How many powers of ten the errors may span. Smaller ones, and zero, are drawn at the edge.
const MOST_DECADES: f64 = 4.0;
/// The axis of costs has about this many steps.
const STEPS: f64 = 5.0;
const ESTIMATED: &str = "#1f6fc5";
const MEASURED: &str = "#e07b00";
const CHOSEN: &str = "#15191e";

/// What a choice costs.
#[derive(Clone, Copy)]
pub(super) enum Cost {
    Size,
    Time,
}

impl Cost {
    fn of(self, point: &CurvePoint) -> f64 {
        match self {
            Cost::Size => point.bytes as f64,
            Cost::Time => 100.0 * point.time,
        }
    }

    fn shown(self, cost: f64) -> String {
        match self {
            Cost::Size => ByteCount(cost as u64).to_string(),
            Cost::Time => format!("{cost:.0}%"),
        }
    }

    fn caption(self) -> &'static str {
        match self {
            Cost::Size => "size of the layers and tables",
            Cost::Time => "estimated time of the layers, as a share of that in floats",
        }
    }
}

/// Costs from zero to the right, and errors upwards on a logarithmic axis.
struct Axes {
    cost: Cost,
    step: f64,
    steps: usize,
    /// The least and the greatest power of ten.
    powers: (f64, f64),
}

impl Axes {
    fn around(curve: &[CurvePoint], cost: Cost, tolerance: Option<f64>) -> Axes {
        let most = curve.iter().map(|point| cost.of(point)).fold(STEPS, f64::max);
        let unit = 10f64.powf((most / STEPS).log10().floor());
        let round_steps = [1.0, 2.0, 5.0].map(|factor| factor * unit);
        let step = round_steps.into_iter().find(|step| step * STEPS >= most).unwrap_or(10.0 * unit);

        let errors = curve.iter().flat_map(|x| [Some(x.estimated_error), x.measured_error]);
        let powers = errors.chain([tolerance]).flatten().map(f64::log10).filter(|x| x.is_finite());
        let (low, high) = powers.minmax().into_option().unwrap_or((-3.0, -1.0));
        let high = (high + 0.1).ceil();
        let low = low.floor().clamp(high - MOST_DECADES, high - 1.0);
        Axes { cost, step, steps: (most / step).ceil() as usize, powers: (low, high) }
    }

    fn x(&self, cost: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * cost / (self.step * self.steps as f64)
    }

    fn y(&self, error: f64) -> f64 {
        let (low, high) = self.powers;
        let power = if error.is_nan() { high } else { error.log10().clamp(low, high) };
        BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low)
    }

    fn write(&self, out: &mut String) -> fmt::Result {
        for power in self.powers.0 as i32..=self.powers.1 as i32 {
            let y = self.y(10f64.powi(power));
            writeln!(out, "<path d=\"M{LEFT} {y:.0}H{RIGHT}\" stroke=\"#e9ecef\"/>")?;
            label(out, (LEFT - 6.0, y + 4.0), "end", &format!("1e{power}"))?;
        }
        for cost in (0..=self.steps).map(|index| index as f64 * self.step) {
            let x = self.x(cost);
            writeln!(out, "<path d=\"M{x:.0} {TOP}V{BOTTOM}\" stroke=\"#e9ecef\"/>")?;
            label(out, (x, BOTTOM + 18.0), "middle", &self.cost.shown(cost))?;
        }
        label(out, (LEFT.midpoint(RIGHT), HEIGHT - 6.0), "middle", self.cost.caption())
    }

    /// A circle, with its figures as a tooltip.
    fn mark(&self, out: &mut String, point: &CurvePoint, error: f64, kind: &Mark) -> fmt::Result {
        let cost = self.cost.of(point);
        let (x, y, Mark { name, style }) = (self.x(cost), self.y(error), kind);
        let title = format!("{name}: {}, error {}", self.cost.shown(cost), figure(error));
        writeln!(out, "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" {style}><title>{title}</title></circle>")
    }
}

/// A kind of point.
struct Mark {
    name: &'static str,
    /// The attributes of its circle.
    style: String,
}

fn label(out: &mut String, (x, y): (f64, f64), anchor: &str, text: &str) -> fmt::Result {
    writeln!(out, "<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{text}</text>")
}

pub(super) fn plot(
    out: &mut String,
    curve: &[CurvePoint],
    cost: Cost,
    tolerance: Option<f64>,
) -> fmt::Result {
    let estimated = Mark { name: "estimated", style: format!("r=\"2.2\" fill=\"{ESTIMATED}\"") };
    let measured = Mark { name: "measured", style: format!("r=\"4\" fill=\"{MEASURED}\"") };
    let ring = format!("r=\"7\" fill=\"none\" stroke=\"{CHOSEN}\" stroke-width=\"1.5\"");
    let chosen = Mark { name: "chosen", style: ring };
    let axes = Axes::around(curve, cost, tolerance);

    writeln!(
        out,
        "<svg class=\"curve\" viewBox=\"0 0 {WIDTH} {HEIGHT}\" font-size=\"12\" fill=\"#56606b\" role=\"img\">"
    )?;
    axes.write(out)?;
    label(out, (LEFT - 6.0, 16.0), "end", "error")?;
    for (index, Mark { name, style }) in [&estimated, &measured, &chosen].into_iter().enumerate() {
        let x = LEFT + 30.0 + 100.0 * index as f64;
        writeln!(out, "<circle cx=\"{x}\" cy=\"12\" {style}/>")?;
        label(out, (x + 11.0, 16.0), "start", name)?;
    }
    if let Some(tolerance) = tolerance {
        let y = axes.y(tolerance);
        writeln!(
            out,
            "<path d=\"M{LEFT} {y:.1}H{RIGHT}\" stroke=\"{RED}\" stroke-dasharray=\"6 4\"/><g fill=\"{RED}\">"
        )?;
        label(out, (RIGHT - 4.0, y - 5.0), "end", &format!("tolerance, {tolerance}"))?;
        writeln!(out, "</g>")?;
    }

    let corner = |point: &CurvePoint| {
        format!("{:.1},{:.1}", axes.x(cost.of(point)), axes.y(point.estimated_error))
    };
    let corners = curve.iter().map(corner).join(" ");
    writeln!(out, "<polyline points=\"{corners}\" fill=\"none\" stroke=\"{ESTIMATED}\"/>")?;
    for point in curve {
        axes.mark(out, point, point.estimated_error, &estimated)?;
    }
    for point in curve {
        if let Some(error) = point.measured_error {
            axes.mark(out, point, error, &measured)?;
        }
        if point.is_chosen {
            axes.mark(out, point, point.measured_error.unwrap_or(point.estimated_error), &chosen)?;
        }
    }
    writeln!(out, "</svg>")
}
