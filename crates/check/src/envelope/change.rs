//! The ways in which an input is derived from a sample.

use std::fmt;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Graph, Name, Tensor};
use itertools::Itertools;

use super::axes::Axes;
use crate::inputs::{Input, Interval, LikelyRange, Stated};

/// An input is off centre if it is this many times as far from zero as from the mean that the model subtracts.
const OFF_CENTRE: f64 = 4.0;
/// Its multiples have fractions that are evenly spread, and repeat with no period.
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

/// One difference from a sample.
#[derive(Clone)]
pub(super) enum Change {
    /// The inputs are multiplied by `factor`. They are all the floats, or one of several.
    Level {
        inputs: Vec<Name>,
        factor: f64,
        is_of_all: bool,
    },
    /// An input reaches from one stated limit to the other.
    Fill(Interval),
    /// An input's elements are spread evenly over a range, from its lower limit on.
    Spread(Interval),
    /// Groups of axes get another size.
    Length(Length),
    Padding {
        masks: Vec<Name>,
        padded: Padded,
    },
    /// An input that counts the trips of a loop.
    Trips {
        input: Name,
        on_sample: f64,
        trips: f64,
    },
    /// An input of one element gets another value, and perhaps all lengths are halved.
    Number {
        input: Name,
        value: f64,
        halves_lengths: bool,
    },
}

#[derive(Clone)]
pub(super) struct Length {
    /// The first is the one that the sizes below are of. Any others change in proportion.
    pub groups: Vec<usize>,
    pub name: String,
    pub on_sample: usize,
    pub size: usize,
    /// The size that is to be covered, which may be more than can be afforded.
    pub goal: usize,
    /// The size up to which values that grow with the length are extrapolated.
    pub horizon: usize,
}

/// Which elements of a mask are zero.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Padded {
    Nowhere,
    Right,
    Left,
}

impl Change {
    /// `axes` are those of `feeds`. With `one_row`, only the first row is kept.
    pub fn apply(&self, graph: &Graph, feeds: &Feeds, axes: &Axes, one_row: bool) -> Option<Feeds> {
        let mut sizes = Vec::from_iter(axes.rows().filter(|_| one_row).map(|rows| (rows, 1)));
        match self {
            Change::Length(Length { groups, on_sample, size, .. }) => {
                let scaled =
                    |group: usize| (axes.groups[group].size.max(1) * size).div_ceil(*on_sample);
                sizes.extend(groups.iter().map(|&group| (group, scaled(group))));
            }
            Change::Number { halves_lengths: true, .. } => {
                sizes.extend(axes.lengths().map(|x| (x, axes.groups[x].size.div_ceil(2))));
            }
            _ => {}
        }
        let feeds = axes.resized(feeds, &sizes)?;
        match self {
            Change::Level { inputs, factor, .. } => with_level(feeds, graph, inputs, *factor),
            Change::Fill(range) => {
                with_elements(feeds, std::slice::from_ref(&range.name), |x| range.fill(x))
            }
            Change::Spread(range) => with_elements(feeds, std::slice::from_ref(&range.name), |x| {
                let share = |index: usize| (index as f64 * GOLDEN_RATIO).fract();
                (0..x.len())
                    .map(|index| range.low + share(index) * (range.high - range.low))
                    .collect()
            }),
            Change::Length(_) => Some(feeds),
            Change::Padding { masks, padded } => with_padding(feeds, masks, *padded),
            Change::Number { input, value, .. } | Change::Trips { input, trips: value, .. } => {
                with_elements(feeds, std::slice::from_ref(input), |x| vec![*value; x.len()])
            }
        }
    }

    /// A smaller change of the same kind, for where the original does not take this one.
    pub fn milder(&self) -> Option<Change> {
        let mut milder = self.clone();
        match &mut milder {
            Change::Level { factor, .. } if *factor > 2.0 => {
                *factor = factor.sqrt().floor().max(2.0)
            }
            Change::Level { factor, .. } if *factor == 2.0 => *factor = 1.5,
            // Tables of positions have a power of two of rows.
            Change::Length(length) if length.size.next_power_of_two() / 2 > length.on_sample => {
                length.size = length.size.next_power_of_two() / 2;
                length.goal = length.size;
                length.horizon = length.size;
            }
            Change::Trips { on_sample, trips, .. } if *trips >= 4.0 * *on_sample => {
                *trips = (*trips / 2.0).floor()
            }
            _ => return None,
        }
        Some(milder)
    }
}

