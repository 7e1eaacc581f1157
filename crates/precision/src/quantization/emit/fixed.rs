//! QuantizeLinear and DequantizeLinear with fixed scales, around the layers and what lies between them.

use graphlathe_ir::{DType, Graph, NodeBuilder, NodeId, Op, Place, Tensor, Use, ValueId, op};
use graphlathe_lowering::Unrounded;
use graphlathe_quantize::{Layout, Parameters};
use graphlathe_rewrite::{Error, QuantizedActivations};
use itertools::{Itertools, izip};
use rustc_hash::{FxHashMap, FxHashSet};

use super::nodes::{add_nodes, along_channels, divert, take_over};
use crate::quantization::fitted::{Codes, Fit, Fitted};
use crate::quantization::fold::set_constant;
use crate::quantization::form::Form;
use crate::quantization::integers::{Integers, data_operands, needed_range};
use crate::quantization::layer::Layer;
use crate::quantization::unit::Unit;

const FP8: DType = DType::F8E4M3FN;
/// In fp8 room costs nothing.
const FP8_HEADROOM: f32 = 3.0;
/// The products of a sum need the other half of the range of 32 bits.
const MAX_BIAS_STEPS: f32 = (1 << 30) as f32;

/// The quantizers of one graph.
pub(super) struct Scales<'a> {
    fit: &'a Fit,
    /// The type of the quantized activations.
    dtype: DType,
    /// Whether a layer's result is quantized, and its bias too.
    is_all_integer: bool,
    /// Whether the target may be ONNX Runtime, among others.
    is_for_any_runtime: bool,
    /// Whether activations are rounded at all.
    rounds: bool,
    integers: Integers,
    /// The inputs of the layers.
    inputs: Vec<ValueId>,
    /// The factors with which a result is quantized in a probe, where a fold would put them in it.
    unfolded: FxHashMap<ValueId, Vec<f32>>,
    /// Of each of those inputs and results.
    parameters: FxHashMap<ValueId, Parameters>,
    /// For each value that has been quantized, what its readers on integers read.
    rounded: FxHashMap<ValueId, ValueId>,
    /// The layers that do.
    layers: FxHashSet<NodeId>,
    /// What would undo all that.
    unrounded: Unrounded,
}

