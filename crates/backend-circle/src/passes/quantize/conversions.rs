//! Replaces DequantizeLinear and QuantizeLinear. Each function gives `None` if Circle has no form for
//! its node.

use graphlathe_ir::{DType, NodeId, Source, Tensor, ValueId};
use graphlathe_quantize::Parameters;

use super::kernels::{Kind, sole_source};
use super::operators::compute_on_integers;
use super::parameters::parameters_of;
use super::sweep::{Sweep, Weight};
use crate::opcode::Opcode;

pub fn dequantize(sweep: &mut Sweep<'_>, node: NodeId) -> Option<()> {
    let x = sweep[node].input(0)?;
    let real = sweep[node].output(0)?;
    let parameters = parameters_of(sweep, node).ok()?;
    let own = Parameters::of_value(sweep, x);
    let stored = if own.as_ref() == Some(&parameters) {
        sweep.original(x)
    } else if let Some(data) = sweep.constant(x) {
        if parameters.axis.is_some() {
            return dequantize_by_channel(sweep, Weight { data, parameters }, real);
        }
        sweep.quantized_constant(x, data, &parameters)
    } else if own.is_none() && sweep[x].source() == Source::Input {
        sweep.set_parameters(x, &parameters);
        x
    } else {
        let relabelled = sweep.quantized_value(x, &parameters);
        sweep.copy(x, relabelled)?;
        relabelled
    };
    sweep.define(Opcode::DEQUANTIZE, &[stored], Vec::new(), &[real]);
    Some(())
}

/// Defines `real` by arithmetic, since onert's DEQUANTIZE reads one scale only. These nodes are left
/// dead if the layers that use the weight take it as it is stored.
fn dequantize_by_channel(sweep: &mut Sweep<'_>, weight: Weight, real: ValueId) -> Option<()> {
    let Weight { data, parameters } = &weight;
    let mut shape = vec![1; data.shape().len()];
    shape[parameters.axis?] = parameters.scales.len();
    let ty = sweep[real].ty.clone();

    let unscaled = Parameters::per_tensor(parameters.dtype, 1.0, 0);
    let stored = sweep.quantized_constant(real, data.clone(), &unscaled);
    let mut steps = sweep.new_value(real, ty.clone());
    sweep.define(Opcode::DEQUANTIZE, &[stored], Vec::new(), &[steps]);
    if parameters.zero_points.iter().any(|&zero| zero != 0) {
        let zeros = Tensor::from_i64s(DType::F32, &shape, parameters.zero_points.clone())?;
        let zeros = sweep.new_constant(real, zeros);
        let centred = sweep.new_value(real, ty);
        sweep.define(Opcode::SUB, &[steps, zeros], Vec::new(), &[centred]);
        steps = centred;
    }
    let scales = sweep.new_constant(real, Tensor::new(&shape, parameters.scales.clone()));
    sweep.define(Opcode::MUL, &[steps, scales], Vec::new(), &[real]);
    sweep.per_channel_weights.insert(real, weight);
    Some(())
}

pub fn quantize(sweep: &mut Sweep<'_>, node: NodeId) -> Option<()> {
    let real = sweep[node].input(0)?;
    let result = sweep[node].output(0)?;
    let wanted = parameters_of(sweep, node).ok()?;
    if let Some(data) = sweep.constant(real) {
        sweep.graph_mut().set_weight(result, wanted.quantize(&data)?.into());
        return Some(());
    }
    sweep.set_parameters(result, &wanted);
    if let Some(source) = sole_source(sweep, real, |kind| kind != Kind::Moves) {
        sweep.origin = source;
        if compute_on_integers(sweep, source, &wanted, result).is_some() {
            return Some(());
        }
        sweep.origin = node;
    }
    match sweep.stored(real) {
        Some(stored) if sweep.constant(stored).is_none() => sweep.requantize(stored, result),
        _ => sweep.requantize(real, result),
    }
}
