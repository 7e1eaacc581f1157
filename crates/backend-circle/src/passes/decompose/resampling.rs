//! Resizing. With fixed shapes each output is a known weighted sum of a few inputs along each axis.

use graphlathe_ir::{Graph, Node, NodeId, Op, ValueId, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};
use itertools::Itertools;

use crate::passes::emit::{check_table_size, constant_along, int32s, on_last_axis, sum, take};
use crate::passes::matchers::{is_f32, result_sizes, sizes};

pub const RULES: &[Rule] = &[Rule { name: "resize", roots: &[Op::Resize], rewrite: resize }];

/// An antialiasing filter is as wide as the axis shrinks, and each of its taps takes three nodes.
const MAX_SHRINKING: f64 = 64.0;
/// The coordinate transformations that RESIZE_BILINEAR has.
const KERNEL_MODES: [&str; 3] = ["half_pixel", "align_corners", "asymmetric"];

/// One element of an axis, and what it is multiplied by.
#[derive(Clone, Copy)]
pub struct Term {
    pub position: i64,
    pub weight: f64,
}

/// `x` with one of `sums` of its elements at each position of `axis`.
pub fn weighted_sums(
    patch: &mut Patch<'_>,
    x: ValueId,
    axis: usize,
    sums: &[Vec<Term>],
) -> Rewrite<ValueId> {
    let rank = sizes(patch, x)?.len();
    let longest = sums.iter().map(Vec::len).max().unwrap_or(0);
    let mut products = Vec::new();
    for index in 0..longest {
        // A short sum is filled up with an element of its own, since 0 times another's NaN is NaN.
        let term_of = |own: &Vec<Term>| match own.get(index) {
            Some(&term) => term,
            None => Term { position: own.first().map_or(0, |first| first.position), weight: 0.0 },
        };
        let positions = sums.iter().map(|own| term_of(own).position).collect_vec();
        let weights = sums.iter().map(|own| term_of(own).weight).collect_vec();
        let mut product = take(patch, x, axis, &positions);
        if weights.iter().any(|&weight| weight != 1.0) {
            product = op!(patch, Mul(product, constant_along(axis, rank, &weights)));
        }
        products.push(product);
    }
    sum(patch, products)
}

/// onert has no RESIZE_NEAREST_NEIGHBOR, so that is a Gather along each axis too.
fn resize(patch: &mut Patch<'_>, id: NodeId) -> Rewrite {
    let [x] = patch.operands(id)?;
    let node = patch[id].clone();
    let axes = resized_axes(patch, id)?;
    ensure(is_f32(patch, x) || node.string("mode") == Some("nearest"), "it mixes integers")?;
    let shrinks_much = axes.iter().any(|axis| axis.denominator > MAX_SHRINKING * axis.numerator);
    ensure(!(shrinks_much && node.flag("antialias")), "its filter is too wide")?;
    let mode = node.string("coordinate_transformation_mode").or_no_match()?;
    let sources: Option<Vec<_>> = axes.iter().map(|axis| axis.sources(mode)).collect();
    let sources = sources.or_decline("it crops, or has an unknown mode")?;
    let is_kept =
        |axis: usize| sources[axis].iter().copied().eq((0..axes[axis].input).map(|at| at as f64));

    let is_linear = node.string("mode") == Some("linear") && !node.flag("antialias");
    let resizes_image = axes.len() == 4 && is_kept(0) && is_kept(1);
    if is_linear
        && resizes_image
        && let Some(mode) = kernel_mode(&axes[2..], &sources[2..])
    {
        let size = int32s(&[axes[2].output, axes[3].output]);
        let y = on_last_axis(patch, x, 1, |patch, x| {
            Ok(circle!(patch, RESIZE_BILINEAR(x, size;
                align_corners = i64::from(mode == "align_corners"),
                half_pixel_centers = i64::from(mode == "half_pixel"))))
        })?;
        return patch.finish(y);
    }

    let mut y = x;
    for axis in (0..axes.len()).rev().filter(|&axis| !is_kept(axis)) {
        let sums: Option<Vec<_>> =
            sources[axis].iter().map(|&source| axes[axis].terms(&node, source)).collect();
        y = weighted_sums(patch, y, axis, &sums.or_decline("it has an unknown mode")?)?;
    }
    patch.finish(y)
}

/// The mode in which the kernel, which knows only the sizes, samples `axes` at these `sources`.
fn kernel_mode(axes: &[Axis], sources: &[Vec<f64>]) -> Option<&'static str> {
    KERNEL_MODES.into_iter().find(|mode| {
        axes.iter().zip(sources).all(|(axis, wanted)| {
            Axis::between(axis.input, axis.output).sources(mode).as_ref() == Some(wanted)
        })
    })
}

