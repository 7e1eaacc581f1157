//! Scaled dot-product attention.

use graphlathe_ir::{DType, Tensor, attrs};
use itertools::Itertools;

use super::activations::safe_softmax;
use super::arithmetic::largest_float;
use super::{One, Rule, one};
use crate::build::{Operand, Val, op};
use crate::call::{Call, ensure};

pub const RULES: &[Rule] =
    &[one("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", attention)];

struct Attention<'a> {
    query: Val<'a>,
    key: Val<'a>,
    value: Val<'a>,
    /// True where a key may be seen, or a term of the scores.
    mask: Option<Val<'a>>,
    causal: bool,
    scale: Option<Val<'a>>,
    /// Whether several heads of queries share one of keys.
    grouped: bool,
}

fn attention<'a>(c: &Call<'a>) -> One<'a> {
    ensure(
        c.or("dropout_p", 0.0)? == 0.0,
        "it has dropout, which PyTorch applies in eval mode too",
    )?;
    let mask = c.opt::<Val>("attn_mask")?;
    let attention = Attention {
        query: c.typed(0)?,
        key: c.typed(1)?,
        value: c.typed(2)?,
        mask: mask
            .map(|mask| if mask.dtype() == DType::Bool { mask } else { mask.cast(c.dtype()) }),
        causal: c.flag("is_causal")?,
        scale: c.opt("scale")?,
        grouped: c.or("enable_gqa", c.name.starts_with('_'))?,
    };
    Ok(attention.fused().unwrap_or_else(|| attention.spelled_out()))
}

/// ONNX Runtime reads the lowest finite number as minus infinity, and gives zeros for a row of
/// those, where PyTorch gives the mean of the values. The next number up works alike in both.
fn above_lowest(mask: Val<'_>) -> Val<'_> {
    let Some((largest, step)) = largest_float(mask.dtype()) else { return mask };
    mask.equal(-largest).choose(step - largest, mask)
}

pub(super) fn is_padded(x: Val<'_>, axis: i64) -> bool {
    x.builder.was_exported_for_zero(&x.dim(axis))
}

/// ONNX Runtime's Attention and recurrent layers reject an empty axis, so that gets one layer of
/// zeros. For no keys the result is then zeros, as in PyTorch.
pub(super) fn never_empty(x: Val<'_>) -> Val<'_> {
    let axes = (0..x.rank()).filter(|&axis| is_padded(x, axis)).collect_vec();
    if axes.is_empty() {
        return x;
    }
    let after = x.builder.vector(&x.sizes_of(axes.clone())).equal(0).cast(DType::I64);
    let before = x.builder.constant(Tensor::vector(&vec![0i64; axes.len()]));
    op!(Pad(x, x.builder.concat([before, after], 0), None, axes))
}

impl<'a> Attention<'a> {
    /// `None` where the operands broadcast, or Attention cannot take them for another reason.
    fn fused(&self) -> Option<Val<'a>> {
        let Attention { query, key, value, .. } = *self;
        let rank = query.rank();
        let agree = |a: Val<'a>, b: Val<'a>, axes| {
            a.rank() == b.rank() && (0..axes).all(|axis| a.dim(axis).same_as(&b.dim(axis)))
        };
        let fits = (3..=4).contains(&rank)
            && agree(query, key, rank - 2 - i64::from(self.grouped))
            && agree(key, value, rank - 2);
        if !fits || query.builder.opset < 23 || query.dtype() == DType::F64 {
            return None;
        }
        let mut attributes = attrs![is_causal = i64::from(self.causal)];
        if let Some(scale) = self.scale {
            // The operator takes its root, and ONNX Runtime reads 0 as the default.
            attributes.extend(attrs![scale = scale.item().filter(|&scale| scale > 0.0)? as f32]);
        }
        // Attention pads a mask whose last axis is short, where PyTorch broadcasts it.
        let mask = self.mask.map(|mask| {
            let lengths = [query.size(-2), key.size(-2)];
            let sizes = [&mask.sizes_of(0..mask.rank() - 2), &lengths[..]].concat();
            let mask = above_lowest(mask).expand(&sizes);
            never_empty(mask)
        });
        let operands = [query, key, value].map(|x| Some(never_empty(x).framed(4 - rank, 0)));
        let inputs = operands.into_iter().chain([mask]).map(Operand::from).collect();
        let mut result = query.builder.emit("Attention", inputs, attributes, 1)[0];
        if rank == 3 {
            result = result.squeeze(0);
        }
        for axis in 0..rank {
            let source = if axis == rank - 1 { value } else { query };
            if is_padded(source, axis) {
                result = result.slice(axis, query.builder.int(0), source.size(axis));
            }
        }
        Some(result)
    }

    fn spelled_out(&self) -> Val<'a> {
        let query = self.query.widened();
        let [key, value] = [self.key, self.value].map(|x| self.for_each_head(x.widened()));
        let scale = match self.scale {
            Some(scale) => scale.cast(query.dtype()),
            None => query.size(-1).cast(query.dtype()).pow(-0.5),
        };
        let mut scores = op!(MatMul(query * scale, key.transposed()));
        let earlier =
            self.causal.then(|| query.size(-2).range().unsqueeze(1).at_least(key.size(-2).range()));
        for mask in self.mask.into_iter().chain(earlier) {
            scores = match mask.dtype() {
                DType::Bool => mask.choose(scores, f64::NEG_INFINITY),
                _ => scores + mask.cast(scores.dtype()),
            };
        }
        op!(MatMul(safe_softmax(scores, -1), value))
    }

    /// Repeats each head of keys or values for the queries of its group.
    fn for_each_head(&self, x: Val<'a>) -> Val<'a> {
        if !self.grouped {
            return x;
        }
        let heads = self.query.size(-3);
        x.gather(-3, heads.range() / (heads / x.size(-3)).settled())
    }
}
