//! Matrix products and distances.

use graphlathe_ir::{DType, Op, op};
use itertools::Itertools;

use super::arithmetic::times;
use super::reductions::vector_norm;
use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::{Call, Lowered};

pub const RULES: &[Rule] = &[
    one("matmul linalg_matmul mm bmm mv dot vdot", |c| Ok(c.typed(0)?.matmul(c.typed(1)?))),
    one("linear", |c| Ok(linear(c.typed(0)?, c.typed(1)?, c.opt_typed("bias")?))),
    one("addmm addmv baddbmm", add_product),
    one("outer ger", |c| Ok(c.typed(0)?.unsqueeze(1) * c.typed(1)?)),
    one("tensordot", tensor_dot),
    one("pairwise_distance", |c| {
        let difference = c.typed(0)? - c.typed(1)? + c.or("eps", 1e-6)?;
        Ok(vector_norm(difference, c.or("p", 2.0)?, &[-1], c.flag("keepdim")?))
    }),
    one("_grouped_mm transformers.grouped_mm_fallback", grouped_product),
    one("bilinear", bilinear),
    one("linalg_cross", cross),
    one("cosine_similarity", cosine_similarity),
    one("cdist _cdist_forward", |c| {
        c.ignore(&["compute_mode"]);
        Ok(distances(c.typed(0)?, c.typed(1)?, c.or("p", 2.0)?))
    }),
    one("pdist _pdist_forward", pdist),
];

/// `x` times the transpose of `weight`, plus `bias`.
pub fn linear<'a>(x: Val<'a>, weight: Val<'a>, bias: Option<Val<'a>>) -> Val<'a> {
    if x.rank() == 2 && weight.rank() == 2 && x.dtype().is_float() {
        return op!(x.builder, Gemm(x, weight, bias.map(Val::id); transB = 1));
    }
    x.matmul(weight.transposed()).plus(bias)
}

fn add_product<'a>(c: &Call<'a>) -> One<'a> {
    let a = c.typed(1)?;
    let b = c.typed(2)?;
    let beta_is_zero = c.opt::<Val>("beta")?.is_some_and(|beta| beta.item() == Some(0.0));
    let term = times(c, c.typed(0)?, "beta")?;
    // With a factor of 0 the term is ignored, even where it is NaN.
    let term = if beta_is_zero { None } else { Some(term) };
    if c.name == "addmm" && c.dtype().is_float() && c.or("alpha", 1.0) == Ok(1.0) {
        return Ok(op!(c.builder, Gemm(a, b, term.map(Val::id))));
    }
    Ok(times(c, a.matmul(b), "alpha")?.plus(term))
}

/// An operand of `tensordot` as a matrix, in which each row holds the elements that are summed.
struct Flattened<'a> {
    matrix: Val<'a>,
    /// The sizes of the axes that number the rows.
    kept_sizes: Vec<Val<'a>>,
}

impl<'a> Flattened<'a> {
    fn of(c: &Call<'a>, position: usize) -> Lowered<Flattened<'a>> {
        let x = c.typed(position)?;
        let summed: Vec<i64> = c.get(position + 2)?;
        let summed: Vec<_> = summed.into_iter().map(|axis| x.axis(axis)).try_collect()?;
        let kept = (0..x.rank()).filter(|axis| !summed.contains(axis)).collect_vec();
        let sides = [&kept, &summed].map(|axes| c.builder.product(&x.sizes_of(axes.clone())));
        let matrix = x.permute([&kept[..], &summed].concat()).reshape(&sides);
        Ok(Flattened { matrix, kept_sizes: x.sizes_of(kept) })
    }
}

fn tensor_dot<'a>(c: &Call<'a>) -> One<'a> {
    let a = Flattened::of(c, 0)?;
    let b = Flattened::of(c, 1)?;
    Ok(a.matrix.matmul(b.matrix.transposed()).reshape(&[a.kept_sizes, b.kept_sizes].concat()))
}

/// Each run of rows times a matrix of its own, as in a mixture of experts. Rows left over are 0.
fn grouped_product<'a>(c: &Call<'a>) -> One<'a> {
    const MAX_GROUPS: i64 = 4096;
    let rows = c.typed(0)?;
    let matrices = c.typed(1)?;
    let ends = c.val("offs")?.cast(DType::I64);
    let group_count = match matrices.dim(0).fixed() {
        Some(count) if count <= MAX_GROUPS && rows.rank() == 2 && matrices.rank() == 3 => count,
        _ => return Err("it does not multiply rows by a fixed stack of matrices".into()),
    };
    let mut products = Vec::new();
    let mut start = c.builder.int(0);
    for group in 0..group_count {
        let end = ends.select(0, group);
        products.push(rows.slice(0, start, end).matmul(matrices.select(0, group)));
        start = end;
    }
    let products = c.builder.concat(products, 0);
    let sizes = [rows.size(0), matrices.size(2)];
    let padded = products.pad_or_crop(0, sizes[0]);
    Ok(op!(c.builder, Reshape(padded, c.builder.vector(&sizes); allowzero = 1)))
}

fn bilinear<'a>(c: &Call<'a>) -> One<'a> {
    let a = c.typed(0)?;
    let b = c.typed(1)?;
    let weight = c.typed(2)?;
    let pairs = (a.unsqueeze(-1) * b.unsqueeze(-2)).merge(a.rank() - 1, a.rank());
    Ok(linear(pairs, weight.merge(1, 2), c.opt_typed("bias")?))
}

fn cross<'a>(c: &Call<'a>) -> One<'a> {
    let a = c.typed(0)?;
    let b = c.typed(1)?;
    let axis = c.axis(-1)?;
    let next = |x: Val<'a>| op!(x.builder, Gather(x, vec![1, 2, 0]; axis = axis));
    Ok(next(a * next(b) - next(a) * b))
}

fn cosine_similarity<'a>(c: &Call<'a>) -> One<'a> {
    let a = c.typed(0)?.widened();
    let b = c.typed(1)?.widened();
    let eps = c.or("eps", 1e-8)?;
    let both = a * b;
    let axis = [both.axis(c.or("dim", 1)?)?];
    let unit = |x: Val<'a>| {
        let x = x.expand(&both.sizes());
        x / vector_norm(x, 2.0, &axis, true).max(eps)
    };
    Ok((unit(a) * unit(b)).reduce(Op::ReduceSum, &axis, false))
}

/// Between each row of `a` and each row of `b`.
fn distances<'a>(a: Val<'a>, b: Val<'a>, order: f64) -> Val<'a> {
    vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, &[-1], false)
}

fn pdist<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let rows = x.size(0).range();
    let above_diagonal = rows.unsqueeze(1).less(rows).flat();
    Ok(op!(c.builder, Compress(distances(x, x, c.or("p", 2.0)?).flat(), above_diagonal; axis = 0)))
}
