//! True fp16 and bf16 rounding on a runtime that has none.
//!
//! ONNX Runtime's CPU provider computes chains of fp16 operators in fp32, which hides overflow,
//! and has few bf16 kernels. So the model is widened to f32, and each value that had a half type
//! is cast to that type and back. This models a device that stores tensors in the half type and
//! accumulates in f32 within an operator.

use graphlathe_ir::evaluate::{Datum, Evaluator};
use graphlathe_ir::{
    DType, Graph, Model, NodeId, Op, Operator, Opsets, Place, Source, Tensor, Type, Use, User,
    ValueId, attrs, name,
};
use graphlathe_passes::halves::{half_type, widen};

use crate::error::Error;

pub(crate) fn has_half_type(graph: &Graph) -> bool {
    graph.values().any(|value| half_type(&graph[value].ty).is_some())
}

pub(super) fn has_bf16(graph: &Graph) -> bool {
    graph.values().any(|value| graph[value].ty.leaf_dtype() == Some(DType::BF16))
}

/// Rewrites a typed model without functions, so that it holds f32 values and rounds them itself.
pub fn round_everywhere(model: &mut Model) {
    let Model { graph, opsets, .. } = model;
    // A copy of rounded values is rounded already.
    let rounds = |value: ValueId| match graph[value].source() {
        _ if graph[value].ty.as_tensor().is_none() => false,
        Source::Node(node) => {
            !graph[node].op.id().selects() && graph[node].blocks().next().is_none()
        }
        source => source == Source::Input && graph[value].block() == Graph::MAIN,
    };
    let rounded: Vec<_> = graph
        .values()
        .filter_map(|value| Some((value, half_type(&graph[value].ty).filter(|_| rounds(value))?)))
        .collect();
    graph.walk().into_iter().for_each(|node| disarm_cast(graph, opsets, node));
    widen(graph);
    rounded.into_iter().for_each(|(value, dtype)| round(graph, opsets, value, dtype));
}

/// ONNX Runtime merges chains of casts even with optimisations off, which would skip a rounding.
fn disarm_cast(graph: &mut Graph, opsets: &Opsets, node: NodeId) {
    let is_narrow_float = |value: ValueId| {
        graph[value].ty.dtype().is_some_and(|dtype| dtype.is_half() || dtype == DType::F32)
    };
    if graph[node].op.id() == Op::Cast
        && graph[node].operands().chain(graph[node].results()).all(is_narrow_float)
    {
        graph[node].op = opsets.resolve("", "Identity");
        graph[node].set_attributes(Vec::new());
    }
}

/// Makes the users of an f32 value see it rounded to `dtype`. A node's result keeps its name.
fn round(graph: &mut Graph, opsets: &Opsets, value: ValueId, dtype: DType) {
    let (stem, ty, uses) =
        (graph[value].name.clone(), graph[value].ty.clone(), graph[value].uses().to_vec());
    let cast = opsets.resolve("", "Cast");
    let narrow = graph.add_op(
        graph.place_after(value),
        cast.clone(),
        &[value],
        attrs![to = dtype],
        (name!("{stem}:{dtype}"), ty.with_dtype(dtype)),
    );
    let rounded = graph.add_op(
        graph.place_after(narrow),
        cast,
        &[narrow],
        attrs![to = DType::F32],
        (name!("{stem}:rounded"), ty),
    );
    // An input that is also an output must keep its name there.
    let is_input = graph.producer(value).is_none();
    let reads = |used: &Use| !is_input || used.user != User::Block(Graph::MAIN);
    uses.into_iter().filter(reads).for_each(|used| graph.set_use(used, rounded));
    if graph.producer(value).is_some() {
        (graph[value].name, graph[rounded].name) = (name!("{stem}:exact"), stem);
    }
}

/// Fails if the evaluator drops the casts, as a check that cannot see overflow would pass anything.
pub(crate) fn check_evaluator(evaluator: &dyn Evaluator) -> Result<(), Error> {
    let mut model = Model { opsets: Opsets(vec![("".into(), 17)]), ..Model::default() };
    model.info.ir_version = 8;
    let (graph, end) = (&mut model.graph, Place::End(Graph::MAIN));
    graph[Graph::MAIN].name = "rounding".into();
    let x = graph.add_input(Graph::MAIN, "x", Type::tensor(DType::F32, [3]));
    let dtypes = [DType::F16, DType::BF16];
    for dtype in dtypes {
        let ty = Type::tensor(dtype, [3]);
        let y = graph.add_op(
            end,
            Operator::resolve("", "Cast", 17),
            &[x],
            attrs![to = dtype],
            (name!("{dtype}"), ty.clone()),
        );
        graph.add_output(Graph::MAIN, y, ty);
    }
    round_everywhere(&mut model);
    let samples = Tensor::vector(&[1.0f32 / 3.0, 70_000.0, 2e-8]);
    let run = evaluator
        .load(&model)
        .and_then(|mut session| session.run(&vec![("x".into(), samples.clone())]));
    let expected = dtypes
        .into_iter()
        .filter_map(|dtype| samples.converted(dtype)?.converted(DType::F32))
        .map(Datum::Tensor);
    if run.map_err(Error::evaluating("a test of rounding"))?.into_iter().eq(expected) {
        return Ok(());
    }
    Err(Error::refused(format!(
        "{} does not round as fp16 and bf16 do, so it cannot check such a model",
        evaluator.describe()
    )))
}
