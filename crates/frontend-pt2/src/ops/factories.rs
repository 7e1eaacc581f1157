//! Operators that make or overwrite whole tensors.

use graphlathe_ir::{DType, Op, op};

use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::{Call, Lowered, ensure};

pub const RULES: &[Rule] = &[
    // What `empty` holds is undefined, so zeros will do.
    one(
        "zeros new_zeros zeros_like zero empty new_empty empty_like empty_strided \
        new_empty_strided empty_permuted",
        |c| Ok(c.scalar(0.0).fill(&sizes(c)?)),
    ),
    one("ones new_ones ones_like", |c| Ok(c.scalar(1.0).fill(&sizes(c)?))),
    one("full new_full full_like", |c| Ok(c.typed("fill_value")?.fill(&sizes(c)?))),
    one("fill", |c| Ok(c.typed("value")?.fill(&sizes(c)?))),
    one("copy", |c| Ok(c.typed("src")?.expand(&sizes(c)?))),
    one("scalar_tensor", |c| c.typed(0)),
    one("arange", arange),
    one("linspace", linspace),
    one("eye", |c| {
        let rows = c.val("n")?;
        Ok(rows.range().unsqueeze(1).equal(c.or("m", rows)?.range()))
    }),
    one("one_hot", one_hot),
    one("tril_indices", |c| triangle_indices(c, Op::LessOrEqual)),
    one("triu_indices", |c| triangle_indices(c, Op::GreaterOrEqual)),
    one("rand rand_like", |c| Ok(uniform(c, &sizes(c)?))).older_opset(),
    one("randn randn_like", |c| Ok(noise_type(c).fill(&sizes(c)?).apply(Op::RandomNormalLike)))
        .older_opset(),
    one("randint randint_like", randint).older_opset(),
    one("randperm", randperm).older_opset(),
];

/// The argument `size`, or else the shape of the first argument.
fn sizes<'a>(c: &Call<'a>) -> Lowered<Vec<Val<'a>>> {
    c.ignore(&["self", "stride", "physical_layout"]);
    if c.has("size") { c.vals("size") } else { Ok(c.val(0)?.sizes()) }
}

fn arange<'a>(c: &Call<'a>) -> One<'a> {
    let bounds = [c.or("start", c.builder.int(0))?, c.val("end")?, c.or("step", c.builder.int(1))?];
    let [start, end, step] = bounds;
    if bounds.iter().all(|bound| bound.dtype() == DType::I64) {
        return Ok(op!(c.builder, Range(start, end, step)));
    }
    let is_whole = |bound: Val<'a>| {
        !bound.dtype().is_float() || bound.item().is_some_and(|n| n.fract() == 0.0)
    };
    ensure(
        c.dtype().is_float() || (is_whole(start) && is_whole(step)),
        "it makes integers from a fractional start or step, which PyTorch's own kernels \
        disagree on",
    )?;
    // Range would add the step again and again, and accumulate its rounding error.
    let [start, end, step] = bounds.map(|bound| bound.cast(DType::F64));
    let count = match c.dims().first().and_then(|count| count.fixed()) {
        Some(count) => c.builder.int(count),
        None => ((end - start) / step).apply(Op::Ceil).cast(DType::I64),
    };
    Ok(count.range().cast(DType::F64) * step + start)
}

fn linspace<'a>(c: &Call<'a>) -> One<'a> {
    // For integers, PyTorch truncates the ends first.
    let end_dtype = if c.dtype().is_float() { DType::F64 } else { c.dtype() };
    let [start, end] =
        [c.val("start")?, c.val("end")?].map(|bound| bound.cast(end_dtype).cast(DType::F64));
    let steps = c.val("steps")?;
    let gaps = (steps - 1).max(1).folded().cast(DType::F64);
    Ok(steps.range().cast(DType::F64) * (end - start) / gaps + start)
}

fn one_hot<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.typed(0)?;
    let classes = c.or("num_classes", c.builder.int(-1))?;
    let classes = match classes.fixed() {
        Some(-1) => x.flat().reduce(Op::ReduceMax, &[0], false) + 1,
        _ => classes,
    };
    Ok(x.unsqueeze(-1).equal(classes.range()))
}

fn triangle_indices<'a>(c: &Call<'a>, comparison: Op) -> One<'a> {
    let distances = c.val("col")?.range() - c.val("row")?.range().unsqueeze(1);
    Ok(distances.combine(comparison, c.or("offset", c.builder.int(0))?).apply(Op::NonZero))
}

/// A scalar of the type in which random numbers are drawn.
fn noise_type<'a>(c: &Call<'a>) -> Val<'a> {
    c.builder.scalar(if c.dtype() == DType::F32 { DType::F32 } else { DType::F64 }, 0.0)
}

fn uniform<'a>(c: &Call<'a>, sizes: &[Val<'a>]) -> Val<'a> {
    noise_type(c).fill(sizes).apply(Op::RandomUniformLike)
}

fn randint<'a>(c: &Call<'a>) -> One<'a> {
    let noise = uniform(c, &sizes(c)?);
    let [low, high] =
        [c.or("low", c.builder.int(0))?, c.val("high")?].map(|x| x.cast(noise.dtype()));
    Ok((noise * (high - low)).apply(Op::Floor) + low)
}

/// The order that sorts random numbers.
fn randperm<'a>(c: &Call<'a>) -> One<'a> {
    let count = c.val("n")?;
    let operands = vec![uniform(c, &[count]).into(), c.builder.vector(&[count]).into()];
    Ok(c.builder.emit_results(Op::TopK, operands, Vec::new(), 2)[1])
}
