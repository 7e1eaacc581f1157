//! Inference through the subgraphs of If, Loop, Scan and SequenceMap.

use std::sync::Arc;

use super::fresh::{forget_fresh, name_unknowns};
use super::labels::without_labels;
use super::outcome::{Outcome, Stop, normal_axis, require, unify};
use super::site::{Fact, Findings};
use crate::{BlockId, DType, Dim, Graph, NodeId, Op, Type};

/// How often a loop's body is inferred with the shapes of its state, before those are given up.
const ATTEMPTS: usize = 3;
/// Deeper loops give the shapes up at once, since each attempt repeats those of the loops inside.
const MAX_ATTEMPT_DEPTH: usize = 4;

/// Infers one node that has subgraphs.
pub(super) struct ControlFlow<'a> {
    /// Infers the nodes of a subgraph whose inputs have their types.
    pub infer_block: &'a mut dyn FnMut(&mut Graph, BlockId),
    /// Whether branches get constraints of their own.
    pub branches_learn: bool,
}

/// The types of a loop's results, without the axis that counts the iterations.
struct LoopTypes {
    /// Those of the values that are carried from one iteration to the next.
    state: Vec<Type>,
    /// Those of the values that each iteration adds to a stack.
    scanned: Vec<Type>,
}

impl ControlFlow<'_> {
    pub fn infer(&mut self, graph: &mut Graph, node: NodeId) -> (Findings, Outcome) {
        let first_fresh = graph.fresh_symbols;
        let types = match (graph[node].op.id(), graph[node].body("body")) {
            (Op::If, _) => self.branches(graph, node),
            (Op::Loop, Some(body)) => self.loop_results(graph, node, body),
            (Op::Scan, Some(body)) => self.scan(graph, node, body),
            (Op::SequenceMap, Some(body)) => self.sequence_map(graph, node, body),
            _ => Err(Stop::NoRule),
        };
        match types {
            // A symbol made up inside a subgraph has another value on each run of it.
            Ok(types) => {
                let facts = types.iter().map(|ty| fact(forget_fresh(ty, first_fresh))).collect();
                (Findings { facts, ..Findings::default() }, Ok(()))
            }
            Err(stop) => {
                for block in graph[node].blocks().collect::<Vec<_>>() {
                    let inputs: Vec<_> = graph[block]
                        .inputs()
                        .iter()
                        .map(|port| without_labels(&port.declared))
                        .collect();
                    let _ = self.body(graph, block, &inputs);
                }
                (Findings::default(), Err(stop))
            }
        }
    }

    /// Infers a block on inputs of the given types, and returns the types of its outputs.
    fn body(&mut self, graph: &mut Graph, block: BlockId, inputs: &[Type]) -> Outcome<Vec<Type>> {
        let ports = graph[block].inputs().to_vec();
        require(ports.len() >= inputs.len(), || {
            format!("its subgraph takes {} inputs, but is given {}", ports.len(), inputs.len())
        })?;
        for (port, ty) in ports.iter().zip(inputs) {
            let ty = if *ty == Type::Unknown { port.declared.with_shape(None) } else { ty.clone() };
            graph[port.value()].ty = name_unknowns(graph, ty);
        }
        (self.infer_block)(graph, block);
        Ok(graph[block].outputs().iter().map(|port| graph[port.value()].ty.clone()).collect())
    }

    fn branches(&mut self, graph: &mut Graph, node: NodeId) -> Outcome<Vec<Type>> {
        let [Some(then_block), Some(else_block)] =
            ["then_branch", "else_branch"].map(|name| graph[node].body(name))
        else {
            return Err(Stop::Unknown);
        };
        let then = self.branch(graph, node, then_block)?;
        let otherwise = self.branch(graph, node, else_block)?;
        for (a, b) in then.iter().zip(&otherwise) {
            let differ = matches!((a.leaf_dtype(), b.leaf_dtype()), (Some(a), Some(b)) if a != b);
            require(!differ, || format!("one branch gives {a}, and the other {b}"))?;
        }
        // Each branch spells its sizes by what it knows, so one spelling may serve both.
        let common = |a: &Dim, b: &Dim| {
            if graph.constraints(else_block).simplify(a) == *b {
                a.clone()
            } else if graph.constraints(then_block).simplify(b) == *a {
                b.clone()
            } else {
                Dim::Unknown
            }
        };
        Ok(match graph.taken_branch(node) {
            Some(block) if block == then_block => then,
            Some(_) => otherwise,
            None => then.iter().zip(&otherwise).map(|(a, b)| a.join_by(b, common)).collect(),
        })
    }

    /// What the nodes of a branch require only holds inside it.
    fn branch(&mut self, graph: &mut Graph, node: NodeId, block: BlockId) -> Outcome<Vec<Type>> {
        let outer = graph.constraints(graph[node].block());
        if !graph[block].constraints.as_ref().is_some_and(|own| own.extends(outer)) {
            graph[block].constraints =
                if self.branches_learn { Some(Arc::new(outer.for_branch())) } else { None };
        }
        let types = self.body(graph, block, &[])?;
        check_result_count(graph, node, types.len())?;
        // A symbol carries its lower bound, which may be higher here than outside.
        let outside = |dim: &Dim| dim.substitute(&|name| Some(Dim::symbol(name.clone())));
        Ok(types.iter().map(|ty| ty.map_dims(outside)).collect())
    }

    /// Widens the types of the state until they hold on every iteration. The state is the range
    /// `state` of `inputs`, and starts at `first_output` among the body's outputs.
    fn fixed_point(
        &mut self,
        graph: &mut Graph,
        body: BlockId,
        mut inputs: Vec<Type>,
        state: std::ops::Range<usize>,
        first_output: usize,
    ) -> Outcome<LoopTypes> {
        let attempts = if graph.ancestors(body).count() > MAX_ATTEMPT_DEPTH { 0 } else { ATTEMPTS };
        for attempt in 0.. {
            if attempt == attempts {
                for ty in &mut inputs[state.clone()] {
                    *ty = ty.with_shape(None);
                }
            }
            let outputs = self.body(graph, body, &inputs)?;
            let Some(next) = outputs.get(first_output..first_output + state.len()) else {
                let count = outputs.len();
                let message = format!("its body gives {count} outputs, too few for its state");
                return Err(Stop::Invalid(message));
            };
            let widen = |(ty, next): (&Type, &Type)| match next {
                Type::Unknown => ty.with_shape(None),
                _ => next.join(ty),
            };
            let joined: Vec<_> = inputs[state.clone()].iter().zip(next).map(widen).collect();
            let same_dims =
                |(a, b): (&Type, &Type)| a.leaf().map(|t| &t.shape) == b.leaf().map(|t| &t.shape);
            if attempt == attempts || joined.iter().zip(&inputs[state.clone()]).all(same_dims) {
                let results = joined.iter().zip(next).map(|(ty, next)| match (ty, next) {
                    (Type::Optional(inner), Type::Tensor(_) | Type::Sequence(_)) => {
                        (**inner).clone()
                    }
                    _ => ty.clone(),
                });
                let scanned = outputs[first_output + state.len()..].to_vec();
                return Ok(LoopTypes { state: results.collect(), scanned });
            }
            inputs.splice(state.clone(), joined);
        }
        Err(Stop::Unknown)
    }

    fn loop_results(
        &mut self,
        graph: &mut Graph,
        node: NodeId,
        body: BlockId,
    ) -> Outcome<Vec<Type>> {
        let mut inputs = operand_types(graph, node);
        require(inputs.len() >= 2, || {
            "it needs a trip count and a condition, even if empty".into()
        })?;
        // Runtimes give the counter and the condition the rank that the body declares.
        let rank =
            |index: usize| graph[body].inputs().get(index).and_then(|port| port.declared.rank());
        for (index, dtype) in [DType::I64, DType::Bool].into_iter().enumerate() {
            inputs[index] =
                Type::of(Some(dtype), rank(index).map(|rank| vec![Dim::ONE; rank].into()));
        }
        let state = 2..inputs.len();
        let LoopTypes { state: mut types, scanned } =
            self.fixed_point(graph, body, inputs, state, 1)?;
        let trips = trip_count(graph, node, body);
        types.extend(scanned.iter().map(|ty| {
            // With no iteration there is nothing to take the other sizes from.
            let ty = if trips.bounds().0 > 0 {
                ty.clone()
            } else {
                ty.map_dims(|dim| dim.fixed().map_or(Dim::Unknown, Dim::Fixed))
            };
            ty.with_shape(
                ty.shape().map(|shape| std::iter::once(&trips).chain(shape).cloned().collect()),
            )
        }));
        check_result_count(graph, node, types.len())?;
        Ok(types)
    }

    fn scan(&mut self, graph: &mut Graph, node: NodeId, body: BlockId) -> Outcome<Vec<Type>> {
        let mut inputs = operand_types(graph, node);
        let batched = graph[node].op.schema().is_some_and(|schema| schema.since < 9);
        let mut batch = Dim::Unknown;
        if batched {
            inputs.drain(..inputs.len().min(1));
            for ty in &mut inputs {
                batch = unify(&batch, &remove_axis(ty, 0)?, "the batch sizes")?;
            }
        }
        let scanned = graph[node].int("num_scan_inputs").and_then(|n| usize::try_from(n).ok());
        let state = scanned.and_then(|scanned| inputs.len().checked_sub(scanned));
        let state = state.ok_or_else(|| Stop::Invalid("num_scan_inputs is out of range".into()))?;
        let axis = |graph: &Graph, name, index| {
            graph[node].ints(name).and_then(|axes| axes.get(index).copied()).unwrap_or(0)
        };
        let mut length = Dim::Unknown;
        for (index, ty) in inputs[state..].iter_mut().enumerate() {
            length = unify(
                &length,
                &remove_axis(ty, axis(graph, "scan_input_axes", index))?,
                "the scanned lengths",
            )?;
        }
        let LoopTypes { state: mut types, scanned: outputs } =
            self.fixed_point(graph, body, inputs, 0..state, 0)?;
        for (index, ty) in outputs.iter().enumerate() {
            types.push(insert_axis(ty, axis(graph, "scan_output_axes", index), &length)?);
        }
        if batched {
            types = types.iter().map(|ty| insert_axis(ty, 0, &batch)).collect::<Outcome<_>>()?;
        }
        check_result_count(graph, node, types.len())?;
        Ok(types)
    }

    fn sequence_map(
        &mut self,
        graph: &mut Graph,
        node: NodeId,
        body: BlockId,
    ) -> Outcome<Vec<Type>> {
        let inputs: Vec<_> =
            operand_types(graph, node).iter().map(|ty| ty.inner().unwrap_or(ty).clone()).collect();
        let outputs = self.body(graph, body, &inputs)?;
        check_result_count(graph, node, outputs.len())?;
        Ok(outputs.into_iter().map(|ty| Type::Sequence(Arc::new(ty))).collect())
    }
}

