//! Operators that hold graphs: regions, which are inlined, and branches and loops.

use graphlathe_ir::{BlockId, DType, Type, attrs};
use itertools::Itertools;

use super::{Scope, Slot, Translator};
use crate::build::{Operand, Val};
use crate::call::{Call, Lowered, Output, ensure};
use crate::program::{Argument, Node, Subgraph};

/// A loop's condition is translated twice, so this also bounds the growth of the graph.
const MAX_DEPTH: usize = 8;

/// Their graph runs once, on the arguments that follow it. Autocast shows in the types inside.
const REGIONS: [&str; 3] = ["wrap_with_set_grad_enabled", "wrap_with_autocast", "invoke_subgraph"];
const FLOW: [&str; 4] = ["cond", "while_loop", "map_impl", "scan"];

fn kind(node: &Node) -> &str {
    node.operator().strip_prefix("higher_order.").unwrap_or_default()
}

pub fn is_control(node: &Node) -> bool {
    REGIONS.contains(&kind(node)) || FLOW.contains(&kind(node))
}

impl<'a> Translator<'a> {
    pub(super) fn control(
        &mut self,
        scope: &Scope<'a>,
        node: &'a Node,
        outputs: &[Output<'a>],
    ) -> Lowered<Vec<Slot>> {
        ensure(scope.depth < MAX_DEPTH, "its graphs nest more than 8 deep")?;
        if REGIONS.contains(&kind(node)) {
            return self.region(scope, node);
        }
        let call = self.call(scope, node, "", outputs)?;
        let results = match kind(node) {
            "cond" => self.branch(scope, &call)?,
            "while_loop" => self.repeat(scope, &call)?,
            "map_impl" => self.scan(scope, &call, Vec::new(), 1)?,
            _ => self.scan(scope, &call, call.vals(1)?, 2)?,
        };
        call.check_all_read()?;
        let keep = |(value, output)| {
            let value = self.settle(scope, value, output)?;
            Ok(self.memory.add(value, None))
        };
        results.into_iter().zip(outputs).map(keep).collect()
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

    /// A constant gets a slot of its own.
    fn slot(&mut self, scope: &Scope<'a>, argument: &'a Argument) -> Lowered<Slot> {
        if argument.name().is_some() {
            return scope.slot(argument.name());
        }
        let value = self.value(scope, argument)?;
        Ok(self.memory.add(value, None))
    }

    fn inline(
        &mut self,
        outer: &Scope<'a>,
        subgraph: &'a Subgraph,
        slots: Vec<Slot>,
    ) -> Lowered<Vec<Slot>> {
        let (mut scope, graph) = (outer.inner(subgraph), &subgraph.graph);
        ensure(graph.inputs.len() == slots.len(), "its graph takes another number of arguments")?;
        for (input, slot) in graph.inputs.iter().zip(slots) {
            input.name().into_iter().for_each(|name| scope.bind(name, slot));
        }
        self.builder.check()?;
        self.run(&mut scope);
        let results = graph.outputs.iter().filter(|output| !matches!(output, Argument::AsNone(_)));
        results.map(|output| self.slot(&scope, output)).collect()
    }

    /// The results of a graph that may not write to its arguments.
    fn evaluate(
        &mut self,
        scope: &Scope<'a>,
        subgraph: &'a Subgraph,
        arguments: &[&[Val<'a>]],
    ) -> Lowered<Vec<Val<'a>>> {
        let frozen = |&value: &Val<'a>| {
            let slot = self.memory.add(value, None);
            self.memory.freeze(slot, "it writes to an argument of a branch or loop");
            slot
        };
        let slots = arguments.iter().copied().flatten().map(frozen).collect();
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
        for output in outputs.iter().flatten() {
            // An output must be the block's own, and distinct from the others.
            let (copy, ty) = (output.apply("Identity"), output.ty());
            builder.graph.borrow_mut().add_output(block, copy.id, ty);
        }
        builder.switch_to(outer);
        outputs.map(|_| block)
    }

    fn branch(&mut self, scope: &Scope<'a>, call: &Call<'a>) -> Lowered<Vec<Val<'a>>> {
        let (condition, operands) = (call.val(0)?.cast(DType::Bool).only(), call.vals(3)?);
        let mut arm = |subgraph: &'a Subgraph| {
            self.block(&subgraph.name, [], |this, _| this.evaluate(scope, subgraph, &[&operands]))
        };
        let arms = attrs![then_branch = arm(call.get(1)?)?, else_branch = arm(call.get(2)?)?];
        Ok(self.builder.emit("If", vec![condition.into()], arms, call.outputs.len()))
    }

    fn repeat(&mut self, scope: &Scope<'a>, call: &Call<'a>) -> Lowered<Vec<Val<'a>>> {
        let (test, step): (&Subgraph, &Subgraph) = (call.get(0)?, call.get(1)?);
        let (initial, fixed) = (call.vals(2)?, call.vals(3)?);
        let goes_on = |this: &mut Self, state: &[Val<'a>]| -> Lowered<Val<'a>> {
            let verdict = this.evaluate(scope, test, &[state, &fixed])?.pop();
            Ok(verdict.ok_or("its condition has no result")?.cast(DType::Bool).only())
        };
        let starts = goes_on(self, &initial)?;
        let counters = [DType::I64, DType::Bool].map(Type::scalar);
        let types = counters.into_iter().chain(initial.iter().map(|value| value.ty()));
        let body = self.block(&step.name, types, |this, inputs| {
            let state = this.evaluate(scope, step, &[&inputs[2..], &fixed])?;
            Ok([vec![goes_on(this, &state)?], state].concat())
        })?;
        let inputs = [None, Some(starts)].into_iter().chain(initial.into_iter().map(Some));
        let inputs = inputs.map(Operand::from).collect();
        Ok(self.builder.emit("Loop", inputs, attrs![body = body], call.outputs.len()))
    }

    /// Carries `initial` over the rows of the tensors at argument `at`; the next holds the rest.
    fn scan(
        &mut self,
        scope: &Scope<'a>,
        call: &Call<'a>,
        initial: Vec<Val<'a>>,
        at: usize,
    ) -> Lowered<Vec<Val<'a>>> {
        let (step, scanned, fixed): (&Subgraph, _, _) =
            (call.get(0)?, call.vals(at)?, call.vals(at + 1)?);
        let row = |x: &Val<'a>| Type::tensor(x.dtype(), x.dims().into_iter().skip(1));
        let types = initial.iter().map(|value| value.ty()).chain(scanned.iter().map(row));
        let body = self.block(&step.name, types, |this, inputs| {
            this.evaluate(scope, step, &[&inputs, &fixed])
        })?;
        let attributes = attrs![body = body, num_scan_inputs = scanned.len() as i64];
        let inputs = initial.into_iter().chain(scanned).map(Operand::from).collect();
        Ok(self.builder.emit("Scan", inputs, attributes, call.outputs.len()))
    }
}
