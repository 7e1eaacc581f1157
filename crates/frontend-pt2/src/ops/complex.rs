//! Complex tensors. ONNX has no arithmetic on them, so each is a real tensor with a last axis of
//! two, and most operators on one are the real operator on its parts.

use graphlathe_ir::{DType, Op};
use itertools::Itertools;

use super::rule::Inverse::{Reshape, Scatter};
use super::rule::{Aliasing, Many, One, Rule, one};
use super::special::{atan2, hypot};
use crate::build::Val;
use crate::call::{Arg, Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    one("view_as_complex view_as_real", |c| c.val(0)).view(Reshape).complex(),
    one("real", |c| Ok(parts(c, 0)?.real)).view(Scatter).complex(),
    one("imag", |c| Ok(parts(c, 0)?.imaginary)).view(Scatter).complex(),
    one("conj_physical _conj_physical", conjugate).complex(),
    one("conj _conj", conjugate).aliasing(Aliasing::Untracked).complex(),
    one("complex", |c| Ok(pack(c.val(0)?, c.val(1)?))).complex(),
    one("polar", |c| Ok(polar(c.val(0)?, c.val(1)?))).complex(),
    one("angle", |c| typed_parts(c, 0).map(|z| atan2(z.imaginary, z.real))).complex(),
];

/// Besides the views, these act on each part by itself.
const LINEAR: &[&str] = &[
    "add",
    "sub",
    "rsub",
    "neg",
    "sum",
    "mean",
    "cumsum",
    "clone",
    "_to_copy",
    "cat",
    "stack",
    "repeat",
    "flip",
    "roll",
    "pad",
    "constant_pad_nd",
    "index",
    "index_select",
    "gather",
    "index_put",
    "where",
    "masked_fill",
    "copy",
    "slice_scatter",
    "select_scatter",
    "zeros",
    "zeros_like",
    "new_zeros",
    "zero",
    "empty",
    "full",
    "full_like",
    "fill",
    "scalar_tensor",
    "fft_fftshift",
    "fft_ifftshift",
    "sym_size",
    "sym_numel",
    "_assert_tensor_metadata",
];
/// These are linear in each of two operands.
const BILINEAR: &[&str] = &["mul", "matmul", "mm", "bmm", "outer", "einsum"];
/// Tensor arguments with these names select elements, and are not split into parts.
const SELECTORS: &[&str] = &["condition", "mask", "index", "indices", "start"];
/// Number arguments with these names are split into parts, as tensors are.
const NUMBERS: &[&str] = &["self", "other", "value", "fill_value", "s"];

const UNSUPPORTED: &str = "it is not supported for complex numbers";

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Real,
    Imaginary,
}

/// The two parts of a complex tensor or number.
pub struct Parts<'a> {
    pub real: Val<'a>,
    pub imaginary: Val<'a>,
}

/// Applies a rule that is written for real numbers.
pub fn apply<'a>(rule: &Rule, c: &Call<'a>) -> Many<'a> {
    match c.name {
        "abs" => parts(c, 0).map(|z| vec![hypot(z.real, z.imaginary)]),
        "exp" => parts(c, 0).map(|z| vec![polar(z.real.apply(Op::Exp), z.imaginary)]),
        "div" => Ok(vec![divide(c)?]),
        name if BILINEAR.contains(&name) => bilinear(rule, c),
        name if LINEAR.contains(&name) => linear(rule, c),
        _ if matches!(rule.aliasing, Aliasing::None) => Err(UNSUPPORTED.into()),
        _ => linear(rule, c),
    }
}

/// A complex tensor from its parts, which are broadcast to one shape.
pub fn pack<'a>(real: Val<'a>, imaginary: Val<'a>) -> Val<'a> {
    let real = real.expand(&imaginary.sizes());
    real.builder.stack([real, imaginary.expand(&real.sizes())], -1)
}

fn polar<'a>(length: Val<'a>, angle: Val<'a>) -> Val<'a> {
    pack(length * angle.apply(Op::Cos), length * angle.apply(Op::Sin))
}

/// One part of a tensor or number, which may be real.
fn part_of<'a>(arg: &Arg<'a>, part: Part) -> Arg<'a> {
    match *arg {
        Arg::Tensor(value, meta) if meta.is_complex() => {
            Arg::Tensor(value.select(-1, part as i64), meta)
        }
        Arg::Complex(parts) => Arg::Float(parts[part as usize]),
        _ if part == Part::Real => arg.clone(),
        Arg::Tensor(value, meta) => Arg::Tensor(value.like(0.0).fill(&value.sizes()), meta),
        _ => Arg::Int(0),
    }
}