fn fact(ty: Type) -> Fact {
    Fact { ty, contents: None }
}

fn operand_types(graph: &Graph, node: NodeId) -> Vec<Type> {
    graph[node]
        .inputs()
        .iter()
        .map(|input| input.map_or(Type::Unknown, |value| graph[value].ty.clone()))
        .collect()
}

fn check_result_count(graph: &Graph, node: NodeId, given: usize) -> Outcome {
    let wanted = graph[node].outputs().len();
    require(given == wanted, || format!("it has {wanted} outputs, but its subgraph gives {given}"))
}

/// Known only if nothing can end the loop early.
fn trip_count(graph: &Graph, node: NodeId, body: BlockId) -> Dim {
    let is_true = |value| graph.ints(value).as_deref() == Some(&[1]);
    let stays_true = graph[body].outputs().first().is_some_and(|port| {
        let copy = graph.producer(port.value()).filter(|&n| graph[n].op.id() == Op::Identity);
        let value = copy.and_then(|copy| graph[copy].input(0)).unwrap_or(port.value());
        is_true(value)
            || graph[body].inputs().get(1).is_some_and(|condition| condition.value() == value)
    });
    let limit = graph[node].input(0).and_then(|limit| graph[limit].contents.as_deref());
    match limit {
        Some([limit]) if stays_true && graph[node].input(1).is_none_or(is_true) => limit.maximum(0),
        _ => Dim::Unknown,
    }
}

fn remove_axis(ty: &mut Type, axis: i64) -> Outcome<Dim> {
    let Some(mut shape) = ty.shape().map(<[Dim]>::to_vec) else { return Ok(Dim::Unknown) };
    let size = shape.remove(normal_axis(axis, shape.len())?);
    *ty = ty.with_shape(Some(shape.into()));
    Ok(size)
}

fn insert_axis(ty: &Type, axis: i64, size: &Dim) -> Outcome<Type> {
    let Some(mut shape) = ty.shape().map(<[Dim]>::to_vec) else { return Ok(ty.clone()) };
    shape.insert(normal_axis(axis, shape.len() + 1)?, size.clone());
    Ok(ty.with_shape(Some(shape.into())))
}
