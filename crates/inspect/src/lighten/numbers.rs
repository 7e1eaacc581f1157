//! Four statistics of a tensor, and made-up numbers that have them.

use std::io::{self, Write};

use graphlathe_ir::{DType, Tensor};
use itertools::Itertools;

use crate::stats::Moments;

/// A larger magnitude marks a mask, not something learned.
const LARGEST_LEARNED: f64 = 1e8;
/// How many different numbers a stand-in is shuffled from.
const POOL: usize = 1 << 14;

/// `min`, `max`, `mean` and `std`; `None` for types that are not plain numbers.
pub(super) type Statistics = Option<[f64; 4]>;

/// Of the finite elements.
pub(super) fn statistics(moments: Option<Moments>) -> Statistics {
    let moments = moments.filter(|moments| moments.count > 0)?;
    Some([moments.min, moments.max, moments.mean, moments.deviation()])
}

pub(super) fn are_possible(statistics: Statistics) -> bool {
    statistics.is_none_or(|[min, max, _, std]| min <= max && std >= 0.0)
}

/// `None` for a mask or a table of indices, since a model would not run on a stand-in for one.
pub(super) fn statistics_if_learned(tensor: &Tensor) -> Option<Statistics> {
    if matches!(tensor.dtype(), DType::Bool | DType::I64 | DType::Str) {
        return None;
    }
    let moments = Moments::of(tensor);
    let is_mask =
        |m: Moments| m.non_finite > 0 || (tensor.dtype().is_float() && m.min < -LARGEST_LEARNED);
    if moments.is_some_and(is_mask) { None } else { Some(statistics(moments)) }
}

/// Writes `count` elements with that range, mean and standard deviation.
pub(super) fn write(
    dtype: DType,
    count: usize,
    statistics: Statistics,
    random: &mut fastrand::Rng,
    out: &mut impl Write,
) -> io::Result<()> {
    let encode = |numbers: &[f64]| {
        Tensor::from_f64s(dtype, &[numbers.len()], numbers.iter().copied())
            .map(|tensor| tensor.bytes().into_owned())
    };
    let (Some(statistics @ [min, max, ..]), Some(_)) = (statistics, encode(&[])) else {
        // Clearing each byte's second bit keeps the 8-bit floats small and finite.
        let mask = if dtype.is_integer() { 0xff } else { 0xbf };
        let byte_len = dtype.byte_len(count).unwrap_or(0);
        return (0..byte_len).try_for_each(|_| out.write_all(&[random.u8(..) & mask]));
    };
    out.write_all(&encode(&[min, max][..count.min(2)]).unwrap_or_default())?;
    if count <= 2 {
        return Ok(());
    }
    let pool = encode(&pool(statistics, count, dtype.is_integer(), random)).unwrap_or_default();
    let mut pool = pool.chunks(dtype.bits() / 8).collect_vec();
    for start in (2..count).step_by(pool.len()) {
        random.shuffle(&mut pool);
        out.write_all(&pool[..pool.len().min(count - start)].concat())?;
    }
    Ok(())
}

/// Normal numbers, clamped to the range, and moved and stretched until a tensor of `count` elements
/// that starts with the two extremes has the wanted moments.
fn pool(
    [min, max, mean, std]: [f64; 4],
    count: usize,
    whole: bool,
    random: &mut fastrand::Rng,
) -> Vec<f64> {
    const ROUNDS: usize = 40;
    let all = count as f64;
    let rest = (count - 2) as f64;
    let wanted_mean = (mean * all - min - max) / rest;
    let of_extremes = (min - mean).powi(2) + (max - mean).powi(2);
    let wanted_std =
        ((std * std * all - of_extremes) / rest - (wanted_mean - mean).powi(2)).max(0.0).sqrt();
    let normal = |_| {
        (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
    };
    let normals = (0..POOL.min(count - 2)).map(normal).collect_vec();
    let mut centre = wanted_mean;
    let mut spread = wanted_std;
    let mut numbers = Vec::new();
    for _ in 0..ROUNDS {
        let clamped = normals.iter().map(|z| (centre + spread * z).max(min).min(max));
        numbers = clamped.map(|x| if whole { x.round() } else { x }).collect();
        let got = Moments::of_slice(&numbers);
        if (got.mean - wanted_mean).abs().max((got.deviation() - wanted_std).abs())
            <= 1e-3 * wanted_std
        {
            break;
        }
        let inside =
            numbers.iter().filter(|&&x| min < x && x < max).count() as f64 / numbers.len() as f64;
        centre += (wanted_mean - got.mean) / inside.max(0.25);
        spread *= (wanted_std / got.deviation().max(f64::MIN_POSITIVE)).clamp(0.5, 2.0);
    }
    numbers
}