/// Both parts of an argument, which may be real.
pub fn parts<'a>(c: &Call<'a>, position: usize) -> Lowered<Parts<'a>> {
    let read = |part| {
        let value = c.arg(position).and_then(|arg| part_of(arg, part).read(c.builder));
        value.ok_or("it lacks an operand")
    };
    Ok(Parts { real: read(Part::Real)?, imaginary: read(Part::Imaginary)? })
}

/// [`parts`], in the type of the result.
fn typed_parts<'a>(c: &Call<'a>, position: usize) -> Lowered<Parts<'a>> {
    let Parts { real, imaginary } = parts(c, position)?;
    Ok(Parts { real: real.cast(c.dtype()), imaginary: imaginary.cast(c.dtype()) })
}

fn conjugate<'a>(c: &Call<'a>) -> One<'a> {
    if !c.is_complex() {
        return c.val(0);
    }
    let z = parts(c, 0)?;
    Ok(pack(z.real, -z.imaginary))
}

/// `(a + bi) / (c + di)`
fn divide<'a>(call: &Call<'a>) -> One<'a> {
    let Parts { real: a, imaginary: b } = typed_parts(call, 0)?;
    let Parts { real: c, imaginary: d } = typed_parts(call, 1)?;
    // The divisor is scaled to about 1, where its square neither overflows nor vanishes.
    let scale = c.apply(Op::Abs).max(d.apply(Op::Abs));
    let c = c / scale;
    let d = d / scale;
    let square = c * c + d * d;
    Ok(pack((a * c + b * d) / square / scale, (b * c - a * d) / square / scale))
}

/// The tensors and numbers that the operator computes on, with lists flattened.
fn operands<'a, 'b>(c: &'b mut Call<'a>) -> Vec<&'b mut Arg<'a>> {
    let mut operands = Vec::new();
    for arg in &mut c.args {
        if SELECTORS.contains(&arg.name) {
            continue;
        }
        let takes_numbers = NUMBERS.contains(&arg.name);
        let items = match &mut arg.value {
            Arg::List(items) => &mut items[..],
            only => std::slice::from_mut(only),
        };
        operands.extend(items.iter_mut().filter(|item| match item {
            Arg::Tensor(..) => true,
            Arg::None => false,
            _ => takes_numbers,
        }));
    }
    operands
}

/// The rule's results on one part of each operand. `pick` chooses it by the operand's position.
fn on_parts<'a>(rule: &Rule, c: &Call<'a>, pick: impl Fn(usize) -> Part) -> Many<'a> {
    let mut real_call = c.clone();
    for (position, operand) in operands(&mut real_call).into_iter().enumerate() {
        *operand = part_of(operand, pick(position));
    }
    for output in real_call.outputs.iter_mut().filter(|output| output.is_complex()) {
        let without_parts = output.ty.leaf_dims().split_last().map(|(_, dims)| dims.into());
        output.ty = output.ty.with_shape(without_parts);
    }
    let results = rule.apply_as_written(&real_call)?;
    for (own, copy) in c.args.iter().zip(&real_call.args) {
        own.is_read.set(copy.is_read.get());
    }
    Ok(results)
}

fn linear<'a>(rule: &Rule, c: &Call<'a>) -> Many<'a> {
    ensure(c.dtype() != DType::Bool, UNSUPPORTED)?;
    let real = on_parts(rule, c, |_| Part::Real)?;
    if !c.outputs.iter().any(|output| output.is_complex()) {
        return Ok(real);
    }
    let imaginary = on_parts(rule, c, |_| Part::Imaginary)?;
    Ok(real.into_iter().zip(imaginary).map(|(a, b)| pack(a, b)).collect())
}

/// `(a + bi)(c + di) = (ac - bd) + (bc + ad)i`, without the terms that a real operand makes 0.
fn bilinear<'a>(rule: &Rule, c: &Call<'a>) -> Many<'a> {
    use Part::{Imaginary, Real};
    let is_complex = operands(&mut c.clone()).iter().map(|arg| arg.is_complex()).collect_vec();
    let [first_is_complex, second_is_complex] = is_complex[..] else {
        return Err("it has complex operands, and not two of them".into());
    };
    let product = |parts: [Part; 2]| -> One<'a> { Ok(on_parts(rule, c, |index| parts[index])?[0]) };
    let mut real = product([Real, Real])?;
    let mut imaginary =
        product(if first_is_complex { [Imaginary, Real] } else { [Real, Imaginary] })?;
    if first_is_complex && second_is_complex {
        real = real - product([Imaginary, Imaginary])?;
        imaginary = imaginary + product([Real, Imaginary])?;
    }
    Ok(vec![pack(real, imaginary)])
}