/// The first row of a batch, and how many it has. `None` if it has no axis of rows.
pub(crate) fn first_row(graph: &Graph, stated: &Stated, feeds: &Feeds) -> Option<(Feeds, usize)> {
    let axes = Axes::of(&Input::all(graph), stated, feeds);
    let rows = axes.rows()?;
    Some((axes.resized(feeds, &[(rows, 1)])?, axes.groups[rows].size.max(1)))
}

/// An input that the model takes to lie far from zero, as air pressure does, keeps its centre.
fn with_level(mut feeds: Feeds, graph: &Graph, inputs: &[Name], factor: f64) -> Option<Feeds> {
    for (name, tensor) in feeds.iter_mut().filter(|(name, _)| inputs.contains(name)) {
        let input = graph.inputs().iter().find(|port| graph[port.value()].name == *name)?;
        let likely = LikelyRange::of(graph, input.value(), tensor.shape());
        let elements = tensor.to_f64s()?;
        let centres = (0..elements.len()).map(|index| likely.undo(index, 0.0));
        let from_zero: f64 = elements.iter().map(|element| element.abs()).sum();
        let from_centre: f64 = centres.clone().zip(&elements).map(|(c, x)| (x - c).abs()).sum();
        let is_off_centre = OFF_CENTRE * from_centre < from_zero;
        let (low, high) = tensor
            .dtype()
            .integer_range()
            .map_or((f64::MIN, f64::MAX), |(low, high)| (low as f64, high as f64));
        let elements = centres.zip(elements).map(|(centre, element)| {
            let centre = if is_off_centre { centre } else { 0.0 };
            (centre + factor * (element - centre)).clamp(low, high)
        });
        *tensor = Tensor::from_f64s(tensor.dtype(), tensor.shape(), elements)?;
    }
    Some(feeds)
}

fn with_elements(
    mut feeds: Feeds,
    inputs: &[Name],
    change: impl Fn(Vec<f64>) -> Vec<f64>,
) -> Option<Feeds> {
    for (_, tensor) in feeds.iter_mut().filter(|(name, _)| inputs.contains(name)) {
        *tensor = Tensor::from_f64s(tensor.dtype(), tensor.shape(), change(tensor.to_f64s()?))?;
    }
    Some(feeds)
}

/// `feeds` with a quarter of each row of `masks` padded, or none of it.
pub(crate) fn with_padding(mut feeds: Feeds, masks: &[Name], padded: Padded) -> Option<Feeds> {
    for (_, mask) in feeds.iter_mut().filter(|(name, _)| masks.contains(name)) {
        let width = *mask.shape().last()?;
        let padding = width.div_ceil(4);
        let is_real = |index: usize| match padded {
            Padded::Nowhere => true,
            Padded::Right => index % width < width - padding,
            Padded::Left => index % width >= padding,
        };
        let elements = (0..mask.len()).map(|index| f64::from(is_real(index)));
        *mask = Tensor::from_f64s(mask.dtype(), mask.shape(), elements)?;
    }
    Some(feeds)
}

impl fmt::Display for Padded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Padded::Nowhere => "no padding",
            Padded::Right => "right padding",
            Padded::Left => "left padding",
        })
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Change::Level { factor, is_of_all: true, .. } => write!(f, "floats x{factor}"),
            Change::Level { inputs, factor, .. } => {
                write!(f, "{} x{factor}", inputs.iter().join(" and "))
            }
            Change::Fill(range) | Change::Spread(range) => range.fmt(f),
            Change::Length(Length { name, size, goal, .. }) if goal > size => {
                write!(f, "{name}={size} (ranges extrapolated to {goal})")
            }
            Change::Length(Length { name, size, .. }) => write!(f, "{name}={size}"),
            Change::Padding { padded, .. } => padded.fmt(f),
            Change::Number { input, value, .. } | Change::Trips { input, trips: value, .. } => {
                write!(f, "{input}={value}")
            }
        }
    }
}
