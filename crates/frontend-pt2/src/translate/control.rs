//! Operators that hold graphs: regions, which are inlined, and branches and loops.

use graphlathe_ir::{BlockId, DType, Op, Operand, Type, attrs};
use itertools::Itertools;

use super::memory::Slot;
use super::scope::Scope;
use super::translator::Translator;
use crate::build::Val;
use crate::call::{Call, Lowered, Output, ensure};
use crate::program::{Argument, Node, Subgraph};

/// How deep graphs may nest. A loop's condition is translated twice, so this also bounds the growth
/// of the graph.
const MAX_DEPTH: usize = 8;

/// An operator that holds graphs.
#[derive(Clone, Copy)]
pub enum HigherOrder {
    /// Its graph runs once, on the arguments that follow it. Autocast shows in the types inside.
    Region,
    Flow(Flow),
}

/// A branch or a loop.
#[derive(Clone, Copy)]
pub enum Flow {
    Cond,
    WhileLoop,
    Map,
    Scan,
}

impl HigherOrder {
    /// `None` for an ordinary operator, and for a higher-order one that has no translation.
    pub fn of(node: &Node) -> Option<HigherOrder> {
        Some(match node.operator().strip_prefix("higher_order.")? {
            "wrap_with_set_grad_enabled" | "wrap_with_autocast" | "invoke_subgraph" => {
                HigherOrder::Region
            }
            "cond" => HigherOrder::Flow(Flow::Cond),
            "while_loop" => HigherOrder::Flow(Flow::WhileLoop),
            "map_impl" => HigherOrder::Flow(Flow::Map),
            "scan" => HigherOrder::Flow(Flow::Scan),
            _ => return None,
        })
    }
}

impl<'a> Translator<'a> {
    pub fn higher_order(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        operator: HigherOrder,
        outputs: &[Output<'a>],
    ) -> Lowered<Vec<Slot>> {
        ensure(scope.depth < MAX_DEPTH, "its graphs nest more than 8 deep")?;
        let HigherOrder::Flow(flow) = operator else { return self.region(scope, node) };
        let call = self.call(scope, node, "", outputs)?;
        let results = match flow {
            Flow::Cond => self.cond(scope, &call)?,
            Flow::WhileLoop => self.while_loop(scope, &call)?,
            Flow::Map => self.scan(scope, &call, Vec::new(), 1)?,
            Flow::Scan => self.scan(scope, &call, call.vals(1)?, 2)?,
        };
        call.check_all_read()?;
        let store = |(value, output)| {
            let value = self.conform(scope, value, output)?;
            Ok(self.memory.add(value))
        };
        results.into_iter().zip(outputs).map(store).collect()
    }

    /// The region shares the tensors themselves, so its writes are seen outside.
    fn region(&mut self, scope: &Scope<'a>, node: &'a Node) -> Lowered<Vec<Slot>> {
        let mut arguments = node.inputs.iter().map(|input| &input.arg);
        let subgraph = arguments.find_map(|argument| match argument {
            Argument::AsGraph(subgraph) => Some(subgraph),
            _ => None,
        });
        let operands = arguments.filter(|argument| !matches!(argument, Argument::AsString(_)));
        let slots = operands.map(|operand| self.slot(scope, operand)).try_collect()?;
        self.inline(scope, subgraph.ok_or("it holds no graph")?, slots)
    }

    /// The slot that an argument names. A constant gets one of its own.
    fn slot(&mut self, scope: &Scope<'a>, argument: &'a Argument) -> Lowered<Slot> {
        if argument.name().is_some() {
            return scope.slot(argument.name());
        }
        let value = self.value(scope, argument)?;
        Ok(self.memory.add(value))
    }

    /// Translates a graph into the current block, with `slots` as its inputs.
    fn inline(
        &mut self,
        outer: &Scope<'a>,
        subgraph: &'a Subgraph,
        slots: Vec<Slot>,
    ) -> Lowered<Vec<Slot>> {
        let mut scope = outer.inner(subgraph);
        let graph = &subgraph.graph;
        ensure(graph.inputs.len() == slots.len(), "its graph takes another number of arguments")?;
        for (input, slot) in graph.inputs.iter().zip(slots) {
            if let Some(name) = input.name() {
                scope.bind(name, slot);
            }
        }
        self.builder.check()?;
        self.translate_nodes(&mut scope);
        let results = graph.outputs.iter().filter(|output| !matches!(output, Argument::AsNone(_)));
        results.map(|output| self.slot(&scope, output)).collect()
    }

    /// Inlines a graph that may not write to its arguments, which are given in groups.
    fn evaluate(
        &mut self,
        scope: &Scope<'a>,
        subgraph: &'a Subgraph,
        arguments: &[&[Val<'a>]],
    ) -> Lowered<Vec<Val<'a>>> {
        let read_only = |&value: &Val<'a>| {
            let slot = self.memory.add(value);
            self.memory.forbid_writes(slot, "it writes to an argument of a branch or loop");
            slot
        };
        let slots = arguments.iter().copied().flatten().map(read_only).collect();
        let results = self.inline(scope, subgraph, slots)?;
        results.into_iter().map(|slot| self.memory.read(slot)).collect()
    }

    /// A subgraph with inputs of the given types, whose outputs `body` builds from them.
    fn block(
        &mut self,
        name: &str,
        inputs: impl IntoIterator<Item = Type>,
        body: impl FnOnce(&mut Self, Vec<Val<'a>>) -> Lowered<Vec<Val<'a>>>,
    ) -> Lowered<BlockId> {
        let builder = self.builder;
        let block = builder.graph.borrow_mut().add_block(name);
        let outer = builder.switch_to(block);
        let input = |ty| builder.input(&self.names.fresh(&format!("{name}/input")), ty);
        let inputs = inputs.into_iter().map(input).collect();
        let outputs = body(self, inputs);
        for output in outputs.as_deref().unwrap_or_default() {
            // An output must be the block's own, and distinct from the others.
            let copy = output.apply(Op::Identity);
            let ty = output.ty();
            builder.graph.borrow_mut().add_output(block, copy.id, ty);
        }
        builder.switch_to(outer);
        outputs?;
        Ok(block)
    }

    /// `cond(condition, then_graph, else_graph, operands)`
    fn cond(&mut self, scope: &Scope<'a>, call: &Call<'a>) -> Lowered<Vec<Val<'a>>> {
        let condition = call.val(0)?.cast(DType::Bool).as_scalar();
        let operands = call.vals(3)?;
        let mut branch = |subgraph: &'a Subgraph| {
            self.block(&subgraph.name, [], |this, _| this.evaluate(scope, subgraph, &[&operands]))
        };
        let branches =
            attrs![then_branch = branch(call.get(1)?)?, else_branch = branch(call.get(2)?)?];
        Ok(self.builder.emit_results(Op::If, vec![condition.into()], branches, call.outputs.len()))
    }