/// One for each axis of a Resize's input.
fn resized_axes(graph: &Graph, id: NodeId) -> Rewrite<Vec<Axis>> {
    let [x] = graph.operands(id)?;
    let node = &graph[id];
    let from = sizes(graph, x)?;
    let to = result_sizes(graph, id)?;
    let mut axes = from.iter().zip(to).map(|(&from, to)| Axis::between(from, to)).collect_vec();
    let listed = match node.ints("axes") {
        Some(listed) => {
            listed.iter().map(|axis| axis.rem_euclid(from.len() as i64) as usize).collect()
        }
        None => (0..from.len()).collect_vec(),
    };
    let numbers =
        |input: usize| graph.constant(node.input(input)?)?.to_f64s().filter(|x| !x.is_empty());
    let policy = node.string("keep_aspect_ratio_policy");
    // They take the place of the ratios of the sizes.
    let scales = match numbers(3) {
        None => numbers(2).or_decline("its scales are not constant")?,
        Some(_) if policy == Some("stretch") => Vec::new(),
        Some(wanted) => {
            let ratios = wanted.iter().zip(&listed).map(|(size, &axis)| size / from[axis] as f64);
            let pick = if policy == Some("not_larger") { f64::min } else { f64::max };
            vec![ratios.reduce(pick).or_no_match()?; listed.len()]
        }
    };
    for (axis, scale) in listed.into_iter().zip(scales) {
        axes[axis].numerator = scale;
        axes[axis].denominator = 1.0;
    }
    for axis in &axes {
        check_table_size(axis.input.max(axis.output))?;
    }
    Ok(axes)
}

/// How one axis is resized.
#[derive(Clone, Copy)]
struct Axis {
    input: i64,
    output: i64,
    /// With `denominator`: the scale as a fraction, which is exact if sizes were given.
    numerator: f64,
    denominator: f64,
}

impl Axis {
    fn between(input: i64, output: i64) -> Axis {
        Axis { input, output, numerator: output as f64, denominator: input as f64 }
    }

    /// Where an output lies in the input.
    fn source(self, mode: &str, position: i64) -> Option<f64> {
        let at = position as f64;
        let input = self.input as f64;
        let output = self.output as f64;
        let unscaled = |at: f64| at * self.denominator / self.numerator;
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

    /// The terms of the output that lies at `source` in the input. Their weights add up to 1.
    fn terms(self, node: &Node, source: f64) -> Option<Vec<Term>> {
        let clamped = |at: i64| at.clamp(0, self.input - 1);
        let filter = match node.string("mode")? {
            "linear" => Filter::Linear,
            "cubic" => Filter::Cubic { a: node.float("cubic_coeff_a")?.into() },
            _ => {
                let position = clamped(nearest(node, source as f32)?);
                return Some(vec![Term { position, weight: 1.0 }]);
            }
        };
        let shrinking = (self.denominator / self.numerator).max(1.0);
        let stretch = if node.flag("antialias") { shrinking } else { 1.0 };
        let radius = filter.radius() * stretch;
        let excludes_outside = node.flag("exclude_outside");

        let mut terms = Vec::new();
        for at in (source - radius).ceil() as i64..=(source + radius).floor() as i64 {
            let weight = filter.weight((at as f64 - source).abs() / stretch);
            let is_excluded = excludes_outside && at != clamped(at);
            if weight != 0.0 && !is_excluded {
                terms.push(Term { position: clamped(at), weight });
            }
        }
        let total: f64 = terms.iter().map(|term| term.weight).sum();
        for term in &mut terms {
            term.weight /= total;
        }
        Some(terms)
    }
}

/// How an interpolation weighs an input by its distance.
#[derive(Clone, Copy)]
enum Filter {
    Linear,
    /// Keys' cubic convolution, with its coefficient.
    Cubic {
        a: f64,
    },
}

impl Filter {
    /// The distance from which the weight is 0.
    fn radius(self) -> f64 {
        match self {
            Filter::Linear => 1.0,
            Filter::Cubic { .. } => 2.0,
        }
    }

    fn weight(self, t: f64) -> f64 {
        if t >= self.radius() {
            return 0.0;
        }
        match self {
            Filter::Linear => 1.0 - t,
            Filter::Cubic { a } if t <= 1.0 => ((a + 2.0) * t - (a + 3.0)) * t * t + 1.0,
            Filter::Cubic { a } => (((t - 5.0) * t + 8.0) * t - 4.0) * a,
        }
    }
}

fn nearest(node: &Node, source: f32) -> Option<i64> {
    let rounded = match node.string("nearest_mode")? {
        "floor" => source.floor(),
        "ceil" => source.ceil(),
        "round_prefer_floor" => (source - 0.5).ceil(),
        "round_prefer_ceil" => (source + 0.5).floor(),
        _ => return None,
    };
    Some(rounded as i64)
}