impl<'a> Scales<'a> {
    pub fn new(
        graph: &Graph,
        fit: &'a Fit,
        activations: QuantizedActivations,
        chosen: &[(&Unit, &Fitted)],
        rounds: bool,
    ) -> Scales<'a> {
        let chosen = chosen.iter().filter(|(_, fitted)| fitted.form.is_static()).collect_vec();
        let is_fp8 = chosen.iter().any(|(_, fitted)| fitted.form == Form::Fp8Static);
        let dtype = match activations {
            _ if is_fp8 => FP8,
            QuantizedActivations::FixedOperands => DType::I8,
            _ => DType::U8,
        };
        let layers = chosen.iter().flat_map(|(unit, _)| unit.layers()).collect_vec();
        let convolutions = layers.iter().copied().filter(|layer| layer.layout == Layout::Image);
        Scales {
            fit,
            dtype,
            is_all_integer: dtype == DType::U8,
            is_for_any_runtime: activations == QuantizedActivations::Fixed,
            rounds,
            integers: Integers::around(graph, convolutions),
            inputs: layers.iter().map(|layer| layer.input).collect(),
            unfolded: FxHashMap::default(),
            parameters: FxHashMap::default(),
            rounded: FxHashMap::default(),
            layers: layers.iter().map(|layer| layer.node).collect(),
            unrounded: Unrounded::default(),
        }
    }

    /// Has `value` be quantized as if a fold had multiplied it by `factors`.
    pub fn assume_folded(&mut self, value: ValueId, factors: &[f32]) {
        if self.integers.results.contains(&value) && !self.inputs.contains(&value) {
            self.unfolded.insert(value, factors.to_vec());
        }
    }

    /// Works out the scales, now that folds have multiplied some values by `factors`.
    pub fn settle(&mut self, graph: &Graph, factors: &FxHashMap<ValueId, Vec<f32>>) {
        let range_of = |value: ValueId| {
            let factors = factors.get(&value).or(self.unfolded.get(&value));
            let ranges = self.fit.ranges.get(&value)?.with_headroom(factors.is_some());
            if ranges.are_finite() { Some(ranges.whole(factors.map(Vec::as_slice))) } else { None }
        };
        let results = if self.is_all_integer { &self.integers.results[..] } else { &[] };
        let mut parameters = FxHashMap::default();
        for &value in self.inputs.iter().chain(results) {
            let Some(range) = range_of(value) else { continue };
            let range = needed_range(graph, value, range, |other| Some(range_of(other)?[1]));
            parameters.insert(value, self.parameters_for(range));
        }
        for result in results {
            let source = self.integers.scale_from.get(result).and_then(|x| parameters.get(x));
            parameters.extend(source.cloned().map(|inherited| (*result, inherited)));
        }
        self.parameters = parameters;
    }

    fn parameters_for(&self, range: [f32; 2]) -> Parameters {
        match self.dtype {
            DType::U8 => Parameters::unsigned(range),
            FP8 => Parameters::symmetric(FP8, range.map(|end| FP8_HEADROOM * end)),
            dtype => Parameters::symmetric(dtype, range),
        }
    }

    /// Has `layer` read `x`, which is its transformed input, as quantized numbers, and gives it `bias`.
    pub fn quantize_layer(
        &mut self,
        graph: &mut Graph,
        layer: &Layer,
        x: ValueId,
        fitted: &Fitted,
        codes: &mut Codes,
        bias: Option<&[f32]>,
    ) -> Result<(), Error> {
        let is_changed = x != layer.input || fitted.transform.shift.is_some();
        if is_changed {
            self.parameters.insert(x, self.parameters_for(fitted.range));
        }
        let rounded = self.round(graph, x, layer.node)?;
        graph.set_use(layer.input_use(), rounded);

        let is_convolution = layer.layout == Layout::Image;
        if is_convolution {
            self.unrounded.biases.push((layer.node, layer.bias(graph)));
        }
        let Some(bias) = bias.filter(|_| self.rounds || !is_convolution) else { return Ok(()) };
        let is_in_node = graph[layer.node].kind() != Op::MatMul;
        let input_scale = self.parameters.get(&x).map(|parameters| parameters.scales[0]);
        match (input_scale, layer.bias) {
            (Some(scale), _) if is_in_node && self.is_all_integer => {
                set_integer_bias(graph, layer.node, bias, scale, codes)?;
            }
            _ if is_in_node => set_constant(graph, (layer.node, 2), Tensor::vector(bias)),
            (_, Some(place)) => set_constant(graph, place, Tensor::vector(bias)),
            (_, None) => {
                let Some(product) = divert(graph, layer.result) else { return Ok(()) };
                let sum = add_nodes(graph, Place::After(layer.node), layer.node, |builder| {
                    op!(builder, Add(product, Tensor::vector(bias)))
                })?;
                take_over(graph, layer.result, sum);
            }
        }
        Ok(())
    }

    /// What a reader on integers reads for `value`. The result of a node on integers is rounded
    /// for all its readers, under its own name.
    fn round(
        &mut self,
        graph: &mut Graph,
        value: ValueId,
        source: NodeId,
    ) -> Result<ValueId, Error> {
        if let Some(&rounded) = self.rounded.get(&value) {
            return Ok(rounded);
        }
        let Some(parameters) = self.parameters.get(&value).filter(|_| self.rounds) else {
            return Ok(value);
        };
        let is_result = self.is_all_integer && self.integers.results.contains(&value);
        let source = if is_result { graph.producer(value).unwrap_or(source) } else { source };
        let exact = if is_result { divert(graph, value).unwrap_or(value) } else { value };
        // ONNX Runtime drops a clamp before a quantizer to fp8, as if that were unsigned.
        let may_be_clamped = |op: Op| matches!(op, Op::Clip | Op::Relu) || passes_scales_on(op);
        let is_at_risk = self.is_for_any_runtime
            && self.dtype == FP8
            && graph.producer(exact).is_some_and(|node| may_be_clamped(graph[node].kind()));
        let axes = graph[value].ty.rank().unwrap_or(4);
        let by_channel = |x: &Vec<f32>| along_channels(Tensor::vector(x), Layout::Image, axes);
        let factors = self.unfolded.get(&value).map(by_channel);
        let (codes, mut rounded) = add_nodes(graph, graph.place_after(exact), source, |builder| {
            let scale = builder.add_constant(Tensor::scalar(parameters.scales[0]));
            let zero =
                Tensor::from_bytes(self.dtype, &[], vec![parameters.zero_points[0] as u8].into());
            let zero = zero.ok().map(|zero| builder.add_constant(zero));
            let exact = if is_at_risk { shielded(builder, exact) } else { exact };
            let x = factors.clone().map_or(exact, |factors| op!(builder, Mul(exact, factors)));
            let codes = op!(builder, QuantizeLinear(x, scale, zero));
            let y = op!(builder, DequantizeLinear(codes, scale, zero));
            (codes, factors.map_or(y, |factors| op!(builder, Div(y, factors))))
        })?;
        if let (Some(first), Some(last)) = (graph.producer(codes), graph.producer(rounded)) {
            self.unrounded.roundings.push([first, last]);
        }
        if is_result {
            take_over(graph, value, rounded);
            rounded = value;
        }
        self.rounded.insert(value, rounded);
        Ok(rounded)
    }

    /// Quantizes all that lies between the layers.
    pub fn finish(mut self, graph: &mut Graph) -> Result<Unrounded, Error> {
        for node in std::mem::take(&mut self.integers.between) {
            for (index, operand) in data_operands(graph, node).enumerate().collect_vec() {
                let rounded = self.round(graph, operand, node)?;
                graph.set_use(Use::by_node(node, index), rounded);
            }
            self.layers.insert(node);
        }
        if !self.is_all_integer || !self.rounds {
            return Ok(self.unrounded);
        }
        for result in self.integers.results.clone() {
            if let Some(producer) = graph.producer(result) {
                self.round(graph, result, producer)?;
                self.shield_float_layers(graph, result)?;
            }
        }
        Ok(self.unrounded)
    }

    /// ONNX Runtime quantizes any layer between a DequantizeLinear and a QuantizeLinear, even through
    /// data movement, and with weights that may saturate.
    fn shield_float_layers(&self, graph: &mut Graph, value: ValueId) -> Result<(), Error> {
        let is_at_risk = |used: &Use| {
            let Some(node) = used.node().filter(|node| !self.layers.contains(node)) else {
                return false;
            };
            let op = graph[node].kind();
            op.is_linear_layer() || op == Op::AveragePool || passes_scales_on(op)
        };
        let uses = graph[value].uses().iter().copied().filter(is_at_risk).collect_vec();
        let Some(first) = uses.first().and_then(|used| used.node()) else { return Ok(()) };
        let shielded =
            add_nodes(graph, graph.place_after(value), first, |builder| shielded(builder, value))?;
        uses.into_iter().for_each(|used| graph.set_use(used, shielded));
        Ok(())
    }
}

