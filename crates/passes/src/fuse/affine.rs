//! Builds a normalisation over trailing axes, with the scale and bias that follow it.

use graphlathe_ir::{DType, Dim, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Visible, ensure};

/// A normalisation that has been recognised, up to its root node.
pub struct Norm {
    pub op: Op,
    pub x: ValueId,
    /// Counted from the back, in ascending order.
    pub axes: Vec<i64>,
    pub epsilon: f64,
    /// A scale and a bias that the matched nodes have applied already.
    pub scale: Option<ValueId>,
    pub bias: Option<ValueId>,
    pub inner: Vec<NodeId>,
}

impl Norm {
    pub fn fuse(self, patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
        let axis = -(self.axes.len() as i64);
        ensure(self.axes.iter().copied().eq(axis..0), "it does not normalise the last axes")?;
        ensure(
            (0.0..f64::from(f32::MAX)).contains(&self.epsilon),
            "its epsilon is negative or not finite",
        )?;
        let mut result = patch.result(root)?;
        let mut last = root;
        let mut extend = |patch: &mut Patch<'_>, node: NodeId, result: &mut ValueId| {
            patch.absorb(node);
            (last, *result) = (node, patch.result(node)?);
            Ok(())
        };
        // A model in a half type widens for the statistics, and so does the fused operator.
        let narrows = |cast: &NodeId| patch[*cast].dtype("to") == patch[self.x].ty.dtype();
        if let Some(cast) =
            patch.only_used_by(result, Op::Cast).filter(narrows).filter(|_| self.scale.is_none())
        {
            extend(patch, cast, &mut result)?;
        }
        let dtype = patch.dtype(result)?;
        ensure(dtype == DType::F32 || dtype.is_half(), "the fused operator would compute in f32")?;
        patch.require(self.op, dtype)?;

        let sizes = patch[self.x]
            .ty
            .shape()
            .and_then(|shape| shape.get(shape.len().checked_sub(self.axes.len())?..));
        let sizes = sizes.map(<[Dim]>::to_vec).or_decline("a rank is unknown")?;
        // ONNX Runtime's kernels refuse to normalise nothing.
        ensure(sizes.iter().all(|size| size.bounds().0 > 0), "its axes may be empty")?;
        patch.may_round_otherwise(self.x, result, Visible::LAST_DIGIT)?;
        let fits = |patch: &Patch<'_>, value: ValueId| self.is_parameter(patch, value, &sizes);
        let (mut scale, mut bias) = (self.scale, self.bias);
        ensure(
            scale.iter().chain(&bias).all(|&value| fits(patch, value)),
            "its scale or bias varies along other axes",
        )?;
        for (op, parameter) in [(Op::Mul, &mut scale), (Op::Add, &mut bias)] {
            let open = parameter.is_none()
                && self.bias.is_none()
                && (op == Op::Mul || self.op == Op::LayerNormalization);
            let next = patch
                .only_used_by(result, op)
                .and_then(|node| Some((node, patch.other_operand(node, result)?)));
            if let Some((node, value)) = next.filter(|&(_, value)| open && fits(patch, value)) {
                *parameter = Some(value);
                extend(patch, node, &mut result)?;
            }
        }

        self.inner.iter().for_each(|&node| patch.absorb(node));
        patch.build_before(last);
        let fixed: Option<Vec<usize>> =
            sizes.iter().map(|size| size.fixed()?.try_into().ok()).collect();
        let x = patch.cast(self.x, dtype);
        let scale = match scale {
            Some(scale) => spread(patch, scale, fixed.as_deref())?,
            None => ones(patch, x, axis, fixed.as_deref())?,
        };
        let bias = bias.map(|bias| spread(patch, bias, fixed.as_deref())).transpose()?;
        let inputs = vec![x.into(), scale.into(), bias.into()];
        let fused = patch.emit(self.op, inputs, attrs![axis = axis, epsilon = self.epsilon as f32]);
        patch.finish(fused)
    }

    /// Whether `value` has the shape of the normalised axes, or is a constant that can be given it.
    fn is_parameter(&self, patch: &Patch<'_>, value: ValueId, sizes: &[Dim]) -> bool {
        let Some(shape) = patch[value].ty.shape() else { return false };
        let exact =
            shape.len() == sizes.len() && shape.iter().zip(sizes).all(|(a, b)| a.same_as(b));
        let own = &shape[shape.iter().take_while(|dim| dim.is(1)).count()..];
        let repeats =
            sizes.ends_with(own) && is_small(sizes) && Some(shape.len()) <= patch[self.x].ty.rank();
        exact || (repeats && patch.constant(value).is_some())
    }
}

/// Whether a parameter of this shape is worth storing.
fn is_small(sizes: &[Dim]) -> bool {
    Dim::product(sizes).fixed().is_some_and(|count| (1..=1 << 16).contains(&count))
}

/// Not every runtime broadcasts a scale or a bias, so they get the shape of the normalised axes.
fn spread(patch: &mut Patch<'_>, value: ValueId, shape: Option<&[usize]>) -> Rewrite<ValueId> {
    let Some((tensor, shape)) =
        patch.constant(value).zip(shape).filter(|(tensor, shape)| tensor.shape() != *shape)
    else {
        return Ok(value);
    };
    let repeated = tensor.to_f64s().or_no_match()?.into_iter().cycle().take(shape.iter().product());
    Ok(patch.add_constant(Tensor::from_f64s(tensor.dtype(), shape, repeated).or_no_match()?))
}

fn ones(patch: &mut Patch<'_>, x: ValueId, axis: i64, shape: Option<&[usize]>) -> Rewrite<ValueId> {
    let dtype = patch.dtype(x)?;
    let filled = |shape: &[usize]| {
        Tensor::from_f64s(dtype, shape, vec![1.0; shape.iter().product()]).or_no_match()
    };
    match shape.filter(|shape| {
        is_small(&shape.iter().map(|&size| Dim::Fixed(size as i64)).collect::<Vec<_>>())
    }) {
        Some(shape) => Ok(patch.add_constant(filled(shape)?)),
        None => Ok(
            op!(patch, ConstantOfShape(op!(patch, Shape(x; start = axis)); value = filled(&[1])?)),
        ),
    }
}
