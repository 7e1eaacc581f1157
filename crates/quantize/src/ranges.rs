//! How far each channel of a value reaches.

use graphlathe_ir::{DType, Tensor};
use itertools::{Itertools, izip};

use crate::linalg::{max, min};
use crate::weights::words;

/// How many times the range that was seen a fixed scale holds, at least.
const HEADROOM: f32 = 1.15;
/// How many times that, once factors have evened the channels out.
const EVENED: f32 = 1.2;
/// An image with fewer pixels gets more room, by this power of how many times fewer, up to this factor.
const MANY_PIXELS: f32 = 3000.0;
const SMALL_IMAGE_POWER: f32 = 0.12;
const SMALL_IMAGE_ROOM: f32 = 1.5;

/// Where a tensor has its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Along the last axis, as the operand of a product.
    Rows,
    /// Along the second, as the operand of a convolution.
    Image,
}

/// The least and the greatest number of each channel.
#[derive(Clone, Debug, Default)]
pub struct ChannelRanges {
    /// Empty until a tensor with elements has been seen.
    pub low: Vec<f32>,
    /// As many.
    pub high: Vec<f32>,
}

impl ChannelRanges {
    /// The range that holds 0 and all channels, each of them times its entry of `factors`.
    pub fn whole(&self, factors: Option<&[f32]>) -> [f32; 2] {
        let factor = |channel: usize| factors.map_or(1.0, |factors| factors[channel]);
        let scaled = |ends: &[f32]| izip!(0.., ends).map(|(c, end)| end * factor(c)).collect_vec();
        let low = scaled(&self.low).into_iter().fold(0.0, min);
        let high = scaled(&self.high).into_iter().fold(0.0, max);
        [low, high]
    }

    /// Whether something has been seen, and all of it was finite.
    pub fn are_finite(&self) -> bool {
        !self.low.is_empty() && self.low.iter().chain(&self.high).all(|end| end.is_finite())
    }
}

/// Learns how far each channel of a value reaches.
#[derive(Clone, Default)]
pub struct RangeTracker {
    seen: ChannelRanges,
    /// How many pixels it had at first, if it is an image.
    pixels: Option<usize>,
}

impl RangeTracker {
    /// Takes in an f32 tensor. If its number of channels varies, a single range serves for all.
    pub fn add(&mut self, tensor: &Tensor, layout: Layout) {
        let Some((channels, run)) = channels_and_run(tensor, layout) else { return };
        if layout == Layout::Image {
            self.pixels.get_or_insert(run);
        }
        let new = ranges_of(words(&tensor.bytes()), channels, run);
        let seen = &mut self.seen;
        if seen.low.is_empty() {
            *seen = new;
        } else if seen.low.len() == channels {
            izip!(&mut seen.low, new.low).for_each(|(own, low)| *own = min(*own, low));
            izip!(&mut seen.high, new.high).for_each(|(own, high)| *own = max(*own, high));
        } else {
            let ([low, high], [new_low, new_high]) = (seen.whole(None), new.whole(None));
            *seen = ChannelRanges { low: vec![min(low, new_low)], high: vec![max(high, new_high)] };
        }
    }

    /// What has been seen.
    pub fn seen(&self) -> &ChannelRanges {
        &self.seen
    }

    /// What a fixed scale should hold. Other inputs reach further than the samples, and clipping
    /// costs far more than coarser steps do.
    ///
    /// Without factors a few strong channels set the scale, and leave room for the others. With
    /// them, any channel may be the one that is clipped. The small images deep in a network show
    /// what a picture is of, and so differ most from one to the next.
    pub fn with_headroom(&self, has_factors: bool) -> ChannelRanges {
        let fewer = self.pixels.map_or(1.0, |pixels| MANY_PIXELS / pixels as f32);
        let for_size = fewer.powf(SMALL_IMAGE_POWER).clamp(1.0, SMALL_IMAGE_ROOM);
        let room = HEADROOM * for_size * if has_factors { EVENED } else { 1.0 };
        let ChannelRanges { low, high } = &self.seen;
        ChannelRanges {
            low: low.iter().map(|&low| min(low, room * low)).collect(),
            high: high.iter().map(|&high| max(high, room * high)).collect(),
        }
    }
}

/// `run` elements of one channel lie side by side.
fn ranges_of(elements: &[[u8; 4]], channels: usize, run: usize) -> ChannelRanges {
    let mut low = vec![f32::INFINITY; channels];
    let mut high = vec![f32::NEG_INFINITY; channels];
    for row in elements.chunks(channels * run) {
        if run == 1 {
            for (low, high, word) in izip!(&mut low, &mut high, row) {
                *low = min(*low, f32::from_le_bytes(*word));
                *high = max(*high, f32::from_le_bytes(*word));
            }
            continue;
        }
        for (low, high, plane) in izip!(&mut low, &mut high, row.chunks(run)) {
            let [least, greatest] = extremes(plane, |word| f32::from_le_bytes(*word));
            *low = min(*low, least);
            *high = max(*high, greatest);
        }
    }
    ChannelRanges { low, high }
}

/// The least and the greatest of some numbers, in several lanes so that it is vectorized.
pub(crate) fn extremes<T>(x: &[T], number: impl Fn(&T) -> f32) -> [f32; 2] {
    let (chunks, rest) = x.as_chunks::<8>();
    let mut lows = [f32::INFINITY; 8];
    let mut highs = [f32::NEG_INFINITY; 8];
    for chunk in chunks {
        for (low, high, x) in izip!(&mut lows, &mut highs, chunk) {
            *low = min(*low, number(x));
            *high = max(*high, number(x));
        }
    }
    let rest = rest.iter().map(&number);
    let low = lows.into_iter().chain(rest.clone()).fold(f32::INFINITY, min);
    [low, highs.into_iter().chain(rest).fold(f32::NEG_INFINITY, max)]
}

/// How many channels a tensor has, and how many elements of one lie side by side.
pub(crate) fn channels_and_run(tensor: &Tensor, layout: Layout) -> Option<(usize, usize)> {
    if tensor.dtype() != DType::F32 || tensor.is_empty() {
        return None;
    }
    Some(match (layout, tensor.shape()) {
        (Layout::Image, [_, channels, pixels @ ..]) => (*channels, pixels.iter().product()),
        (_, shape) => (shape.last().copied().unwrap_or(1), 1),
    })
}
