//! Checks and builds a normalisation over trailing axes, with the scale and bias that follow it.

use graphlathe_ir::{DType, Dim, Graph, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::{Matching, OrDecline, Patch, Rewrite, Visible, ensure};

/// The most elements of a scale or a bias that is stored in order to give it the right shape.
const MAX_STORED: i64 = 1 << 16;

/// A normalisation that has been matched, up to its root node.
pub struct Norm {
    pub op: Op,
    pub x: ValueId,
    /// Counted from the back, in ascending order.
    pub axes: Vec<i64>,
    pub epsilon: f64,
    /// A scale and a bias that the matched nodes apply.
    pub scale: Option<ValueId>,
    pub bias: Option<ValueId>,
    /// The matched nodes, without the root.
    pub inner: Vec<NodeId>,
}

impl Norm {
    /// Replaces the match by one node, along with a Cast, a scale and a bias that follow `root`.
    pub fn fuse(mut self, patch: &mut Patch<'_>, root: NodeId) -> Rewrite {
        let last = self.absorb_narrowing(patch, root)?;
        let normalised = patch.result(last)?;
        let sizes = self.check(patch, normalised)?;
        let last = self.extend(patch, last, &sizes)?;
        self.rewrite(patch, last, patch.dtype(normalised)?, &sizes)
    }

    /// The first normalised axis, counted from the back.
    fn axis(&self) -> i64 {
        -(self.axes.len() as i64)
    }

    /// A model in a half type widens for the statistics and casts back, as the fused operator does
    /// inside. Gives that Cast, or else `root`.
    fn absorb_narrowing(&self, patch: &mut Patch<'_>, root: NodeId) -> Rewrite<NodeId> {
        if self.scale.is_none()
            && let Some(cast) = patch.only_used_by(patch.result(root)?, Op::Cast)
            && patch[cast].dtype("to") == patch[self.x].ty.dtype()
        {
            patch.absorb(cast);
            return Ok(cast);
        }
        Ok(root)
    }

    /// Declines unless the operator can compute `result`. Gives the sizes of the normalised axes.
    fn check(&self, patch: &Patch<'_>, result: ValueId) -> Rewrite<Vec<Dim>> {
        let is_trailing = self.axes.iter().copied().eq(self.axis()..0);
        ensure(is_trailing, "it does not normalise the last axes")?;
        let is_valid = (0.0..f64::from(f32::MAX)).contains(&self.epsilon);
        ensure(is_valid, "its epsilon is negative or not finite")?;
        let dtype = patch.dtype(result)?;
        ensure(dtype == DType::F32 || dtype.is_half(), "the fused operator would compute in f32")?;
        patch.require(self.op, dtype)?;

        let mut shape = patch.shape(self.x)?;
        let leading = shape.len().checked_sub(self.axes.len()).or_decline("a rank is unknown")?;
        let sizes = shape.split_off(leading);
        // ONNX Runtime's kernels fail on an empty axis.
        ensure(sizes.iter().all(|size| size.bounds().0 > 0), "its axes may be empty")?;
        patch.may_round_otherwise(self.x, result, Visible::LAST_DIGIT)?;
        for parameter in [self.scale, self.bias].into_iter().flatten() {
            let fits = self.is_parameter(patch, parameter, &sizes);
            ensure(fits, "its scale or bias varies along other axes")?;
        }
        Ok(sizes)
    }

    /// Takes a Mul and an Add that follow `end` as the scale and the bias, where it has none yet.
    /// Gives the new last node of the match.
    fn extend(&mut self, patch: &mut Patch<'_>, end: NodeId, sizes: &[Dim]) -> Rewrite<NodeId> {
        // A Mul after the bias would scale the bias too.
        if self.bias.is_some() {
            return Ok(end);
        }
        let mut last = end;
        let result = patch.result(last)?;
        if self.scale.is_none()
            && let Some(mul) = patch.only_used_by(result, Op::Mul)
            && let Some(scale) = patch.other_operand(mul, result)
            && self.is_parameter(patch, scale, sizes)
        {
            self.scale = Some(scale);
            patch.absorb(mul);
            last = mul;
        }
        let result = patch.result(last)?;
        if self.op == Op::LayerNormalization
            && let Some(add) = patch.only_used_by(result, Op::Add)
            && let Some(bias) = patch.other_operand(add, result)
            && self.is_parameter(patch, bias, sizes)
        {
            self.bias = Some(bias);
            patch.absorb(add);
            last = add;
        }
        Ok(last)
    }

    /// Whether `value` has the shape of the normalised axes, or is a constant that can be given it.
    fn is_parameter(&self, graph: &Graph, value: ValueId, sizes: &[Dim]) -> bool {
        let Some(shape) = graph[value].ty.shape() else { return false };
        if shape.len() == sizes.len() && shape.iter().zip(sizes).all(|(a, b)| a.same_as(b)) {
            return true;
        }
        let leading_ones = shape.iter().take_while(|size| size.is(1)).count();
        let broadcasts = sizes.ends_with(&shape[leading_ones..])
            && graph[self.x].ty.rank().is_some_and(|rank| shape.len() <= rank);
        broadcasts && is_small(sizes) && graph.constant(value).is_some()
    }

    fn rewrite(self, patch: &mut Patch<'_>, last: NodeId, dtype: DType, sizes: &[Dim]) -> Rewrite {
        for &node in &self.inner {
            patch.absorb(node);
        }
        patch.build_before(last);
        let x = patch.cast(self.x, dtype);
        let scale = match self.scale {
            Some(scale) => broadcast_parameter(patch, scale, sizes)?,
            None => ones(patch, x, sizes)?,
        };
        let bias = self.bias.map(|bias| broadcast_parameter(patch, bias, sizes)).transpose()?;
        let attributes = attrs![axis = self.axis(), epsilon = self.epsilon as f32];
        let fused = patch.emit(self.op, vec![x.into(), scale.into(), bias.into()], attributes);
        patch.finish(fused)
    }
}

/// Whether a parameter of this shape is worth storing.
fn is_small(sizes: &[Dim]) -> bool {
    Dim::product(sizes).fixed().is_some_and(|count| (1..=MAX_STORED).contains(&count))
}

fn fixed_shape(sizes: &[Dim]) -> Option<Vec<usize>> {
    sizes.iter().map(|size| size.fixed()?.try_into().ok()).collect()
}

/// Not every runtime broadcasts a scale or a bias, so they get the shape of the normalised axes.
fn broadcast_parameter(patch: &mut Patch<'_>, value: ValueId, sizes: &[Dim]) -> Rewrite<ValueId> {
    if let Some(tensor) = patch.constant(value)
        && let Some(shape) = fixed_shape(sizes)
        && tensor.shape() != shape
    {
        let numbers = tensor.to_f64s().or_no_match()?;
        let repeated = numbers.into_iter().cycle().take(shape.iter().product());
        let full = Tensor::from_f64s(tensor.dtype(), &shape, repeated).or_no_match()?;
        return Ok(patch.add_constant(full));
    }
    Ok(value)
}

/// The scale for a model that has none. `sizes` are those of the last axes of `x`.
fn ones(patch: &mut Patch<'_>, x: ValueId, sizes: &[Dim]) -> Rewrite<ValueId> {
    let dtype = patch.dtype(x)?;
    let filled = |shape: &[usize]| {
        Tensor::from_f64s(dtype, shape, vec![1.0; shape.iter().product()]).or_no_match()
    };
    if let Some(shape) = fixed_shape(sizes)
        && is_small(sizes)
    {
        return Ok(patch.add_constant(filled(&shape)?));
    }
    let shape = op!(patch, Shape(x; start = -(sizes.len() as i64)));
    Ok(op!(patch, ConstantOfShape(shape; value = filled(&[1])?)))
}
