//! A layer's weight times one factor for each channel, where its type can hold that.

use graphlathe_ir::{DType, Tensor};
use graphlathe_rewrite::{OrDecline, Rewrite, ensure};
use itertools::{Itertools, izip};

/// Past these, a sum of products can overflow or vanish where the scaled result would not.
const LARGEST_WEIGHT: f64 = (1u64 << 32) as f64;
const SMALLEST_FACTOR: f64 = 1.0 / LARGEST_WEIGHT;
/// The largest f16, and the least peak at which a channel's weights keep their digits in it.
const F16_MAX: f64 = 65504.0;
const F16_LEAST_PEAK: f64 = 1.0 / 16384.0;

/// Which output channel each element of a weight belongs to.
pub struct Channels {
    /// The channel of each run, repeating.
    pub of_runs: Vec<usize>,
    /// How many elements in a row share one.
    pub run: usize,
}

/// `significant` says for each channel whether an underflow of its weights would matter.
pub fn scaled(
    weight: &Tensor,
    channels: &Channels,
    scale: &[f64],
    significant: &[bool],
) -> Rewrite<Tensor> {
    let dtype = weight.dtype();
    let wide = if dtype.is_half() { weight.converted(DType::F32) } else { Some(weight.clone()) };
    let wide = wide.or_no_match()?;
    let shrinks = |factor: f64, below: f64| factor != 0.0 && factor.abs() < below;
    if dtype == DType::F16 {
        for (peak, factor, &matters) in
            izip!(peaks(&wide, channels, scale.len()), scale, significant)
        {
            let scaled_peak = peak * factor.abs();
            ensure(scaled_peak <= F16_MAX, "the scaled weights would overflow")?;
            let vanishes = shrinks(*factor, 1.0) && shrinks(scaled_peak, F16_LEAST_PEAK);
            ensure(!(vanishes && matters), "the scaled weights would underflow")?;
        }
    } else {
        let largest = scale.iter().fold(0.0, |largest, factor| factor.abs().max(largest));
        // Reading the weights takes time, and only a factor above 1 can do harm.
        let peak = || wide.magnitudes().map_or(f64::INFINITY, |found| found.peak.into());
        ensure(
            largest <= 1.0 || largest * peak() <= LARGEST_WEIGHT,
            "the scaled weights would be huge",
        )?;
        let vanishes = |(&factor, &matters)| matters && shrinks(factor, SMALLEST_FACTOR);
        ensure(!scale.iter().zip(significant).any(vanishes), "the scaled weights could underflow")?;
    }
    let factors = channels.of_runs.iter().map(|&channel| scale[channel] as f32).collect_vec();
    let product = wide.scaled(&factors, channels.run).or_no_match()?;
    if dtype.is_half() { product.converted(dtype).or_no_match() } else { Ok(product) }
}

/// The largest magnitude in each of `count` channels of an f32 tensor.
fn peaks(weight: &Tensor, channels: &Channels, count: usize) -> Vec<f64> {
    let mut peaks = vec![0f32; count];
    let mut owners =
        channels.of_runs.iter().cycle().flat_map(|&c| std::iter::repeat_n(c, channels.run));
    for chunk in weight.chunks() {
        for (word, channel) in weight.read(chunk.clone()).as_chunks().0.iter().zip(&mut owners) {
            peaks[channel] = peaks[channel].max(f32::from_le_bytes(*word).abs());
        }
        weight.release(chunk);
    }
    peaks.into_iter().map(f64::from).collect()
}
