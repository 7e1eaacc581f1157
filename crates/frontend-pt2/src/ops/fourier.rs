//! Fourier transforms and their windows.

use std::f64::consts::TAU;

use Direction::{Forward, Inverse};
use graphlathe_ir::{DType, Op, Operand, op};
use itertools::Itertools;

use super::complex::{pack, parts};
use super::joining::rolled;
use super::rule::{One, Rule, one};
use super::slices::windows;
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("fft_fft fft_fft2 fft_fftn", |c| transform(c, Form::Full, Forward)).complex(),
    one("fft_ifft fft_ifft2 fft_ifftn", |c| transform(c, Form::Full, Inverse)).complex(),
    one("fft_rfft fft_rfft2 fft_rfftn", |c| transform(c, Form::Half, Forward)).complex(),
    one("fft_irfft fft_irfft2 fft_irfftn _fft_c2r", |c| transform(c, Form::Half, Inverse))
        .complex(),
    one("_fft_c2c", |c| {
        transform(c, Form::Full, if c.flag("forward")? { Forward } else { Inverse })
    })
    .complex(),
    one("_fft_r2c", |c| {
        transform(c, if c.flag("onesided")? { Form::Half } else { Form::Full }, Forward)
    })
    .complex(),
    one("stft", stft).complex(),
    one("fft_fftshift", |c| shift(c, |half| half)),
    one("fft_ifftshift", |c| shift(c, |half| -half)),
    one("hann_window", |c| cosine_window(c, 0.5, 0.5)),
    one("hamming_window", |c| cosine_window(c, c.or("alpha", 0.54)?, c.or("beta", 0.46)?)),
];

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Inverse,
}

/// An axis that is transformed.
#[derive(Clone, Copy)]
struct Extent<'a> {
    axis: i64,
    /// The length of the signal, if that is given.
    length: Option<Val<'a>>,
}

/// How much of the spectrum is held.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Full,
    /// The signal is real, and its spectrum has only the first half of the last axis.
    Half,
}

/// ONNX Runtime's f32 transform is off by nearly 1e-3 at some lengths, so this one runs in f64.
fn signal<'a>(c: &Call<'a>) -> One<'a> {
    parts(c, 0).map(|z| pack(z.real, z.imaginary).cast(DType::F64))
}

fn extents<'a>(c: &Call<'a>, rank: i64) -> Lowered<Vec<Extent<'a>>> {
    let lengths: Vec<Val> = c.or("s", c.or("n", Vec::new())?)?;
    // By default `fft2` transforms the last two axes, `fftn` all, and `fft` the last.
    let count = match c.name.chars().last() {
        Some('2') => 2,
        Some('n') if lengths.is_empty() => rank,
        Some('n') => lengths.len() as i64,
        _ => 1,
    };
    let axes = c.or("dim", (-count..0).collect_vec())?;
    ensure(
        !axes.is_empty() && axes.iter().all(|axis| (-rank..rank).contains(axis)),
        "an axis is out of range",
    )?;
    let extent = |(index, axis): (usize, &i64)| {
        // A length of -1 is the same as none.
        let length = lengths.get(index).copied().filter(|length| length.fixed() != Some(-1));
        Extent { axis: axis.rem_euclid(rank), length }
    };
    Ok(axes.iter().enumerate().map(extent).collect())
}

fn transform<'a>(c: &Call<'a>, form: Form, direction: Direction) -> One<'a> {
    let mut x = signal(c)?;
    let extents = extents(c, x.rank() - 1)?;
    let mut lengths = Vec::new();
    for (index, &Extent { axis, length }) in extents.iter().enumerate() {
        let is_halved = form == Form::Half && index + 1 == extents.len();
        if is_halved && direction == Inverse {
            let given = c.opt("last_dim_size")?.or(length);
            let length = given.unwrap_or_else(|| (x.size(axis) - 1) * 2);
            x = mirrored(x.pad_or_crop(axis, length / 2 + 1), axis, length);
            lengths.push(length);
        } else {
            if let Some(length) = length {
                x = x.pad_or_crop(axis, length);
            }
            lengths.push(x.size(axis));
        }
        let spectrum = dft(x, axis, direction);
        x = if is_halved && direction == Forward {
            first_half(spectrum, x, axis)
        } else {
            spectrum
        };
    }
    if form == Form::Half && direction == Inverse {
        // The signal is real.
        x = x.select(-1, 0);
    }
    let exponent = normalization_exponent(c, direction)?;
    if exponent == 0.0 {
        return Ok(x);
    }
    Ok(x * c.builder.product(&lengths).cast(DType::F64).pow(exponent))
}