    /// `while_loop(condition_graph, body_graph, initial_state, invariants)`
    fn while_loop(&mut self, scope: &Scope<'a>, call: &Call<'a>) -> Lowered<Vec<Val<'a>>> {
        let condition: &Subgraph = call.get(0)?;
        let step: &Subgraph = call.get(1)?;
        let initial = call.vals(2)?;
        let invariants = call.vals(3)?;
        let continues = |this: &mut Self, state: &[Val<'a>]| -> Lowered<Val<'a>> {
            let result = this.evaluate(scope, condition, &[state, &invariants])?.pop();
            Ok(result.ok_or("its condition has no result")?.cast(DType::Bool).as_scalar())
        };
        let enters = continues(self, &initial)?;
        // Loop's body takes the number of the iteration and the condition before the state.
        let leading = [DType::I64, DType::Bool].map(Type::scalar);
        let types = leading.into_iter().chain(initial.iter().map(|value| value.ty()));
        let body = self.block(&step.name, types, |this, inputs| {
            let state = this.evaluate(scope, step, &[&inputs[2..], &invariants])?;
            Ok([vec![continues(this, &state)?], state].concat())
        })?;
        let mut operands = vec![Operand::Absent, enters.into()];
        operands.extend(initial.into_iter().map(Operand::from));
        Ok(self.builder.emit_results(Op::Loop, operands, attrs![body = body], call.outputs.len()))
    }

    /// Carries `initial` over the rows of the tensors in the argument `scanned_position`. The
    /// argument after that holds the tensors that every step sees whole.
    fn scan(
        &mut self,
        scope: &Scope<'a>,
        call: &Call<'a>,
        initial: Vec<Val<'a>>,
        scanned_position: usize,
    ) -> Lowered<Vec<Val<'a>>> {
        let step: &Subgraph = call.get(0)?;
        let scanned = call.vals(scanned_position)?;
        let invariants = call.vals(scanned_position + 1)?;
        let row_type = |x: &Val<'a>| Type::tensor(x.dtype(), x.dims().into_iter().skip(1));
        let types = initial.iter().map(|value| value.ty()).chain(scanned.iter().map(row_type));
        let body = self.block(&step.name, types, |this, inputs| {
            this.evaluate(scope, step, &[&inputs, &invariants])
        })?;
        let attributes = attrs![body = body, num_scan_inputs = scanned.len() as i64];
        let operands = initial.into_iter().chain(scanned).map(Operand::from).collect();
        Ok(self.builder.emit_results(Op::Scan, operands, attributes, call.outputs.len()))
    }
}
