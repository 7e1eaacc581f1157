//! Scaled dot-product attention.

use graphlathe_ir::{DType, Op, Operand, attrs, op};
use itertools::Itertools;

use super::activations::safe_softmax;
use super::arithmetic::largest_float;
use super::rule::{One, Rule, one};
use crate::build::Val;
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
    let typed_mask =
        |mask: Val<'a>| if mask.dtype() == DType::Bool { mask } else { mask.cast(c.dtype()) };
    // The kernel for the CPU has no `enable_gqa`, and always allows groups.
    let is_kernel = c.name == "_scaled_dot_product_flash_attention_for_cpu";
    let attention = Attention {
        query: c.typed(0)?,
        key: c.typed(1)?,
        value: c.typed(2)?,
        mask: mask.map(typed_mask),
        causal: c.flag("is_causal")?,
        scale: c.opt("scale")?,
        grouped: c.or("enable_gqa", is_kernel)?,
    };
    Ok(attention.fused().unwrap_or_else(|| attention.decomposed()))
}

/// ONNX Runtime reads the lowest finite number as minus infinity, and gives zeros for a row of
/// those, where PyTorch gives the mean of the values. The next number up works alike in both.
fn above_lowest(mask: Val<'_>) -> Val<'_> {
    let Some(largest) = largest_float(mask.dtype()) else { return mask };
    mask.equal(-largest.value).choose(largest.step - largest.value, mask)
}

/// Whether [`pad_if_empty`] pads this axis.
pub fn needs_padding(x: Val<'_>, axis: i64) -> bool {
    x.builder.was_exported_for_zero(&x.dim(axis))
}

/// ONNX Runtime's Attention and recurrent layers reject an empty axis, so that gets one layer of
/// zeros. For no keys the result is then zeros, as in PyTorch.
pub fn pad_if_empty(x: Val<'_>) -> Val<'_> {
    let axes = (0..x.rank()).filter(|&axis| needs_padding(x, axis)).collect_vec();
    if axes.is_empty() {
        return x;
    }
    let after = x.builder.vector(&x.sizes_of(axes.clone())).equal(0).cast(DType::I64);
    let before = x.builder.ints(&vec![0; axes.len()]);
    op!(x.builder, Pad(x, x.builder.concat([before, after], 0), Operand::Absent, axes))
}

impl<'a> Attention<'a> {
    /// Whether ONNX's Attention takes these operands. It does not broadcast them.
    fn fits_operator(&self) -> bool {
        let Attention { query, key, value, .. } = *self;
        let rank = query.rank();
        if query.builder.opset < 23 || query.dtype() == DType::F64 || !(3..=4).contains(&rank) {
            return false;
        }
        let agree = |a: Val<'a>, b: Val<'a>, leading_axes| {
            a.rank() == b.rank() && (0..leading_axes).all(|axis| a.dim(axis).same_as(&b.dim(axis)))
        };
        // With groups, queries and keys differ in their number of heads.
        let shared_axes = if self.grouped { rank - 3 } else { rank - 2 };
        agree(query, key, shared_axes) && agree(key, value, rank - 2)
    }

    /// As one Attention node, if that can take the operands and the scale.
    fn fused(&self) -> Option<Val<'a>> {
        if !self.fits_operator() {
            return None;
        }
        let Attention { query, key, value, .. } = *self;
        let rank = query.rank();
        let mut attributes = attrs![is_causal = i64::from(self.causal)];
        if let Some(scale) = self.scale {
            // The operator takes the scale's square root, and ONNX Runtime reads 0 as the default.
            match scale.item() {
                Some(scale) if scale > 0.0 => attributes.extend(attrs![scale = scale as f32]),
                _ => return None,
            }
        }
        // Attention pads a mask whose last axis is short, where PyTorch broadcasts it.
        let mask = self.mask.map(|mask| {
            let lengths = [query.size(-2), key.size(-2)];
            let sizes = [&mask.sizes_of(0..mask.rank() - 2), &lengths[..]].concat();
            pad_if_empty(above_lowest(mask).expand(&sizes))
        });
        let tensors = [query, key, value].map(|x| pad_if_empty(x).unsqueeze_ends(4 - rank, 0));
        let operands = tensors.into_iter().chain(mask).map(Operand::from).collect();
        let mut result = query.builder.emit(Op::Attention, operands, attributes);
        if rank == 3 {
            result = result.squeeze(0);
        }
        // Take the padding off again.
        for axis in 0..rank {
            let source = if axis == rank - 1 { value } else { query };
            if needs_padding(source, axis) {
                result = result.slice(axis, query.builder.int(0), source.size(axis));
            }
        }
        Some(result)
    }

    fn decomposed(&self) -> Val<'a> {
        let query = self.query.widened();
        let [key, value] = [self.key, self.value].map(|x| self.for_each_head(x.widened()));
        let scale = match self.scale {
            Some(scale) => scale.cast(query.dtype()),
            None => query.size(-1).cast(query.dtype()).pow(-0.5),
        };
        let mut scores = (query * scale).matmul(key.transposed());
        let mut masks = Vec::from_iter(self.mask);
        if self.causal {
            masks.push(query.size(-2).range().unsqueeze(1).at_least(key.size(-2).range()));
        }
        for mask in masks {
            scores = match mask.dtype() {
                DType::Bool => mask.choose(scores, f64::NEG_INFINITY),
                _ => scores + mask.cast(scores.dtype()),
            };
        }
        safe_softmax(scores, -1).matmul(value)
    }

    /// Repeats each head of keys or values for the queries of its group.
    fn for_each_head(&self, x: Val<'a>) -> Val<'a> {
        if !self.grouped {
            return x;
        }
        let heads = self.query.size(-3);
        x.gather(-3, heads.range() / (heads / x.size(-3)).folded())
    }
}
