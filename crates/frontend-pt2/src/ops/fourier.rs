//! Fourier transforms and their windows.

use std::f64::consts::TAU;

use graphlathe_ir::DType;
use itertools::Itertools;

use super::complex::{pack, parts};
use super::joining::rolled;
use super::slices::windows;
use super::{One, Rule, one};
use crate::build::{Val, op};
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("fft_fft fft_fft2 fft_fftn", |c| transform(c, Form::Full, false)).complex(),
    one("fft_ifft fft_ifft2 fft_ifftn", |c| transform(c, Form::Full, true)).complex(),
    one("fft_rfft fft_rfft2 fft_rfftn", |c| transform(c, Form::Half, false)).complex(),
    one("fft_irfft fft_irfft2 fft_irfftn _fft_c2r", |c| transform(c, Form::Half, true)).complex(),
    one("_fft_c2c", |c| transform(c, Form::Full, !c.flag("forward")?)).complex(),
    one("_fft_r2c", |c| {
        transform(c, if c.flag("onesided")? { Form::Half } else { Form::Full }, false)
    })
    .complex(),
    one("stft", stft).complex(),
    one("fft_fftshift", |c| shift(c, |half| half)),
    one("fft_ifftshift", |c| shift(c, |half| -half)),
    one("hann_window", |c| cosine_window(c, 0.5, 0.5)),
    one("hamming_window", |c| cosine_window(c, c.or("alpha", 0.54)?, c.or("beta", 0.46)?)),
];

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Full,
    /// The signal is real, and its spectrum has only the first half of the last axis.
    Half,
}

/// ONNX Runtime's f32 transform is off by nearly 1e-3 at some lengths, so this one runs in f64.
fn signal<'a>(c: &Call<'a>) -> One<'a> {
    parts(c, 0).map(|(real, imaginary)| pack(real, imaginary).cast(DType::F64))
}

/// The axes that are transformed, each with the length of the signal if that is given.
fn extents<'a>(c: &Call<'a>, rank: i64) -> Lowered<Vec<(i64, Option<Val<'a>>)>> {
    let lengths: Vec<Val> = c.or("s", c.or("n", Vec::new())?)?;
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
    let length =
        |index: usize| lengths.get(index).copied().filter(|length| length.fixed() != Some(-1));
    Ok(axes
        .iter()
        .enumerate()
        .map(|(index, axis)| (axis.rem_euclid(rank), length(index)))
        .collect())
}

fn transform<'a>(c: &Call<'a>, form: Form, inverse: bool) -> One<'a> {
    let mut x = signal(c)?;
    let extents = extents(c, x.rank() - 1)?;
    let mut lengths = Vec::new();
    for (index, &(axis, length)) in extents.iter().enumerate() {
        let halved = form == Form::Half && index + 1 == extents.len();
        let length = if halved && inverse {
            let length =
                c.opt("last_dim_size")?.or(length).unwrap_or_else(|| (x.size(axis) - 1) * 2);
            x = mirrored(x.fitted(axis, length / 2 + 1), axis, length);
            length
        } else {
            x = length.map_or(x, |length| x.fitted(axis, length));
            x.size(axis)
        };
        x = dft(x, axis, inverse, halved && !inverse);
        lengths.push(length);
    }
    let x = if form == Form::Half && inverse { x.select(-1, 0) } else { x };
    // The power of the length that PyTorch divides by. An inverse DFT has divided by it once.
    let power = match (c.opt::<f64>("normalization")?, c.or("norm", "backward")?) {
        (Some(halves), _) => halves / 2.0,
        (_, "ortho") => 0.5,
        (_, norm) => f64::from(inverse == (norm == "backward")),
    };
    let exponent = f64::from(inverse) - power;
    Ok(if exponent == 0.0 {
        x
    } else {
        x * c.builder.product(&lengths).cast(DType::F64).pow(exponent)
    })
}

fn dft(x: Val<'_>, axis: i64, inverse: bool, halved: bool) -> Val<'_> {
    // Older opsets cannot transform the first axis.
    let spectrum =
        op!(DFT(x.unsqueeze(0), None, axis + 1; inverse = i64::from(inverse))).squeeze(0);
    if halved { spectrum.slice(axis, x.builder.int(0), x.size(axis) / 2 + 1) } else { spectrum }
}

/// The whole spectrum of a real signal, from its first half.
fn mirrored<'a>(half: Val<'a>, axis: i64, length: Val<'a>) -> Val<'a> {
    let rest = half.gather(axis, op!(Range(length - half.size(axis), 0, -1)));
    half.builder.concat([half, pack(rest.select(-1, 0), -rest.select(-1, 1))], axis)
}

/// `torch.stft` has padded the signal already, if it centres the frames.
fn stft<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore("return_complex");
    ensure(!c.flag("center")? && !c.flag("align_to_window")?, "it centres or aligns its frames")?;
    ensure(c.arg("window").is_none_or(|window| !window.is_complex()), "its window is complex")?;
    let (x, size) = (signal(c)?, c.get::<i64>("n_fft")?);
    let (hop, width, time) =
        (c.or("hop_length", size / 4)?, c.or("win_length", size)?, x.rank() - 2);
    let window = c.or("window", x.like(1.0).fill(&[c.builder.int(width)]))?.cast(DType::F64);
    let margin = (size - width) / 2;
    let window = op!(Pad(window, vec![margin, size - width - margin]));
    let frames =
        x.gather(time, windows((x.size(time) - size) / hop + 1, hop, c.builder.int(size), 1));
    let halved = c.or("onesided", c.arg(0).is_some_and(|x| !x.is_complex()))?;
    let spectra = dft(frames * window.unsqueeze(1), time + 1, false, halved);
    let factor = if c.flag("normalized")? { (size as f64).powf(-0.5) } else { 1.0 };
    Ok(spectra.scaled(factor).permute((0..time).chain([time + 1, time, time + 2])))
}

fn shift<'a>(c: &Call<'a>, direction: fn(Val<'a>) -> Val<'a>) -> One<'a> {
    let x = c.val(0)?;
    let axes = if c.has("dim") { c.axes("dim")? } else { (0..x.rank()).collect() };
    Ok(axes.into_iter().fold(x, |x, axis| rolled(x, (direction(x.size(axis) / 2), axis))))
}

fn cosine_window<'a>(c: &Call<'a>, mean: f64, amplitude: f64) -> One<'a> {
    let (length, periodic) = (c.val(0)?, c.or("periodic", true)?);
    let period = (length - i64::from(!periodic)).cast(DType::F32);
    let wave = (length.range().cast(DType::F32) * TAU / period).apply("Cos") * -amplitude + mean;
    Ok(length.equal(1).choose(1, wave))
}
