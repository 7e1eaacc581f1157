//! Writes a choice of forms into the graph.
//!
//! A value that stays keeps its id and its name: a new node takes it over from the old one.

mod dynamic;
mod fixed;
mod nodes;
mod tables;
mod weights;

use graphlathe_ir::{Graph, NodeId, Place, Tensor, ValueId, op};
use graphlathe_lowering::branch_on_levels;
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_quantize::{Layout, Transform, rotation_matrix};
use graphlathe_rewrite::{Error, QuantizedKernels};
use itertools::izip;
use rustc_hash::FxHashMap;

use super::fitted::{Codes, Fit, Fitted};
use super::fold::Fold;
use super::form::Form;
use super::layer::Layer;
use super::unit::{Matrix, Unit};
use nodes::{add_nodes, along_channels};

/// What a graph is written for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// To be the result.
    Result,
    /// To measure some units. No value changes its meaning, and what is dead stays.
    Probe {
        /// Whether fixed scales are used, as they are for inputs of the usual level.
        at_usual_level: bool,
    },
}

/// All that a choice of forms refers to.
#[derive(Clone, Copy)]
pub(super) struct Emitter<'a> {
    pub units: &'a [Unit],
    pub fit: &'a Fit,
    pub kernels: &'a QuantizedKernels,
}

impl Emitter<'_> {
    pub fn apply(&self, graph: &mut Graph, forms: &[Form], purpose: Purpose) -> Result<(), Error> {
        let chosen = izip!(self.units, &self.fit.units, forms);
        let chosen = chosen.filter_map(|(unit, fit, &form)| Some((unit, fit.get(form)?)));
        let chosen: Vec<_> = chosen.collect();
        let mut edit = Edit {
            graph,
            kernels: self.kernels,
            left_to_do: FxHashMap::default(),
            output_factors: FxHashMap::default(),
            value_factors: FxHashMap::default(),
            transformed: FxHashMap::default(),
        };
        // Found first, while the graph is as it was fitted.
        let folds: Vec<_> = chosen.iter().map(|(unit, _)| Fold::of(edit.graph, unit)).collect();
        let rounds = purpose != Purpose::Probe { at_usual_level: false };
        let mut scales =
            fixed::Scales::new(edit.graph, self.fit, self.kernels.activations, &chosen, rounds);
        if purpose != Purpose::Result {
            self.assume_folds(edit.graph, &mut scales);
        }
        for (&(unit, fitted), fold) in chosen.iter().zip(folds) {
            edit.fold(unit, &fitted.transform, fold.filter(|_| purpose == Purpose::Result));
        }
        scales.settle(edit.graph, &edit.value_factors);

        for &(unit, fitted) in &chosen {
            edit.transformed.clear();
            for (index, matrix) in unit.matrices.iter().enumerate() {
                match fitted.matrices.get(index) {
                    Some(codes) => edit.write(matrix, fitted, codes, &mut scales)?,
                    None => weights::store_in_fp16(edit.graph, matrix)?,
                }
            }
        }
        let unrounded = scales.finish(edit.graph)?;
        if purpose == Purpose::Result {
            remove_dead(graph);
            if !unrounded.roundings.is_empty() && !self.fit.levels.is_empty() {
                branch_on_levels(graph, &self.fit.levels, &unrounded);
            }
        }
        Ok(())
    }

    /// A probe quantizes a convolution's result as finely as the next one's fold would let it.
    fn assume_folds(&self, graph: &Graph, scales: &mut fixed::Scales<'_>) {
        for (unit, fit) in self.units.iter().zip(&self.fit.units) {
            let factors = fit.get(Form::Int8Static).and_then(|x| x.transform.factors.as_ref());
            if let (Some(factors), Some(fold)) = (factors, Fold::of(graph, unit)) {
                fold.values.iter().for_each(|&value| scales.assume_folded(value, factors));
            }
        }
    }
}

struct Edit<'a> {
    graph: &'a mut Graph,
    kernels: &'a QuantizedKernels,
    /// For each layer, the part of its transform that has not been folded.
    left_to_do: FxHashMap<NodeId, Transform>,
    /// What folds have multiplied the outputs of a weight by, and the channels of a value.
    output_factors: FxHashMap<ValueId, Vec<f32>>,
    value_factors: FxHashMap<ValueId, Vec<f32>>,
    /// The inputs that have been prepared for the layers of one unit, which share them.
    transformed: FxHashMap<ValueId, Operand>,
}

/// A layer's input, ready to be multiplied.
#[derive(Clone, Copy)]
enum Operand {
    Floats(ValueId),
    Bytes(dynamic::Bytes),
}

