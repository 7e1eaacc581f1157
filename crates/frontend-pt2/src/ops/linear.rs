//! Matrix products and distances.

use graphlathe_ir::{DType, attrs};
use itertools::{Itertools, izip};

use super::arithmetic::times;
use super::integers::sum;
use super::reductions::vector_norm;
use super::{One, Rule, one};
use crate::build::{Operand, Val, op};
use crate::call::{Call, Lowered};

pub const RULES: &[Rule] = &[
    one("matmul linalg_matmul mm bmm mv dot vdot", |c| Ok(op!(MatMul(c.typed(0)?, c.typed(1)?)))),
    one("linear", |c| Ok(linear(c.typed(0)?, c.typed(1)?, c.opt_typed("bias")?))),
    one("addmm addmv baddbmm", add_product),
    one("outer ger", |c| Ok(c.typed(0)?.unsqueeze(1) * c.typed(1)?)),
    one("einsum", einsum),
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
        c.ignore("compute_mode");
        Ok(distances(c.typed(0)?, c.typed(1)?, c.or("p", 2.0)?))
    }),
    one("pdist _pdist_forward", pdist),
];

/// `x` times the transpose of `weight`, plus `bias`.
pub fn linear<'a>(x: Val<'a>, weight: Val<'a>, bias: Option<Val<'a>>) -> Val<'a> {
    if x.rank() == 2 && weight.rank() == 2 && x.dtype().is_float() {
        return op!(Gemm(x, weight, bias; transB = 1));
    }
    op!(MatMul(x, weight.transposed())).plus(bias)
}

fn add_product<'a>(c: &Call<'a>) -> One<'a> {
    let (a, b) = (c.typed(1)?, c.typed(2)?);
    // With a factor of 0 the term is ignored, even where it is NaN.
    let ignored = c.opt::<Val>("beta")?.is_some_and(|beta| beta.item() == Some(0.0));
    let term = Some(times(c, c.typed(0)?, "beta")?).filter(|_| !ignored);
    if c.name == "addmm" && c.dtype().is_float() && c.or("alpha", 1.0) == Ok(1.0) {
        return Ok(op!(Gemm(a, b, term)));
    }
    Ok(times(c, op!(MatMul(a, b)), "alpha")?.plus(term))
}

/// ONNX wants every ellipsis to be as long as the others and to reach the result, and ONNX Runtime
/// takes capitals only where the result is spelled out.
fn einsum<'a>(c: &Call<'a>) -> One<'a> {
    c.ignore("path");
    let equation = c.get::<&str>(0)?.replace(' ', "");
    let (terms, result) = match equation.split_once("->") {
        Some((terms, result)) => (terms, result.to_string()),
        None => (&*equation, implied_result(&equation)),
    };
    let operands = c.vals(1)?;
    let hidden = |(term, x): (&str, &Val<'a>)| {
        term.contains("...").then(|| x.rank() + 3 - term.len() as i64)
    };
    let hidden = terms.split(',').zip(&operands).map(hidden).collect_vec();
    let longest = hidden.iter().flatten().copied().max();
    let aligned = |(term, &x, own): (&str, &Val<'a>, Option<i64>)| {
        let missing = longest.zip(own).map_or(0, |(longest, own)| longest - own);
        let axis = term.find("...").unwrap_or(0) as i64;
        Operand::from((0..missing).fold(x.cast(c.dtype()), |x, _| x.unsqueeze(axis)))
    };
    let operands = izip!(terms.split(','), &operands, hidden).map(aligned).collect();
    // These axes are summed afterwards. ONNX Runtime's own sum of integers is not exact.
    let ellipsis = if result.contains("...") { None } else { longest };
    let mut letters = String::new();
    if c.dtype().is_integer() {
        let is_lone =
            |&letter: &char| terms.split(',').filter(|term| term.contains(letter)).count() == 1;
        let labels = terms.chars().filter(char::is_ascii_alphabetic).unique();
        letters.extend(labels.filter(is_lone).filter(|&letter| !result.contains(letter)));
    }
    let equation =
        format!("{terms}->{letters}{}{result}", if ellipsis.is_some() { "..." } else { "" });
    let product = c.builder.emit("Einsum", operands, attrs![equation = equation.as_str()], 1)[0];
    Ok(sum(product, &(0..letters.len() as i64 + ellipsis.unwrap_or(0)).collect_vec(), false))
}

