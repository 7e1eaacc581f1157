//! Complex tensors. ONNX has no arithmetic on them, so each is a real tensor with a last axis of
//! two, and most operators on one are the real operator on its parts.

use graphlathe_ir::DType;
use itertools::Itertools;

use super::Inverse::{Reshape, Scatter};
use super::arithmetic::{atan2, hypot};
use super::{Many, One, Rule, Sharing, one};
use crate::build::Val;
use crate::call::{Arg, Call, Lowered, ensure, is_among};

pub const RULES: &[Rule] = &[
    one("view_as_complex view_as_real", |c| c.val(0)).view(Reshape).complex(),
    one("real", |c| Ok(parts(c, 0)?.0)).view(Scatter).complex(),
    one("imag", |c| Ok(parts(c, 0)?.1)).view(Scatter).complex(),
    one("conj_physical _conj_physical", conjugate).complex(),
    one("conj _conj", conjugate).sharing(Sharing::Untracked).complex(),
    one("complex", |c| Ok(pack(c.val(0)?, c.val(1)?))).complex(),
    one("polar", |c| Ok(polar(c.val(0)?, c.val(1)?))).complex(),
    one("angle", |c| typed_parts(c, 0).map(|(real, imaginary)| atan2(imaginary, real))).complex(),
];

/// Besides the views, these act on each part by itself.
const LINEAR: &str = "add sub rsub neg sum mean cumsum clone  _to_copy cat stack \
    repeat flip roll pad constant_pad_nd index index_select gather index_put where masked_fill \
    copy slice_scatter select_scatter zeros zeros_like new_zeros zero empty full full_like fill \
    scalar_tensor fft_fftshift fft_ifftshift sym_size sym_numel _assert_tensor_metadata";
/// These are linear in each of two operands.
const BILINEAR: &str = "mul matmul mm bmm outer einsum";
/// Tensors with these names are no operands.
const SELECTORS: &str = "condition mask index indices start";
/// Numbers with these names are operands.
const NUMBERS: &str = "self other value fill_value s";

/// Applies a rule that is written for real numbers.
pub fn apply<'a>(rule: &Rule, c: &Call<'a>) -> Many<'a> {
    match c.name {
        "abs" => parts(c, 0).map(|(a, b)| vec![hypot(a, b)]),
        "exp" => parts(c, 0).map(|(a, b)| vec![polar(a.apply("Exp"), b)]),
        "div" => Ok(vec![divide(c)?]),
        name if is_among(BILINEAR, name) => bilinear(rule, c),
        name if is_among(LINEAR, name) => linear(rule, c),
        _ if matches!(rule.sharing, Sharing::Fresh) => {
            Err("it is not supported for complex numbers".into())
        }
        _ => linear(rule, c),
    }
}

pub fn pack<'a>(real: Val<'a>, imaginary: Val<'a>) -> Val<'a> {
    let real = real.expand(&imaginary.sizes());
    real.builder.stack([real, imaginary.expand(&real.sizes())], -1)
}

fn polar<'a>(length: Val<'a>, angle: Val<'a>) -> Val<'a> {
    pack(length * angle.apply("Cos"), length * angle.apply("Sin"))
}

/// The real or the imaginary part of a tensor or number.
fn part<'a>(arg: &Arg<'a>, imaginary: bool) -> Arg<'a> {
    match *arg {
        Arg::Tensor(value, meta) if meta.is_complex() => {
            Arg::Tensor(value.select(-1, imaginary.into()), meta)
        }
        Arg::Complex(parts) => Arg::Float(parts[usize::from(imaginary)]),
        _ if !imaginary => arg.clone(),
        Arg::Tensor(value, meta) => Arg::Tensor(value.like(0.0).fill(&value.sizes()), meta),
        _ => Arg::Int(0),
    }
}

/// Both parts of an argument, which may be real.
pub fn parts<'a>(c: &Call<'a>, position: usize) -> Lowered<(Val<'a>, Val<'a>)> {
    let read = |imaginary| part(c.arg(position)?, imaginary).read(c.builder);
    Ok(read(false).zip(read(true)).ok_or("it lacks an operand")?)
}

fn typed_parts<'a>(c: &Call<'a>, position: usize) -> Lowered<(Val<'a>, Val<'a>)> {
    parts(c, position).map(|(real, imaginary)| (real.cast(c.dtype()), imaginary.cast(c.dtype())))
}

fn conjugate<'a>(c: &Call<'a>) -> One<'a> {
    if c.is_complex() {
        parts(c, 0).map(|(real, imaginary)| pack(real, -imaginary))
    } else {
        c.val(0)
    }
}

fn divide<'a>(call: &Call<'a>) -> One<'a> {
    let ((a, b), (c, d)) = (typed_parts(call, 0)?, typed_parts(call, 1)?);
    // The divisor is scaled to about 1, where its square neither overflows nor vanishes.
    let scale = c.apply("Abs").max(d.apply("Abs"));
    let (c, d) = (c / scale, d / scale);
    let square = c * c + d * d;
    Ok(pack((a * c + b * d) / square / scale, (b * c - a * d) / square / scale))
}

fn operands<'a, 'b>(c: &'b mut Call<'a>) -> impl Iterator<Item = &'b mut Arg<'a>> {
    c.args.iter_mut().filter(|(name, ..)| !is_among(SELECTORS, name)).flat_map(|(name, arg, _)| {
        let counts = is_among(NUMBERS, name);
        let items = match arg {
            Arg::List(items) => &mut items[..],
            only => std::slice::from_mut(only),
        };
        items.iter_mut().filter(move |item| match item {
            Arg::Tensor(..) => true,
            Arg::None => false,
            _ => counts,
        })
    })
}

/// The rule's results on one part of each operand, which `imaginary` picks by position.
fn on_parts<'a>(rule: &Rule, c: &Call<'a>, imaginary: impl Fn(usize) -> bool) -> Many<'a> {
    let mut real = c.clone();
    operands(&mut real).enumerate().for_each(|(index, arg)| *arg = part(arg, imaginary(index)));
    for output in real.outputs.iter_mut().filter(|output| output.is_complex()) {
        output.ty =
            output.ty.with_shape(output.ty.leaf_dims().split_last().map(|(_, dims)| dims.into()));
    }
    let results = rule.apply_as_written(&real)?;
    c.args.iter().zip(&real.args).for_each(|(own, copy)| own.2.set(copy.2.get()));
    Ok(results)
}

fn linear<'a>(rule: &Rule, c: &Call<'a>) -> Many<'a> {
    ensure(c.dtype() != DType::Bool, "it is not supported for complex numbers")?;
    let real = on_parts(rule, c, |_| false)?;
    if !c.outputs.iter().any(|output| output.is_complex()) {
        return Ok(real);
    }
    Ok(real.into_iter().zip(on_parts(rule, c, |_| true)?).map(|(a, b)| pack(a, b)).collect())
}

fn bilinear<'a>(rule: &Rule, c: &Call<'a>) -> Many<'a> {
    let kinds = operands(&mut c.clone()).map(|operand| operand.is_complex()).collect_tuple();
    let (first, second) = kinds.ok_or("it has complex operands, and not two of them")?;
    let product =
        |picked: [bool; 2]| on_parts(rule, c, |index| picked[index]).map(|results| results[0]);
    let (real, imaginary) = (product([false, false])?, product([first, !first])?);
    Ok(vec![match first && second {
        true => pack(real - product([true, true])?, imaginary + product([false, true])?),
        false => pack(real, imaginary),
    }])
}
