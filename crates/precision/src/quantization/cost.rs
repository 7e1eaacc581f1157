//! What each form costs on a target, in time and in bytes.
//!
//! Time is counted in multiply-adds of fp32, by figures from ONNX Runtime on x86 with AVX2. They are
//! fixed, so that the choice does not depend on the machine that makes it.

use graphlathe_ir::{Graph, Op};
use graphlathe_quantize::{Layout, Weights};
use graphlathe_rewrite::{QuantizedActivations, QuantizedKernels};

use super::fitted::{Fitted, FittedUnit};
use super::fold::Fold;
use super::form::Form;
use super::layer::Layer;
use super::unit::Unit;
use crate::work::elements;

/// One multiply-add of integers, in a product and in a convolution.
const INTEGER_PRODUCT: f64 = 0.5;
const INTEGER_CONVOLUTION: f64 = 0.42;
/// With fewer channels than this, gathering the operands takes most of that time.
const FULL_CHANNELS: usize = 8;
const THIN_CONVOLUTION: f64 = 0.9;
/// Groups are computed one by one, and are no faster than in floats with this many channels each.
const EVEN_GROUP: f64 = 24.0;
/// One multiply-add of a depthwise convolution, of either type.
const DEPTHWISE: f64 = 4.0;
/// For each element: an elementwise pass, a reduction, quantizing, and a rotation for each of its terms.
const PASS: f64 = 9.0;
const REDUCTION: f64 = 4.0;
const QUANTIZING: f64 = 8.0;
const ROTATION: f64 = 1.1;
/// For each element of an image that goes between floats and integers, which have other layouts.
const CROSSING: f64 = 25.0;
/// Reading one byte of weights from memory, and starting one node.
const WEIGHT_BYTE: f64 = 3.0;
const NODE: f64 = 7e4;
/// How many nodes a scale for each row takes.
const TOKEN_NODES: f64 = 12.0;
/// What the nodes of a quantized weight take in the file, with their names.
const NODE_BYTES: usize = 400;

pub(super) struct Costs<'a> {
    pub graph: &'a Graph,
    pub kernels: &'a QuantizedKernels,
}

impl Costs<'_> {
    /// The bytes of the unit in the file. `fitted` is `None` for the form that stays as it is.
    pub fn bytes(&self, unit: &Unit, fitted: Option<&Fitted>) -> u64 {
        let float = if self.kernels.rest_in_fp16 { 2 } else { 4 };
        let Some(Fitted { form, matrices, transform, .. }) = fitted else {
            return (float * unit.elements()) as u64;
        };
        let scales: usize = matrices.iter().map(|codes| codes.scales.len()).sum();
        let vectors: usize = transform.factors.iter().chain(&transform.shift).map(Vec::len).sum();
        let nodes = NODE_BYTES * unit.matrices.len();
        (unit.elements() * form.bits() / 8 + float * (scales + vectors) + nodes) as u64
    }

    /// The time of one run of the unit.
    pub fn time(&self, unit: &Unit, fit: &FittedUnit, fitted: Option<&Fitted>) -> f64 {
        let Some(layer) = unit.layers().next() else { return 0.0 };
        let shape = unit.shape();
        let estimate = || elements(self.graph, layer.result) as f64 / shape.outputs as f64;
        let rows = fit.rows.unwrap_or_else(estimate) * unit.matrices[0].layers.len() as f64;
        let weights = unit.elements() as f64;
        let is_depthwise = shape.is_depthwise();
        let arithmetic = rows * weights * if is_depthwise { DEPTHWISE } else { 1.0 };
        let Some(fitted) = fitted.filter(|x| x.form.quantizes_input()) else {
            return arithmetic + 4.0 * WEIGHT_BYTE * weights;
        };

        let inputs = rows * (shape.channels * shape.groups) as f64;
        let outputs = rows * unit.outputs() as f64;
        let mut time = WEIGHT_BYTE * weights + inputs * self.transform_time(unit, fitted);
        // Another device is taken to be made for these nodes, with no time to go to and from integers.
        if self.kernels.activations != QuantizedActivations::Dynamic {
            return time + INTEGER_PRODUCT * arithmetic;
        }
        if layer.layout == Layout::Image {
            time += arithmetic * integer_rate(shape);
            let [before, after] = self.crossings(layer).map(f64::from);
            return time + CROSSING * (before * inputs + after * outputs);
        }
        time += INTEGER_PRODUCT * arithmetic + inputs * (QUANTIZING + REDUCTION) + NODE;
        if fitted.form != Form::Int8Dynamic {
            let has_bias = layer.bias.is_some() || fitted.transform.shift.is_some();
            let passes = if has_bias { 1.5 } else { 0.5 };
            time += inputs * REDUCTION + outputs * PASS * passes + TOKEN_NODES * NODE;
        }
        time
    }

    /// For each element of the input.
    fn transform_time(&self, unit: &Unit, Fitted { transform, .. }: &Fitted) -> f64 {
        let fold = Fold::of(self.graph, unit);
        let scales = transform.factors.is_some() && fold.is_none();
        let shifts = transform.shift.is_some() && !fold.is_some_and(|fold| fold.takes_shift());
        PASS * (f64::from(scales) + f64::from(shifts))
            + ROTATION * transform.rotation.unwrap_or(0) as f64
    }

    /// Whether a convolution's input comes from floats, and whether its result goes back to them.
    fn crossings(&self, layer: &Layer) -> [bool; 2] {
        let graph = self.graph;
        let keeps_integers = |op: Op| {
            use Op::*;
            matches!(op, Add | AveragePool | Clip | Concat | Conv | MaxPool | Relu | Resize)
        };
        let producer = graph.producer(layer.input);
        let mut readers = graph.consumers(layer.result);
        [
            !producer.is_some_and(|node| keeps_integers(graph[node].kind())),
            !readers.all(|node| keeps_integers(graph[node].kind())),
        ]
    }
}

/// The time of a convolution on integers, as a share of that on floats.
fn integer_rate(shape: &Weights) -> f64 {
    if shape.groups > 1 && !shape.is_depthwise() {
        return INTEGER_CONVOLUTION.max(EVEN_GROUP / shape.channels as f64);
    }
    if shape.channels < FULL_CHANNELS { THIN_CONVOLUTION } else { INTEGER_CONVOLUTION }
}
