//! The last touches, and what the user should know about the runtimes.

use graphlathe_ir::{DType, Graph, Model, NodeId, Opsets, Place, Source, Type, Use, name};
use graphlathe_passes::sanitize::dead_code::remove_dead;
use graphlathe_rewrite::{Context, Error, Form};
use itertools::Itertools;

use super::emit::{int32s, sizes};
use super::kernels::KERNELS;
use super::{DOMAIN, dialect, quantize};

/// The most axes that onert's interface can describe.
const ONERT_RANK: usize = 6;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    // A legalized model may have been read before the dialect was registered.
    for node in
        graph.walk().into_iter().filter(|&node| graph[node].op.domain() == DOMAIN).collect_vec()
    {
        graph[node].op = dialect::op(graph[node].op.name());
    }
    copy_outputs(graph)?;
    remove_dead(graph);
    graph.update_ports(Graph::MAIN, |_, own| own.clone());
    let ports = graph.inputs().iter().chain(graph.outputs());
    let ports = ports.filter_map(|port| onert_rejects(&port.declared));
    let onert = graph.nodes(Graph::MAIN).filter_map(|node| onert_lacks(graph, node));
    let litert = graph.nodes(Graph::MAIN).filter_map(|node| litert_lacks(graph, node));
    let (onert, litert) = (onert.chain(ports).unique().join(", "), litert.unique().join(", "));
    for (runtime, gaps) in [("onert", onert), ("LiteRT", litert)] {
        if !gaps.is_empty() {
            context.note(format!("{runtime} has no kernel for these: {gaps}"));
        }
    }
    model.opsets = Opsets(vec![(DOMAIN.into(), 1)]);
    context.form = Form::Typed;
    Ok(())
}

/// Each output must be written by an operator and read by none: onert reuses the memory of one
/// that is read, and returns what it then holds.
fn copy_outputs(graph: &mut Graph) -> Result<(), Error> {
    for index in 0..graph.outputs().len() {
        let value = graph.outputs()[index].value();
        let (label, ty) = (graph[value].name.clone(), graph[value].ty.clone());
        let shape = sizes(graph, value).map_err(|_| {
            Error::Refused(format!("the output {label:?}, {ty}, is empty, huge or not fixed"))
        })?;
        if graph[value].uses().len() == 1 && graph.producer(value).is_some() {
            continue;
        }
        // If it is listed twice, the first copy takes the name.
        if graph[value].source() != Source::Input {
            graph[value].name = name!("{label}/value");
        }
        let shape = graph.add_constant(Graph::MAIN, name!("{label}/shape"), int32s(&shape));
        let (end, op) = (Place::End(Graph::MAIN), dialect::op("RESHAPE"));
        let copy = graph.add_op(end, op, &[value, shape], Vec::new(), (label, ty));
        graph.set_use(Use::by_block(Graph::MAIN, index), copy);
    }
    Ok(())
}

fn onert_rejects(port: &Type) -> Option<String> {
    match port.fixed_shape()? {
        shape if shape.contains(&0) => Some("an empty input".into()),
        shape => (shape.len() > ONERT_RANK)
            .then(|| format!("an input or output of over {ONERT_RANK} axes")),
    }
}

fn onert_lacks(graph: &Graph, id: NodeId) -> Option<String> {
    let (node, name) = (&graph[id], dialect::name(graph, id));
    let data = node.input(usize::from(matches!(name, "SELECT_V2" | "SPLIT")))?;
    let (dtype, result) = (graph[data].ty.dtype()?, graph[node.output(0)?].ty.dtype()?);
    let kernel = KERNELS.iter().find(|kernel| kernel.circle == name.trim_end_matches("V2"));
    match name {
        _ if dtype == DType::I16 || result == DType::I16 => Some("anything on i16".into()),
        "TOPK_V2" => Some(name.into()),
        "CAST" if result == DType::I8 => Some("CAST to i8".into()),
        _ if quantize::is_quantized(graph, data) && name != "CAST" => None,
        _ => kernel
            .filter(|kernel| !kernel.dtypes.contains(&dtype))
            .map(|_| format!("{name} on {dtype}")),
    }
}

fn litert_lacks(graph: &Graph, node: NodeId) -> Option<String> {
    let weights = graph[graph[node].input(1)?].ty.as_tensor()?;
    let per_channel = weights.quantization.as_ref()?.axis.is_some();
    (per_channel && weights.dtype == Some(DType::U8))
        .then(|| format!("{} with a zero point for each channel", dialect::name(graph, node)))
}