/// Whether ONNX Runtime moves quantizers through the operator.
fn passes_scales_on(op: Op) -> bool {
    op.moves_data() || matches!(op, Op::MaxPool | Op::Resize)
}

/// `x` behind a node that changes nothing, and that no pattern of ONNX Runtime sees through.
fn shielded(builder: &mut NodeBuilder<'_>, x: ValueId) -> ValueId {
    op!(builder, Max(x, f64::from(f32::MIN)))
}

/// Gives a Conv or a Gemm its bias in the steps of its sums. An output whose weights are so small
/// that the bias would not fit gets a larger scale.
fn set_integer_bias(
    graph: &mut Graph,
    node: NodeId,
    bias: &[f32],
    input_scale: f32,
    codes: &mut Codes,
) -> Result<(), Error> {
    let own = codes.scales.to_vec::<f32>().unwrap_or_default();
    let enough = |(own, bias): (&f32, &f32)| own.max(bias.abs() / MAX_BIAS_STEPS / input_scale);
    let scales = izip!(&own, bias).map(enough).collect_vec();
    let by_output = |dtype: DType, scales: Vec<f32>| Parameters {
        dtype,
        zero_points: vec![0; scales.len()],
        scales,
        axis: Some(0),
    };
    if scales != own {
        // Towards zero, so that no pair of codes grows past its limit.
        let shares = by_output(DType::I8, izip!(&own, &scales).map(|(own, x)| own / x).collect());
        let shrink = |code: f64, share: f32, _| (code * f64::from(share)).trunc();
        codes.codes = shares.mapped(&codes.codes, DType::I8, shrink).unwrap_or(codes.codes.clone());
        codes.scales = Tensor::new(codes.scales.shape(), scales.iter().copied());
    }
    let steps = by_output(DType::I32, scales.iter().map(|scale| scale * input_scale).collect());
    let Some(integers) = steps.quantize(&Tensor::vector(bias)) else { return Ok(()) };
    let floats = add_nodes(
        graph,
        Place::Before(node),
        node,
        |builder| op!(builder, DequantizeLinear(integers, Tensor::vector(&steps.scales); axis = 0)),
    )?;
    let inputs = [graph[node].input(0), graph[node].input(1), Some(floats)];
    graph.set_inputs(node, inputs);
    Ok(())
}
