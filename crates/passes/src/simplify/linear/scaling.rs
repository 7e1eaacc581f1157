//! A layer's weight times one factor for each channel, where its type can hold that.

use std::iter::repeat_n;

use graphlathe_ir::{DType, Tensor};
use graphlathe_rewrite::{OrDecline, Rewrite, ensure};
use itertools::{Itertools, izip};

/// Past these, a sum of products can overflow or vanish where the scaled result would not.
const LARGEST_WEIGHT: f64 = (1u64 << 32) as f64;
const SMALLEST_FACTOR: f64 = 1.0 / LARGEST_WEIGHT;
const F16_MAX: f64 = 65504.0;
/// The least peak at which a channel's weights keep their digits in f16.
const F16_LEAST_PEAK: f64 = 1.0 / 16384.0;

/// Which output channel each element of a weight belongs to.
pub struct ChannelLayout {
    /// The channel of each run, repeating.
    pub of_runs: Vec<usize>,
    /// How many elements in a row share one.
    pub run: usize,
}

/// `significant` says for each channel whether an underflow of its weights would matter.
pub fn scaled(
    weight: &Tensor,
    layout: &ChannelLayout,
    scale: &[f64],
    significant: &[bool],
) -> Rewrite<Tensor> {
    let dtype = weight.dtype();
    let wide =
        if dtype.is_half() { weight.converted(DType::F32).or_no_match()? } else { weight.clone() };
    if dtype == DType::F16 {
        check_f16_range(&peaks(&wide, layout, scale.len()), scale, significant)?;
    } else {
        check_f32_range(&wide, scale, significant)?;
    }
    let factors = layout.of_runs.iter().map(|&channel| scale[channel] as f32).collect_vec();
    let product = wide.scaled(&factors, layout.run).or_no_match()?;
    if dtype.is_half() { product.converted(dtype).or_no_match() } else { Ok(product) }
}

fn is_nonzero_below(number: f64, limit: f64) -> bool {
    number != 0.0 && number.abs() < limit
}

fn check_f16_range(peaks: &[f64], scale: &[f64], significant: &[bool]) -> Rewrite {
    for (peak, &factor, &is_significant) in izip!(peaks, scale, significant) {
        let scaled_peak = peak * factor.abs();
        ensure(scaled_peak <= F16_MAX, "the scaled weights would overflow")?;
        let underflows =
            is_nonzero_below(factor, 1.0) && is_nonzero_below(scaled_peak, F16_LEAST_PEAK);
        ensure(!(underflows && is_significant), "the scaled weights would underflow")?;
    }
    Ok(())
}

/// bf16 has the same range.
fn check_f32_range(weight: &Tensor, scale: &[f64], significant: &[bool]) -> Rewrite {
    let largest = scale.iter().fold(0.0, |largest, factor| factor.abs().max(largest));
    // Reading the weights takes time, and only a factor above 1 can do harm.
    if largest > 1.0 {
        let peak = weight.magnitudes().map_or(f64::INFINITY, |found| found.peak.into());
        ensure(largest * peak <= LARGEST_WEIGHT, "the scaled weights would be huge")?;
    }
    for (&factor, &is_significant) in izip!(scale, significant) {
        let may_underflow = is_nonzero_below(factor, SMALLEST_FACTOR);
        ensure(!(may_underflow && is_significant), "the scaled weights could underflow")?;
    }
    Ok(())
}

/// The largest magnitude in each of `count` channels of an f32 tensor.
fn peaks(weight: &Tensor, layout: &ChannelLayout, count: usize) -> Vec<f64> {
    let mut peaks = vec![0f32; count];
    let mut channels =
        layout.of_runs.iter().cycle().flat_map(|&channel| repeat_n(channel, layout.run));
    for chunk in weight.chunks() {
        for (word, channel) in weight.read(chunk.clone()).as_chunks().0.iter().zip(&mut channels) {
            peaks[channel] = peaks[channel].max(f32::from_le_bytes(*word).abs());
        }
        weight.release(chunk);
    }
    peaks.into_iter().map(f64::from).collect()
}
