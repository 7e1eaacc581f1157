//! Inference through subgraphs and function calls.

use std::sync::Arc;

use itertools::Itertools;

use super::site::{normal_axis, require, unify};
use super::{
    Fact, Findings, Inference, Outcome, Stop, fresh_number, name_unknowns, without_labels,
};
use crate::{BlockId, DType, Dim, Function, Graph, NodeId, Op, Place, Type, ValueId};

/// How often a loop's body is inferred with the shapes of its state, before those are given up.
const ATTEMPTS: usize = 3;
/// Deeper loops give the shapes up at once, since each attempt repeats those of the loops inside.
const MAX_ATTEMPT_DEPTH: usize = 4;

impl Inference<'_> {
    pub(super) fn control_flow(&mut self, graph: &mut Graph, node: NodeId) -> (Findings, Outcome) {
        let first_fresh = graph.fresh_symbols;
        let types = match (graph[node].op.id(), graph[node].body("body")) {
            (Op::If, _) => self.branches(graph, node),
            (Op::Loop, Some(body)) => self.repeat(graph, node, body),
            (Op::Scan, Some(body)) => self.scan(graph, node, body),
            (Op::SequenceMap, Some(body)) => self.map(graph, node, body),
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
        self.block(graph, block);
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
            let differ = a.leaf_dtype().zip(b.leaf_dtype()).is_some_and(|(a, b)| a != b);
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
            graph[block].constraints = self.branches_learn.then(|| Arc::new(outer.for_branch()));
        }
        let types = self.body(graph, block, &[])?;
        result_count(graph, node, types.len())?;
        // A symbol carries its lower bound, which may be higher here than outside.
        let outside = |dim: &Dim| dim.substitute(&|name| Some(Dim::symbol(name.clone())));
        Ok(types.iter().map(|ty| ty.map_dims(outside)).collect())
    }

    /// Finds types for the state that hold on every iteration. `inputs` and the body's outputs have
    /// the state at the given offsets. Returns the state's types and the outputs after the state.
    fn settle(
        &mut self,
        graph: &mut Graph,
        body: BlockId,
        mut inputs: Vec<Type>,
        state: std::ops::Range<usize>,
        first_output: usize,
    ) -> Outcome<(Vec<Type>, Vec<Type>)> {
        let attempts = if graph.ancestors(body).count() > MAX_ATTEMPT_DEPTH { 0 } else { ATTEMPTS };
        for attempt in 0.. {
            if attempt == attempts {
                inputs[state.clone()].iter_mut().for_each(|ty| *ty = ty.with_shape(None));
            }
            let outputs = self.body(graph, body, &inputs)?;
            let (next, rest) = outputs
                .get(first_output..)
                .and_then(|o| o.split_at_checked(state.len()))
                .ok_or_else(|| {
                    Stop::Invalid(format!(
                        "its body gives {} outputs, too few for its state",
                        outputs.len()
                    ))
                })?;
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
                return Ok((results.collect(), rest.to_vec()));
            }
            inputs.splice(state.clone(), joined);
        }
        Err(Stop::Unknown)
    }

    fn repeat(&mut self, graph: &mut Graph, node: NodeId, body: BlockId) -> Outcome<Vec<Type>> {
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
        let (mut types, scanned) = self.settle(graph, body, inputs, state, 1)?;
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
        result_count(graph, node, types.len()).map(|()| types)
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
        let (mut types, outputs) = self.settle(graph, body, inputs, 0..state, 0)?;
        for (index, ty) in outputs.iter().enumerate() {
            types.push(insert_axis(ty, axis(graph, "scan_output_axes", index), &length)?);
        }
        if batched {
            types = types.iter().map(|ty| insert_axis(ty, 0, &batch)).collect::<Outcome<_>>()?;
        }
        result_count(graph, node, types.len()).map(|()| types)
    }

    fn map(&mut self, graph: &mut Graph, node: NodeId, body: BlockId) -> Outcome<Vec<Type>> {
        let inputs: Vec<_> =
            operand_types(graph, node).iter().map(|ty| ty.inner().unwrap_or(ty).clone()).collect();
        let outputs = self.body(graph, body, &inputs)?;
        result_count(graph, node, outputs.len())?;
        Ok(outputs.into_iter().map(|ty| Type::Sequence(Arc::new(ty))).collect())
    }

    /// Infers a scratch copy of the function's body, as this node calls it.
    pub(super) fn call(
        &mut self,
        graph: &mut Graph,
        node: NodeId,
        function: &Function,
    ) -> (Findings, Outcome) {
        let mut scratch = Graph::default();
        scratch.fresh_symbols = graph.fresh_symbols;
        scratch[Graph::MAIN].constraints = graph[Graph::MAIN].constraints.clone();
        let mut argument = |value| {
            let copy = match graph.constant(value) {
                Some(tensor) => scratch.add_constant(Graph::MAIN, "", tensor),
                None => scratch.add_input(Graph::MAIN, "", graph[value].ty.clone()),
            };
            scratch[copy].contents = graph[value].contents.clone();
            copy
        };
        let arguments: Vec<_> =
            graph[node].inputs().iter().map(|input| input.map(&mut argument)).collect();
        let instance =
            scratch.instantiate(Place::End(Graph::MAIN), function, &graph[node], &arguments, "");
        let outer_errors = std::mem::take(&mut self.errors);
        let needed = std::mem::take(&mut self.needed);
        if scratch.sort().is_ok() {
            self.block(&mut scratch, Graph::MAIN);
        }
        self.needed = needed;
        let errors = std::mem::replace(&mut self.errors, outer_errors);
        graph.fresh_symbols = scratch.fresh_symbols;
        let result = |value: &Option<ValueId>| match *value {
            Some(value) => {
                Fact { ty: scratch[value].ty.clone(), contents: scratch[value].contents.clone() }
            }
            None => Fact::default(),
        };
        let outcome = errors
            .first()
            .map_or(Ok(()), |error| Err(Stop::Invalid(format!("in its function, {error}"))));
        let facts = instance.results.iter().map(result).collect();
        (Findings { facts, ..Findings::default() }, outcome)
    }
}

impl Graph {
    /// The branch that an If takes on every run that ends without an error, if that is known.
    pub fn taken_branch(&self, node: NodeId) -> Option<BlockId> {
        let then = self[node].body("then_branch")?;
        let otherwise = self[node].body("else_branch")?;
        match self.ints(self[node].input(0)?).as_deref() {
            Some([0]) => Some(otherwise),
            Some([_]) => Some(then),
            _ => [then, otherwise]
                .into_iter()
                .filter(|&block| !self[block].always_fails)
                .exactly_one()
                .ok(),
        }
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

fn result_count(graph: &Graph, node: NodeId, given: usize) -> Outcome {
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

fn forget_fresh(ty: &Type, first: u64) -> Type {
    let inner =
        |symbol: &crate::Name| fresh_number(symbol).filter(|&n| n >= first).map(|_| Dim::Unknown);
    ty.map_dims(|dim| dim.substitute(&inner))
}