/// The ellipsis, and then the letters that occur once, in order.
fn implied_result(terms: &str) -> String {
    let counts = terms.chars().filter(char::is_ascii_alphabetic).counts();
    let single = counts.into_iter().filter(|&(_, count)| count == 1).map(|(letter, _)| letter);
    let ellipsis = if terms.contains("...") { "..." } else { "" };
    ellipsis.chars().chain(single.sorted()).collect()
}

fn tensor_dot<'a>(c: &Call<'a>) -> One<'a> {
    // Each operand as a matrix with the summed axes last, and the sizes of its other axes.
    let matrix = |position: usize| -> Lowered<(Val<'a>, Vec<Val<'a>>)> {
        let x = c.typed(position)?;
        let summed: Vec<_> =
            c.get::<Vec<i64>>(position + 2)?.into_iter().map(|axis| x.axis(axis)).try_collect()?;
        let kept = (0..x.rank()).filter(|axis| !summed.contains(axis)).collect_vec();
        let sides = [&kept, &summed].map(|axes| c.builder.product(&x.sizes_of(axes.clone())));
        Ok((x.permute([&kept[..], &summed].concat()).reshape(&sides), x.sizes_of(kept)))
    };
    let ((a, rows), (b, columns)) = (matrix(0)?, matrix(1)?);
    Ok(op!(MatMul(a, b.transposed())).reshape(&[rows, columns].concat()))
}

/// Whether an einsum has one operand, of which it may then return a view.
pub fn is_rearrangement(c: &Call<'_>) -> bool {
    c.vals(1).is_ok_and(|operands| operands.len() == 1)
}

/// Each run of rows times a matrix of its own, as in a mixture of experts. Rows left over are 0.
fn grouped_product<'a>(c: &Call<'a>) -> One<'a> {
    const MAX_GROUPS: i64 = 4096;
    let (rows, matrices, ends) = (c.typed(0)?, c.typed(1)?, c.val("offs")?.cast(DType::I64));
    let groups = matrices
        .dim(0)
        .fixed()
        .filter(|&groups| groups <= MAX_GROUPS && (rows.rank(), matrices.rank()) == (2, 3));
    let groups = 0..groups.ok_or("it does not multiply rows by a fixed stack of matrices")?;
    let cuts =
        [c.builder.int(0)].into_iter().chain(groups.clone().map(|group| ends.select(0, group)));
    let product =
        |(group, (start, end))| op!(MatMul(rows.slice(0, start, end), matrices.select(0, group)));
    let products = c.builder.concat(groups.zip(cuts.tuple_windows()).map(product), 0);
    let sizes = [rows.size(0), matrices.size(2)];
    Ok(op!(Reshape(products.fitted(0, sizes[0]), sizes.to_vec(); allowzero = 1)))
}

fn bilinear<'a>(c: &Call<'a>) -> One<'a> {
    let (a, b, weight) = (c.typed(0)?, c.typed(1)?, c.typed(2)?);
    let pairs = (a.unsqueeze(-1) * b.unsqueeze(-2)).merge(a.rank() - 1, a.rank());
    Ok(linear(pairs, weight.merge(1, 2), c.opt_typed("bias")?))
}

fn cross<'a>(c: &Call<'a>) -> One<'a> {
    let (a, b, axis) = (c.typed(0)?, c.typed(1)?, c.axis(-1)?);
    let next = |x: Val<'a>| op!(Gather(x, vec![1, 2, 0]; axis = axis));
    Ok(next(a * next(b) - next(a) * b))
}

fn cosine_similarity<'a>(c: &Call<'a>) -> One<'a> {
    let (a, b, eps) = (c.typed(0)?.widened(), c.typed(1)?.widened(), c.or("eps", 1e-8)?);
    let both = a * b;
    let axis = [both.axis(c.or("dim", 1)?)?];
    let unit = |x: Val<'a>| {
        let x = x.expand(&both.sizes());
        x / vector_norm(x, 2.0, &axis, true).max(eps)
    };
    Ok((unit(a) * unit(b)).reduce("ReduceSum", &axis, false))
}

/// Between each row of `a` and each row of `b`.
fn distances<'a>(a: Val<'a>, b: Val<'a>, order: f64) -> Val<'a> {
    vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, &[-1], false)
}

fn pdist<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.val(0)?;
    let rows = x.size(0).range();
    let above_diagonal = rows.unsqueeze(1).less(rows).flat();
    Ok(op!(Compress(distances(x, x, c.or("p", 2.0)?).flat(), above_diagonal; axis = 0)))
}
