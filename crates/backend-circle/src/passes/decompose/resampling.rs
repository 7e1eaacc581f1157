//! Resizing. With fixed shapes each output is a known mixture of a few inputs along each axis.

use graphlathe_ir::{DType, Graph, Node, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};
use itertools::Itertools;

use crate::passes::emit::{
    Run, affordable, along, int32s, is_f32, on_last_axis, reshape, sizes, slice, sum, take,
};

pub const RULES: &[Rule] = &[
    Rule { name: "resize", roots: &[Op::Resize], rewrite: resize },
    Rule { name: "grid-sample", roots: &[Op::GridSample], rewrite: grid_sample },
];

/// An antialiasing filter is as wide as the axis shrinks, and each of its taps takes three nodes.
const MAX_SHRINKING: f64 = 64.0;

/// Positions along an axis, each with its weight.
pub type Mixture = Vec<(i64, f64)>;

/// `x` with one mixture of its elements at each position of `axis`.
pub fn blend(patch: &mut Patch<'_>, x: ValueId, axis: usize, all: &[Mixture]) -> Rewrite<ValueId> {
    let rank = sizes(patch, x)?.len();
    let term = |tap: usize| {
        // A short mixture repeats an element of its own, so that it meets no stranger's NaN.
        let entry = |mixture: &Mixture| {
            mixture.get(tap).copied().unwrap_or((mixture.first().map_or(0, |own| own.0), 0.0))
        };
        let (positions, weights): (Vec<_>, Vec<_>) = all.iter().map(entry).unzip();
        let taken = take(patch, x, axis, &positions);
        match weights.iter().all(|&weight| weight == 1.0) {
            true => taken,
            false => op!(patch, Mul(taken, along(axis, rank, &weights))),
        }
    };
    let terms = (0..all.iter().map(Vec::len).max().unwrap_or(0)).map(term).collect();
    sum(patch, terms)
}

/// How one axis is resized.
#[derive(Clone, Copy)]
struct Axis {
    input: i64,
    output: i64,
    /// The scale as a fraction, which is exact if sizes were given.
    scale: [f64; 2],
}

impl Axis {
    fn between(input: i64, output: i64) -> Axis {
        Axis { input, output, scale: [output as f64, input as f64] }
    }

    /// Where an output lies in the input.
    fn source(self, mode: &str, position: i64) -> Option<f64> {
        let (at, input, output) = (position as f64, self.input as f64, self.output as f64);
        let unscaled = |at: f64| at * self.scale[1] / self.scale[0];
        Some(match mode {
            "align_corners" | "pytorch_half_pixel" if self.output == 1 => 0.0,
            "align_corners" => at * (input - 1.0) / (output - 1.0),
            "asymmetric" => unscaled(at),
            "half_pixel" | "pytorch_half_pixel" => unscaled(at + 0.5) - 0.5,
            "half_pixel_symmetric" => (input - unscaled(output)) / 2.0 + unscaled(at + 0.5) - 0.5,
            _ => return None,
        })
    }

    fn sources(self, mode: &str) -> Option<Vec<f64>> {
        (0..self.output).map(|position| self.source(mode, position)).collect()
    }

    fn mixture(self, node: &Node, source: f64) -> Option<Mixture> {
        let inside = |at: i64| at.clamp(0, self.input - 1);
        let reach = match node.string("mode")? {
            "linear" => 1.0,
            "cubic" => 2.0,
            _ => return Some(vec![(inside(nearest(node, source as f32)?), 1.0)]),
        };
        let a = f64::from(node.float("cubic_coeff_a")?);
        let filter = |t: f64| match t {
            _ if t >= reach => 0.0,
            _ if reach == 1.0 => 1.0 - t,
            ..=1.0 => ((a + 2.0) * t - (a + 3.0)) * t * t + 1.0,
            _ => (((t - 5.0) * t + 8.0) * t - 4.0) * a,
        };
        let width =
            if node.flag("antialias") { (self.scale[1] / self.scale[0]).max(1.0) } else { 1.0 };
        let near = (source - reach * width).ceil() as i64..=(source + reach * width).floor() as i64;
        let near = near.filter(|&at| at == inside(at) || !node.flag("exclude_outside"));
        let weighed = near.map(|at| (inside(at), filter((at as f64 - source).abs() / width)));
        let weighed = weighed.filter(|&(_, weight)| weight != 0.0).collect_vec();
        let total: f64 = weighed.iter().map(|(_, weight)| weight).sum();
        Some(weighed.into_iter().map(|(at, weight)| (at, weight / total)).collect())
    }
}

fn nearest(node: &Node, source: f32) -> Option<i64> {
    Some(match node.string("nearest_mode")? {
        "floor" => source.floor(),
        "ceil" => source.ceil(),
        "round_prefer_floor" => (source - 0.5).ceil(),
        "round_prefer_ceil" => (source + 0.5).floor(),
        _ => return None,
    } as i64)
}

fn axes(graph: &Graph, id: NodeId) -> Rewrite<Vec<Axis>> {
    let ([x], node) = (graph.operands(id)?, &graph[id]);
    let (from, to) = (sizes(graph, x)?, sizes(graph, graph.result(id)?)?);
    let mut axes = from.iter().zip(to).map(|(&from, to)| Axis::between(from, to)).collect_vec();
    let listed = node.ints("axes").map_or((0..from.len() as i64).collect(), <[i64]>::to_vec);
    let listed =
        listed.iter().map(|axis| axis.rem_euclid(from.len() as i64) as usize).collect_vec();
    let numbers =
        |input: usize| graph.constant(node.input(input)?)?.to_f64s().filter(|x| !x.is_empty());
    let scales = match (numbers(3), node.string("keep_aspect_ratio_policy")) {
        (None, _) => numbers(2).or_decline("its scales are not constant")?,
        (_, Some("stretch")) => Vec::new(),
        (Some(wanted), policy) => {
            let ratios = wanted.iter().zip(&listed).map(|(size, &axis)| size / from[axis] as f64);
            let pick = if policy == Some("not_larger") { f64::min } else { f64::max };
            vec![ratios.reduce(pick).or_no_match()?; listed.len()]
        }
    };
    listed.into_iter().zip(scales).for_each(|(axis, scale)| axes[axis].scale = [scale, 1.0]);
    axes.iter().try_for_each(|axis| affordable(axis.input.max(axis.output)))?;
    Ok(axes)
}