/// The power of the signal's length that turns the result of ONNX's DFT into PyTorch's.
fn normalization_exponent(c: &Call<'_>, direction: Direction) -> Lowered<f64> {
    // Each is the power of the length that the result is divided by.
    let in_onnx = if direction == Inverse { 1.0 } else { 0.0 };
    let halves = c.opt::<f64>("normalization")?;
    let in_pytorch = match (halves, c.or("norm", "backward")?) {
        (Some(halves), _) => halves / 2.0,
        (None, "ortho") => 0.5,
        (None, "backward") => in_onnx,
        (None, _) => 1.0 - in_onnx,
    };
    Ok(in_onnx - in_pytorch)
}

fn dft(x: Val<'_>, axis: i64, direction: Direction) -> Val<'_> {
    let inverse = i64::from(direction == Inverse);
    // Older opsets cannot transform the first axis.
    op!(x.builder, DFT(x.unsqueeze(0), Operand::Absent, axis + 1; inverse = inverse)).squeeze(0)
}

/// The part of a real signal's spectrum that determines the rest.
fn first_half<'a>(spectrum: Val<'a>, signal: Val<'a>, axis: i64) -> Val<'a> {
    spectrum.slice(axis, signal.builder.int(0), signal.size(axis) / 2 + 1)
}

/// The whole spectrum of a real signal, from its first half.
fn mirrored<'a>(half: Val<'a>, axis: i64, length: Val<'a>) -> Val<'a> {
    let rest = half.gather(axis, op!(half.builder, Range(length - half.size(axis), 0, -1)));
    half.builder.concat([half, pack(rest.select(-1, 0), -rest.select(-1, 1))], axis)
}

/// `torch.stft` has padded the signal already, if it centres the frames.
fn stft<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore(&["return_complex"]);
    ensure(!c.flag("center")? && !c.flag("align_to_window")?, "it centres or aligns its frames")?;
    ensure(c.arg("window").is_none_or(|window| !window.is_complex()), "its window is complex")?;
    let x = signal(c)?;
    let size = c.get::<i64>("n_fft")?;
    let hop = c.or("hop_length", size / 4)?;
    let width = c.or("win_length", size)?;
    let time = x.rank() - 2;
    let window = c.or("window", x.like(1.0).fill(&[c.builder.int(width)]))?.cast(DType::F64);
    let margin = (size - width) / 2;
    let window = op!(window.builder, Pad(window, vec![margin, size - width - margin]));
    let frames =
        x.gather(time, windows((x.size(time) - size) / hop + 1, hop, c.builder.int(size), 1));
    let onesided = c.or("onesided", c.arg(0).is_some_and(|x| !x.is_complex()))?;
    let windowed = frames * window.unsqueeze(1);
    let spectra = dft(windowed, time + 1, Forward);
    let spectra = if onesided { first_half(spectra, windowed, time + 1) } else { spectra };
    let factor = if c.flag("normalized")? { (size as f64).powf(-0.5) } else { 1.0 };
    Ok(spectra.scaled(factor).permute((0..time).chain([time + 1, time, time + 2])))
}

fn shift<'a>(c: &Call<'a>, direction: fn(Val<'a>) -> Val<'a>) -> One<'a> {
    let x = c.val(0)?;
    let axes = c.axes_or_all(x)?;
    Ok(axes.into_iter().fold(x, |x, axis| rolled(x, axis, direction(x.size(axis) / 2))))
}

fn cosine_window<'a>(c: &Call<'a>, mean: f64, amplitude: f64) -> One<'a> {
    let length = c.val(0)?;
    let periodic = c.or("periodic", true)?;
    let period = (length - i64::from(!periodic)).cast(DType::F32);
    let wave = (length.range().cast(DType::F32) * TAU / period).apply(Op::Cos) * -amplitude + mean;
    Ok(length.equal(1).choose(1, wave))
}