impl Edit<'_> {
    fn fold(&mut self, unit: &Unit, transform: &Transform, fold: Option<Fold>) {
        let mut left = transform.clone();
        if let Some(mut fold) = fold {
            if fold.takes_shift()
                && let Some(shift) = left.shift.take()
            {
                fold.shift(self.graph, &shift);
            }
            if let Some(factors) = left.factors.take() {
                fold.scale(self.graph, &factors);
                izip!(left.shift.iter_mut().flatten(), &factors).for_each(|(x, by)| *x *= by);
                self.value_factors.extend(fold.values.iter().map(|&x| (x, factors.clone())));
                self.output_factors.extend(fold.layer.as_ref().map(|x| (x.weight, factors)));
            }
            if left != *transform {
                fold.rename(self.graph);
            }
        }
        self.left_to_do.extend(unit.layers().map(|layer| (layer.node, left.clone())));
    }

    fn write(
        &mut self,
        matrix: &Matrix,
        fitted: &Fitted,
        codes: &Codes,
        scales: &mut fixed::Scales<'_>,
    ) -> Result<(), Error> {
        let form = fitted.form;
        let mut codes = weights::with_factors(codes, self.output_factors.get(&matrix.value));
        let mut operands = Vec::new();
        for layer in &matrix.layers {
            operands.push(self.operand(layer, fitted)?);
        }
        // With a fixed scale the noise is there at any level, so the mean error can be taken out.
        let is_corrected = |layer: &Layer| {
            let has_bias = layer.bias.is_some() || layer.layout == Layout::Image;
            fitted.transform.shift.is_some() || (form.is_static() && has_bias)
        };
        let bias_of = |layer: &Layer| {
            let bias = layer.bias(self.graph).and_then(|bias| bias.to_vec::<f32>());
            if !is_corrected(layer) {
                return bias;
            }
            let bias = bias.unwrap_or_else(|| vec![0.0; codes.correction.len()]);
            Some(izip!(bias, &codes.correction).map(|(bias, by)| bias + by).collect())
        };
        let biases: Vec<_> = matrix.layers.iter().map(bias_of).collect();

        let graph = &mut *self.graph;
        if let ([layer], [Operand::Floats(x)], [bias]) =
            (&matrix.layers[..], &operands[..], &biases[..])
            && form.is_static()
        {
            scales.quantize_layer(graph, layer, *x, fitted, &mut codes, bias.as_deref())?;
        }
        let stored = weights::Stored::add(graph, matrix, form, &codes, self.kernels);
        for &lookup in &matrix.lookups {
            tables::look_up(graph, lookup, &stored, &fitted.transform)?;
        }
        for (layer, operand, bias) in izip!(&matrix.layers, operands, biases) {
            match operand {
                Operand::Bytes(x) => dynamic::multiply(graph, layer, x, &stored, bias)?,
                Operand::Floats(x) if stored.is_packed_for_ort() => {
                    dynamic::multiply_blocks(graph, layer, x, &stored, bias)?;
                }
                Operand::Floats(_) if form.is_static() => {}
                Operand::Floats(x) => graph.set_use(layer.input_use(), x),
            }
        }
        if !form.is_dynamic() && !stored.is_packed_for_ort() {
            stored.replace_weight(graph)?;
        }
        Ok(())
    }

    /// The layer's input, transformed, and quantized if its scale comes from run time.
    fn operand(&mut self, layer: &Layer, fitted: &Fitted) -> Result<Operand, Error> {
        // In a subgraph, the layer that comes first need not be in the scope of the others.
        let is_shared = self.graph[layer.node].block() == Graph::MAIN;
        if is_shared && let Some(&operand) = self.transformed.get(&layer.input) {
            return Ok(operand);
        }
        let Transform { shift, factors, rotation } = &self.left_to_do[&layer.node];
        let axes = self.graph[layer.weight].ty.rank().unwrap_or(2);
        let by_channel = |x: &[f32]| along_channels(Tensor::vector(x), layer.layout, axes);
        let place =
            if is_shared { self.graph.place_after(layer.input) } else { Place::Before(layer.node) };
        let operand = add_nodes(self.graph, place, layer.node, |builder| {
            let mut x = layer.input;
            if let Some(shift) = shift {
                x = op!(builder, Sub(x, by_channel(shift)));
            }
            if let Some(factors) = factors {
                x = op!(builder, Mul(x, by_channel(factors)));
            }
            if let Some(size) = *rotation {
                x = nodes::rotate(builder, x, rotation_matrix(size));
            }
            match fitted.form {
                Form::Int8Dynamic => Operand::Bytes(dynamic::per_tensor(builder, x)),
                Form::Int8Tokens | Form::Int8Rotated => {
                    Operand::Bytes(dynamic::per_token(builder, x, fitted.zero_point))
                }
                _ => Operand::Floats(x),
            }
        })?;
        if is_shared {
            self.transformed.insert(layer.input, operand);
        }
        Ok(operand)
    }
}
