//! PyTorch's spelling of group normalisation: InstanceNormalization between two reshapes.

use graphlathe_ir::{DType, Dim, NodeId, Tensor};

use crate::op;
use crate::rewrite::{Matching, OrDecline, Patch, Rewrite, Rule, ensure};
use crate::simplify::reshape::regrouped_from;

pub const RULES: &[Rule] = &[Rule { name: "group-norm", roots: &["Reshape"], rewrite }];

fn rewrite(patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
    let ([normalised], mut result) = (patch.operands(root)?, patch.result(root)?);
    let norm = patch.made_by(normalised, "InstanceNormalization").or_no_match()?;
    let [grouped, scale, bias] = patch.operands(norm)?;
    let x = regrouped_from(patch, grouped).or_no_match()?;
    let (shape, groups, dtype) = (patch.shape(x)?, patch.shape(grouped)?, patch.dtype(x)?);
    let size = |shape: &[Dim]| {
        usize::try_from(shape.get(1)?.fixed()?).ok().filter(|size| (1..=1 << 16).contains(size))
    };
    let (channels, count) = size(&shape)
        .zip(size(&groups))
        .or_decline("the number of channels or groups is not fixed")?;
    ensure(
        shape[0].same_as(&groups[0]) && channels % count == 0 && patch.same_shape(x, result),
        "the reshapes do not group channels",
    )?;
    ensure(dtype != DType::F64, "the fused operator would compute in f32")?;
    patch.require("GroupNormalization", dtype)?;
    let per_channel = |value| {
        let numbers = patch.constant(value)?.to_f64s().filter(|numbers| numbers.len() == count)?;
        Some(
            numbers
                .into_iter()
                .flat_map(|number| std::iter::repeat_n(number, channels / count))
                .collect::<Vec<f64>>(),
        )
    };
    let (mut scale, mut bias) = per_channel(scale)
        .zip(per_channel(bias))
        .or_decline("its scale or bias is not constant")?;

    patch.absorb(norm);
    for op in ["Mul", "Add"] {
        let Some(node) = patch.only_used_by(result, op) else { continue };
        let along_channels = |tensor: &Tensor| {
            tensor.len() == channels
                && tensor.shape().len() <= shape.len()
                && tensor.shape().iter().rev().nth(shape.len() - 2) == Some(&channels)
        };
        let constant = patch
            .other_operand(node, result)
            .and_then(|value| patch.constant(value))
            .filter(along_channels);
        let Some(numbers) = constant.and_then(|tensor| tensor.to_f64s()) else { continue };
        for (scale, bias, number) in itertools::izip!(&mut scale, &mut bias, numbers) {
            (*scale, *bias) = if op == "Mul" {
                (*scale * number, *bias * number)
            } else {
                (*scale, *bias + number)
            };
        }
        patch.build_before(node);
        result = patch.result(node)?;
    }
    let [scale, bias] =
        [scale, bias].map(|numbers| Tensor::from_f64s(dtype, &[channels], numbers).or_no_match());
    let fused = op!(patch, GroupNormalization(x, scale?, bias?; num_groups = count as i64, epsilon = patch[norm].float("epsilon").or_no_match()?));
    patch.finish(fused)
}
