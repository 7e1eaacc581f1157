//! Weights are fed to the runtime like inputs. It then neither parses nor copies them, and the
//! limit of 2 GiB on a model's message does not apply.

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{DType, Graph, Model, Names, Op, Source, Weight};

/// Smaller weights stay in the model, where the runtime's shape inference can read them.
const DETACH_FROM: usize = 8192;

/// The model with its large weights as inputs, and their values. Notes are dropped.
pub(crate) fn detach_weights(model: &Model) -> (Model, Feeds) {
    let mut skeleton = model.clone();
    let graph = &mut skeleton.graph;
    let mut detached = Vec::new();
    for value in graph.values().collect::<Vec<_>>() {
        graph[value].notes = None;
        let Some(Weight::Dense(tensor)) = graph[value].weight.clone() else { continue };
        let plain = tensor.dtype() != DType::Str && tensor.dtype().bits() >= 8;
        // This kernel only quantizes its activations, as it does for users, if its weights are constant.
        let is_packed = graph.consumers(value).any(|node| graph[node].op.is(Op::MsMatMulNBits));
        if tensor.byte_len() < DETACH_FROM || !plain || is_packed || graph.is_output(value) {
            continue;
        }
        match graph[value].source() {
            Source::Constant => drop(graph.make_input(value, Graph::MAIN)),
            _ if graph[value].block() == Graph::MAIN => graph[value].weight = None,
            _ => continue,
        }
        detached.push((value, tensor));
    }
    for node in graph.walk() {
        graph[node].notes = None;
    }
    let names = Names::scoped(graph);
    let weights =
        detached.into_iter().map(|(value, tensor)| (names[value].clone(), tensor)).collect();
    (skeleton, weights)
}
