//! Makes a legalized model ready to be written, and notes what each runtime cannot run.

use graphlathe_ir::{DType, Graph, Model, NodeId, Opsets, Place, Source, Type, Use, name};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::{Context, Error, Form};
use itertools::Itertools;

use super::emit::int32s;
use super::kernels::KERNELS;
use super::matchers::sizes;
use super::refusal::Refusal;
use crate::opcode::{DOMAIN, DOMAIN_VERSION, Opcode};

/// The most axes that onert's interface can describe.
const ONERT_RANK: usize = 6;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    // A legalized model may have been read before the dialect was registered.
    for node in graph.walk() {
        if let Some(opcode) = Opcode::of(&graph[node]) {
            graph[node].op = opcode.into();
        }
    }
    copy_outputs(graph)?;
    remove_dead(graph);
    graph.update_ports(Graph::MAIN, |_, own| own.clone());
    note_missing_kernels(graph, context);
    model.opsets = Opsets(vec![(DOMAIN.into(), DOMAIN_VERSION)]);
    context.form = Form::Typed;
    Ok(())
}

/// Each output must be written by an operator and read by none: onert reuses the memory of one
/// that is read, and returns what it then holds.
fn copy_outputs(graph: &mut Graph) -> Result<(), Refusal> {
    for index in 0..graph.outputs().len() {
        let value = graph.outputs()[index].value();
        let label = graph[value].name.clone();
        let ty = graph[value].ty.clone();
        let Ok(shape) = sizes(graph, value) else {
            return Err(Refusal::OutputShape { name: label, ty });
        };
        if graph[value].uses().len() == 1 && graph.producer(value).is_some() {
            continue;
        }
        // If it is listed twice, the first copy takes the name.
        if graph[value].source() != Source::Input {
            graph[value].name = name!("{label}/value");
        }
        let shape = graph.add_constant(Graph::MAIN, name!("{label}/shape"), int32s(&shape));
        let end = Place::End(Graph::MAIN);
        let copy = graph.add_op(end, Opcode::RESHAPE, &[value, shape], Vec::new(), (label, ty));
        graph.set_use(Use::by_block(Graph::MAIN, index), copy);
    }
    Ok(())
}

fn note_missing_kernels(graph: &Graph, context: &mut Context<'_>) {
    let ports = graph.inputs().iter().chain(graph.outputs());
    let ports = ports.filter_map(|port| onert_rejects(&port.declared));
    let onert = graph.nodes(Graph::MAIN).filter_map(|node| onert_lacks(graph, node));
    let onert = onert.chain(ports).unique().join(", ");
    let litert = graph.nodes(Graph::MAIN).filter_map(|node| litert_lacks(graph, node));
    let litert = litert.unique().join(", ");
    for (runtime, gaps) in [("onert", onert), ("LiteRT", litert)] {
        if !gaps.is_empty() {
            context.note(format!("{runtime} has no kernel for these: {gaps}"));
        }
    }
}

/// What keeps onert from taking an input or output of this type.
fn onert_rejects(port: &Type) -> Option<String> {
    let shape = port.fixed_shape()?;
    if shape.contains(&0) {
        Some("an empty input".into())
    } else if shape.len() > ONERT_RANK {
        Some(format!("an input or output of over {ONERT_RANK} axes"))
    } else {
        None
    }
}

/// The kernel that a node needs, if onert does not have it.
fn onert_lacks(graph: &Graph, id: NodeId) -> Option<String> {
    let node = &graph[id];
    let opcode = Opcode::of(node);
    let data = node.input(opcode.map_or(0, Opcode::data_input))?;
    let dtype = graph[data].ty.dtype()?;
    let result = graph[node.output(0)?].ty.dtype()?;
    if dtype == DType::I16 || result == DType::I16 {
        return Some("anything on i16".into());
    }
    let opcode = opcode?;
    match opcode {
        Opcode::TOPK_V2 => return Some(opcode.to_string()),
        Opcode::CAST if result == DType::I8 => return Some(format!("{opcode} to i8")),
        _ => {}
    }
    // `circle-quantize` chooses only types that there are kernels for.
    let is_quantized = graph[data].ty.as_tensor()?.quantization.is_some();
    if is_quantized && opcode != Opcode::CAST {
        return None;
    }
    let listed_as = if opcode == Opcode::PADV2 { Opcode::PAD } else { opcode };
    let kernel = KERNELS.iter().find(|kernel| kernel.circle == listed_as)?;
    if kernel.dtypes.contains(&dtype) { None } else { Some(format!("{opcode} on {dtype}")) }
}

/// The kernel that a node needs, if LiteRT does not have it.
fn litert_lacks(graph: &Graph, node: NodeId) -> Option<String> {
    let weights = graph[graph[node].input(1)?].ty.as_tensor()?;
    let is_per_channel = weights.quantization.as_ref()?.axis.is_some();
    if !is_per_channel || weights.dtype != Some(DType::U8) {
        return None;
    }
    Some(format!("{} with a zero point for each channel", Opcode::of(&graph[node])?))
}
