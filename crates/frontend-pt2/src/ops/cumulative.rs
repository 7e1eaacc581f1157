//! Running sums and products.

use graphlathe_ir::op;

use super::rule::{One, Rule, one};
use crate::build::Val;
use crate::call::Call;

pub const RULES: &[Rule] = &[
    one("cumsum", cumsum),
    one("cumprod", |c| Ok(running_product(c.typed(0)?.widened(), c.axis(0)?))),
];

fn cumsum<'a>(c: &Call<'a>) -> One<'a> {
    let x = c.typed(0)?.widened();
    let axis = c.axis(0)?;
    Ok(if x.rank() == 0 { x } else { op!(x.builder, CumSum(x, axis)) })
}

/// ONNX has no such operator. Each step here doubles the run of elements that every product covers.
pub fn running_product<'a>(x: Val<'a>, axis: i64) -> Val<'a> {
    // An axis of dynamic size is taken to have at most 2^31 elements.
    let length = if x.rank() == 0 { 1 } else { x.dim(axis).fixed().unwrap_or(1 << 31) };
    let step = |x: Val<'a>, run: i64| {
        let longer = x.narrow(axis, run, i64::MAX) * x.narrow(axis, 0, -run);
        x.builder.concat([x.narrow(axis, 0, run), longer], axis)
    };
    let runs = (0..63).map(|power| 1 << power).take_while(|&run| run < length);
    runs.fold(x, step).reshape(&x.sizes())
}
