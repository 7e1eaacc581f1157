//! The forms that a unit can take.

use std::fmt;

use graphlathe_ir::Graph;
use graphlathe_quantize::{Activations, Grid, Layout};
use graphlathe_rewrite::{QuantizedActivations, QuantizedKernels};

use super::unit::Unit;
use crate::precision::LowPrecision;

/// The sizes of the blocks that are rotated: the first that divides the channels.
const ROTATIONS: [usize; 2] = [32, 16];

/// How a unit is stored and computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Form {
    /// As it was. Every unit has this form.
    Float,
    /// Computed in fp32, from weights that the file holds in fp16.
    Fp16Weights,
    /// Likewise from 8-bit integers, with a scale for each output.
    Int8Weights,
    /// Likewise from fp8.
    Fp8Weights,
    /// 8-bit weights with a scale for each block.
    Int8Blocks,
    /// 4-bit weights, likewise.
    Int4Blocks,
    /// A product of integers. The input has a fixed scale.
    Int8Static,
    /// Likewise of fp8.
    Fp8Static,
    /// A product of integers. Each run works out one scale for the input.
    Int8Dynamic,
    /// Likewise with a scale for each row.
    Int8Tokens,
    /// Likewise, after a rotation that spreads single large numbers.
    Int8Rotated,
}

impl Form {
    pub const ALL: [Form; 11] = [
        Form::Float,
        Form::Fp16Weights,
        Form::Int8Weights,
        Form::Fp8Weights,
        Form::Int8Blocks,
        Form::Int4Blocks,
        Form::Int8Static,
        Form::Fp8Static,
        Form::Int8Dynamic,
        Form::Int8Tokens,
        Form::Int8Rotated,
    ];

    /// Whether the input has a fixed scale, which only samples can give.
    pub fn is_static(self) -> bool {
        matches!(self, Form::Int8Static | Form::Fp8Static)
    }

    /// Whether the input has a scale from run time.
    pub fn is_dynamic(self) -> bool {
        matches!(self, Form::Int8Dynamic | Form::Int8Tokens | Form::Int8Rotated)
    }

    pub fn quantizes_input(self) -> bool {
        self.is_static() || self.is_dynamic()
    }

    pub fn has_blocks(self) -> bool {
        matches!(self, Form::Int8Blocks | Form::Int4Blocks)
    }

    /// Of one weight, without its scale.
    pub fn bits(self) -> usize {
        match self {
            Form::Float => 32,
            Form::Fp16Weights => 16,
            Form::Int4Blocks => 4,
            _ => 8,
        }
    }

    /// What the weights of `unit` are rounded to; `None` if they stay floats.
    pub fn grid(self, unit: &Unit, kernels: &QuantizedKernels) -> Option<Grid> {
        // Its kernels widen each product.
        let is_depthwise = unit.shape().is_depthwise();
        Some(match self {
            Form::Float | Form::Fp16Weights => return None,
            Form::Int8Weights => Grid::Int8 { paired: false },
            Form::Fp8Weights | Form::Fp8Static => Grid::Fp8,
            Form::Int8Blocks | Form::Int4Blocks => Grid::Blocks {
                bits: self.bits(),
                size: kernels.block_size,
                signed_scales: kernels.has_ort_weights && self == Form::Int4Blocks,
            },
            _ => Grid::Int8 { paired: kernels.may_saturate && !is_depthwise },
        })
    }

    pub fn activations(self, kernels: &QuantizedKernels) -> Activations {
        let symmetric = kernels.activations == QuantizedActivations::FixedOperands;
        match self {
            Form::Int8Static => Activations::Fixed { symmetric },
            Form::Fp8Static => Activations::Fp8,
            Form::Int8Dynamic => Activations::PerTensor,
            Form::Int8Tokens | Form::Int8Rotated => Activations::PerToken,
            _ => Activations::Float,
        }
    }

    /// The size of the blocks in which the input of `unit` is rotated.
    pub fn rotation(self, unit: &Unit) -> Option<usize> {
        if self != Form::Int8Rotated {
            return None;
        }
        ROTATIONS.into_iter().find(|&size| unit.shape().depth().is_multiple_of(size))
    }

    /// The lossy forms of `unit`, those with the most error first. Static ones are only among them if it `may_be_static`.
    pub fn candidates(
        graph: &Graph,
        unit: &Unit,
        precision: LowPrecision,
        kernels: &QuantizedKernels,
        may_be_static: bool,
    ) -> Vec<Form> {
        // Such a builder takes the weights of other operators only as constants.
        let needs_constants = kernels.activations == QuantizedActivations::FixedOperands;
        if needs_constants && !unit.matrices[0].others.is_empty() {
            return Vec::new();
        }
        let is_product = unit.layout() == Some(Layout::Rows);
        let is_dynamic = is_product && kernels.activations == QuantizedActivations::Dynamic;
        let may_be_static = may_be_static
            && !is_dynamic
            && unit.observed(graph).is_some()
            && kernels.activations != QuantizedActivations::Never;
        let is_only_table =
            unit.matrices[0].layers.is_empty() && unit.matrices[0].others.is_empty();
        let has_blocks = (is_product || is_only_table)
            && unit.shape().depth().is_multiple_of(kernels.block_size);
        // Only ONNX Runtime has a kernel for them. On a CPU it is slow but for one row at a time.
        let has_int8_blocks = has_blocks && is_product && kernels.has_ort_weights;

        let mut forms = Vec::new();
        let mut add = |form: Form, is_possible: bool| forms.extend(is_possible.then_some(form));
        match precision {
            LowPrecision::Fp8 => {
                add(Form::Fp8Static, may_be_static);
                add(Form::Fp8Weights, true);
            }
            LowPrecision::Int4 => {
                add(Form::Int4Blocks, has_blocks);
                add(if has_int8_blocks { Form::Int8Blocks } else { Form::Int8Weights }, true);
            }
            _ => {
                add(Form::Int8Static, may_be_static);
                add(Form::Int8Dynamic, is_dynamic);
                add(Form::Int8Tokens, is_dynamic);
                add(Form::Int8Rotated, is_dynamic && Form::Int8Rotated.rotation(unit).is_some());
                let is_in_blocks = has_int8_blocks && !is_dynamic;
                add(if is_in_blocks { Form::Int8Blocks } else { Form::Int8Weights }, true);
            }
        }
        add(Form::Fp16Weights, !kernels.rest_in_fp16);
        forms
    }
}

/// As plans and reports have it.
impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Form::Float => "float",
            Form::Fp16Weights => "fp16-weights",
            Form::Int8Weights => "int8-weights",
            Form::Fp8Weights => "fp8-weights",
            Form::Int8Blocks => "int8-blocks",
            Form::Int4Blocks => "int4-blocks",
            Form::Int8Static => "int8-static",
            Form::Fp8Static => "fp8-static",
            Form::Int8Dynamic => "int8-dynamic",
            Form::Int8Tokens => "int8-tokens",
            Form::Int8Rotated => "int8-rotated",
        })
    }
}