/// onert has no RESIZE_NEAREST_NEIGHBOR, so that is a Gather along each axis too.
fn resize(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x], node, axes) = (patch.operands(id)?, patch[id].clone(), axes(patch, id)?);
    ensure(is_f32(patch, x) || node.string("mode") == Some("nearest"), "it mixes integers")?;
    let is_steep = axes.iter().any(|axis| axis.scale[1] > MAX_SHRINKING * axis.scale[0]);
    ensure(!(is_steep && node.flag("antialias")), "its filter is too wide")?;
    let mode = node.string("coordinate_transformation_mode").or_no_match()?;
    let sources: Option<Vec<_>> = axes.iter().map(|axis| axis.sources(mode)).collect();
    let sources = sources.or_decline("it crops, or has an unknown mode")?;
    let is_kept =
        |axis: usize| sources[axis].iter().copied().eq((0..axes[axis].input).map(|at| at as f64));
    let is_bilinear = node.string("mode") == Some("linear") && !node.flag("antialias");
    if is_bilinear && axes.len() == 4 && is_kept(0) && is_kept(1) {
        let agrees = |mode: &&str| {
            let own =
                |axis: usize| Axis::between(axes[axis].input, axes[axis].output).sources(mode);
            [2, 3].into_iter().all(|axis| own(axis).as_ref() == Some(&sources[axis]))
        };
        if let Some(mode) = ["half_pixel", "align_corners", "asymmetric"].into_iter().find(agrees) {
            let size = int32s(&[axes[2].output, axes[3].output]);
            let y = on_last_axis(patch, x, 1, |patch, x| {
                Ok(circle!(patch, RESIZE_BILINEAR(x, size;
                    align_corners = i64::from(mode == "align_corners"),
                    half_pixel_centers = i64::from(mode == "half_pixel"))))
            })?;
            return patch.finish(y);
        }
    }
    let mut y = x;
    for axis in (0..axes.len()).rev().filter(|&axis| !is_kept(axis)) {
        let mixtures = sources[axis].iter().map(|&source| axes[axis].mixture(&node, source));
        let mixtures: Option<Vec<_>> = mixtures.collect();
        y = blend(patch, y, axis, &mixtures.or_decline("it has an unknown mode")?)?;
    }
    patch.finish(y)
}

/// For each point, a pixel along one axis and its weight.
type Neighbour = (ValueId, ValueId);

/// The pixels around each point, gathered from a table of all pixels.
fn grid_sample(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let ([x, grid], node) = (patch.operands(id)?, patch[id].clone());
    let shape = sizes(patch, x)?.into_iter().collect_array();
    let [batch, channels, height, width] = shape.or_decline("it samples a volume")?;
    let (mode, padding) = (node.string("mode"), node.string("padding_mode"));
    ensure(mode != Some("cubic") && padding != Some("reflection"), "it is cubic, or reflects")?;
    affordable(batch * height * width)?;
    let mut points = sizes(patch, grid)?;
    let is_flat = points.pop() == Some(2) && points.len() == 3 && points[0] == batch;
    ensure(is_flat, "its grid does not fit its input")?;
    let [columns, rows] = [(0, width), (1, height)].map(|(component, size)| {
        let (unit, last) = (slice(patch, grid, 3, Run::of(component, 1)), (size - 1) as f64);
        let span = if node.flag("align_corners") { last } else { size as f64 };
        let mut at = op!(patch, Add(op!(patch, Mul(unit, span / 2.0)), last / 2.0));
        if padding == Some("border") {
            at = op!(patch, Clip(at, 0.0, last));
        }
        let neighbours = if mode == Some("nearest") {
            vec![(op!(patch, Round(at)), patch.number(Some(DType::F32), 1.0))]
        } else {
            let low = op!(patch, Floor(at));
            let share = op!(patch, Sub(at, low));
            vec![(low, op!(patch, Sub(1.0, share))), (op!(patch, Add(low, 1.0)), share)]
        };
        let clamped = |(pixel, weight): Neighbour| {
            let inside = op!(patch, Clip(pixel, 0.0, last));
            (inside, op!(patch, Where(op!(patch, Equal(inside, pixel)), weight, 0.0)))
        };
        neighbours.into_iter().map(clamped).collect_vec()
    });
    let starts = (0..batch).map(|image| (image * height * width) as f64).collect_vec();
    let y = on_last_axis(patch, x, 1, |patch, x| {
        let pixels = reshape(patch, x, &[batch * height * width, channels]);
        let term = |((row, down), (column, across)): (Neighbour, Neighbour)| {
            let within = op!(patch, Add(op!(patch, Mul(row, width as f64)), column));
            let index =
                op!(patch, Cast(op!(patch, Add(within, along(0, 4, &starts))); to = DType::I32));
            let values = op!(patch, Gather(pixels, reshape(patch, index, &points)));
            op!(patch, Mul(values, op!(patch, Mul(down, across))))
        };
        let terms = rows.into_iter().cartesian_product(columns).map(term).collect();
        sum(patch, terms)
    })?;
    patch.finish(y)
}
