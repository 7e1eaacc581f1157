//! What it takes to run a result on its target.

use graphlathe_ir::{DType, Model, NodeId, Op};

use super::kind::TargetKind;

/// The oldest release that is tested, and the newest opset and IR version that it loads.
const OLDEST_RUNTIME: (&str, i64, i64) = ("1.22", 22, 10);
/// The first in which the operators of opset 23 are right on the CPU. In 1.23.0 a Llama gives NaN.
const TRANSFORMER_RUNTIME: (&str, i64, i64) = ("1.23.2", 23, 11);
/// Before this, the skip norms on CUDA keep their variance in fp16.
const SKIP_NORM_RUNTIME: &str = "1.27";
/// Those whose kernels the tables list.
const CUDA_RUNTIME: &str = "1.30";
const CPU_RUNTIME: &str = "1.32";

impl TargetKind {
    /// The oldest runtime and device on which `result` is known to be right, as a phrase.
    pub(crate) fn needs(&self, result: &Model) -> Option<String> {
        let graph = &result.graph;
        let has_type = |dtype| graph.values().any(|x| graph[x].ty.leaf_dtype() == Some(dtype));
        let capability = if has_type(DType::BF16) { "8.0" } else { "7.5" };
        let gpu = format!("a GPU of compute capability {capability} or more");
        Some(match self {
            TargetKind::Onnx | TargetKind::Custom(_) => return None,
            TargetKind::OrtCpu => {
                format!("ONNX Runtime {} or later", first_to_load(result).unwrap_or(CPU_RUNTIME))
            }
            TargetKind::OrtCuda => {
                let release = first_on_cuda(result, has_type(DType::BF16));
                format!("ONNX Runtime {release} or later, and {gpu}")
            }
            TargetKind::OrtWebGpu => {
                let feature =
                    if has_type(DType::F16) { ", and a device with shader-f16" } else { "" };
                format!("ONNX Runtime's WebGPU provider as of its plugin 0.5{feature}")
            }
            TargetKind::TensorRt => format!(
                "a strongly typed network in a TensorRT that parses opset {}, and {gpu}",
                result.opset()?
            ),
        })
    }
}

/// `None` if the model is newer than both releases.
fn first_to_load(model: &Model) -> Option<&'static str> {
    let loads = |&(_, opset, ir_version): &(&str, i64, i64)| {
        model.opset().unwrap_or(0) <= opset && model.info.ir_version <= ir_version
    };
    // In the oldest release, GatherBlockQuantized has no attribute `bits`.
    let graph = &model.graph;
    let has_bits = |node: NodeId| {
        graph[node].op.is(Op::MsGatherBlockQuantized) && graph[node].attribute("bits").is_some()
    };
    let too_old = usize::from(graph.walk().into_iter().any(has_bits));
    let mut releases = [OLDEST_RUNTIME, TRANSFORMER_RUNTIME].into_iter().skip(too_old);
    releases.find(loads).map(|(release, ..)| release)
}

fn first_on_cuda(model: &Model, has_bf16: bool) -> &'static str {
    let graph = &model.graph;
    // Kernels for bf16, and for the operators of opset 22 and later, came over several releases.
    if has_bf16 || model.opset() >= Some(OLDEST_RUNTIME.1) {
        return CUDA_RUNTIME;
    }
    let Some(release) = first_to_load(model) else { return CUDA_RUNTIME };
    let is_half_skip_norm = |node: NodeId| {
        let is_skip_norm = matches!(
            graph[node].op.id(),
            Op::MsSkipLayerNormalization | Op::MsSkipSimplifiedLayerNormalization
        );
        is_skip_norm && graph[node].results().any(|x| graph[x].ty.dtype() == Some(DType::F16))
    };
    if graph.walk().into_iter().any(is_half_skip_norm) { SKIP_NORM_RUNTIME } else { release }
}
