//! The model around the nodes: inputs, weights, outputs and opset.

use graphlathe_ir::{Graph, Model, ModelInfo, Name, Opsets, Source, name};
use graphlathe_ir::{dialect::STANDARD, printable};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Scope, Slot, Translator};
use crate::build::{Builder, Val};
use crate::program::{self, Argument, GraphModule, InputSpec, OutputSpec, Program};
use crate::weights::Weights;
use crate::{Error, ops};

/// An opset and its IR version: the first with Attention and RMSNormalization.
const USUAL: (i64, i64) = (23, 11);
/// The last at which ONNX Runtime's CPU provider has the random operators and RoiAlign.
const OLDER: (i64, i64) = (21, 10);

/// A tensor that outlives a run: an input or a weight.
struct Lasting<'a> {
    name: &'a Name,
    /// Its name in the module, for a weight.
    weight: Option<&'a Name>,
    slot: Slot,
}

pub fn model(program: &Program, weights: &Weights) -> Result<Model, Error> {
    let module = &program.graph_module;
    let (opset, ir_version) = if needs_older_opset(&module.graph) { OLDER } else { USUAL };
    let translate = |state: &FxHashSet<Name>| -> Result<_, Error> {
        let builder = Builder::new(opset, program.minimums());
        let written = Translator::new(&builder).main(module, weights, state)?;
        Ok((builder.graph.into_inner(), written))
    };
    let (mut graph, written) = translate(&FxHashSet::default())?;
    if !written.is_empty() {
        // Rules may have relied on those weights being constant.
        (graph, _) = translate(&written)?;
    }
    let info = ModelInfo {
        ir_version,
        producer_name: "pytorch".into(),
        producer_version: program.torch_version.clone().into(),
        ..ModelInfo::default()
    };
    Ok(Model { graph, functions: Vec::new(), opsets: Opsets(vec![(STANDARD.into(), opset)]), info })
}

fn needs_older_opset(graph: &program::Graph) -> bool {
    graph.nodes.iter().any(|node| {
        let inside = |argument: &Argument| match argument {
            Argument::AsGraph(inner) => needs_older_opset(&inner.graph),
            _ => false,
        };
        ops::find(node.operator()).is_some_and(|found| found.rule.needs_older_opset)
            || node.inputs.iter().any(|input| inside(&input.arg))
    })
}

fn damaged(cause: String) -> Error {
    Error::Damaged(printable(&cause).into_owned())
}

impl<'a> Translator<'a> {
    /// The weights in `state` become inputs with defaults. Returns those that the program writes.
    fn main(
        mut self,
        module: &'a GraphModule,
        weights: &Weights,
        state: &FxHashSet<Name>,
    ) -> Result<FxHashSet<Name>, Error> {
        let GraphModule { graph, signature } = module;
        if (graph.inputs.len(), graph.outputs.len())
            != (signature.input_specs.len(), signature.output_specs.len())
        {
            return Err(damaged("the signature does not fit the graph".into()));
        }
        let mut scope = Scope::main(graph);
        let lasting = self.inputs(&mut scope, &signature.input_specs, weights, state)?;
        self.run(&mut scope);
        let written = self.outputs(&scope, &signature.output_specs, &lasting);
        self.builder.graph.borrow_mut()[Graph::MAIN].name = "main".into();
        self.builder.choose_forms();
        remove_unused(&mut self.builder.graph.borrow_mut());
        for (value, node, index) in std::mem::take(&mut self.omitted) {
            if !self.builder.graph.borrow()[value].uses().is_empty() {
                self.report(node, Some(format!("its result {index} has no translation")));
            }
        }
        if self.problems.is_empty() { written } else { Err(Error::Unsupported(self.problems)) }
    }

    fn inputs(
        &mut self,
        scope: &mut Scope<'a>,
        specs: &'a [InputSpec],
        weights: &Weights,
        state: &FxHashSet<Name>,
    ) -> Result<Vec<Lasting<'a>>, Error> {
        let places = weights.values().map(|(_, place)| place).unique();
        let views_of_entry = places.counts_by(|place| &place.entry);
        let (mut tied, mut lasting) = (FxHashMap::default(), Vec::new());
        for (argument, spec) in scope.graph.inputs.iter().zip(specs) {
            // A constant argument is written into the nodes that use it.
            let Some(name) = argument.name() else { continue };
            let refused =
                |cause: &str| Error::Refused(format!("the input {name:?} is not read: {cause}"));
            let weight = match spec {
                InputSpec::UserInput(_) => None,
                InputSpec::Parameter { parameter_name } => Some(parameter_name),
                InputSpec::CustomObj(_) => {
                    return Err(refused("it is an object or an effect token"));
                }
            };
            let ty = scope.type_of(argument).map_err(|cause| refused(&cause))?;
            let stored = weight.and_then(|weight| weights.get(weight));
            if !self.names.reserve(name)
                || stored.is_some_and(|(tensor, _)| tensor.ty().conflicts_with(&ty))
            {
                return Err(damaged(format!(
                    "{name:?} is given twice, or is stored with another type"
                )));
            }
            let slot = match stored {
                None => self.memory.add(self.builder.input(name, ty), None),
                Some((tensor, place)) => *tied.entry(place).or_insert_with(|| {
                    let value = match state.contains(name) {
                        true => self.builder.input(name, tensor.ty()),
                        false => self.builder.placeholder(tensor.ty()),
                    };
                    let graph = &mut *self.builder.graph.borrow_mut();
                    graph.set_weight(value.id, tensor.clone().into());
                    graph[value.id].name = name.clone();
                    let slot = self.memory.add(value, None);
                    if views_of_entry[&place.entry] > 1 {
                        self.memory
                            .freeze(slot, "it writes to a weight that shares memory with another");
                    }
                    slot
                }),
            };
            scope.bind(name, slot);
            lasting.push(Lasting { name, weight, slot });
        }
        Ok(lasting)
    }

    /// Adds the program's results, then the last value of each input or weight that it writes.
    fn outputs(
        &mut self,
        scope: &Scope<'a>,
        specs: &[OutputSpec],
        lasting: &[Lasting<'a>],
    ) -> Result<FxHashSet<Name>, Error> {
        let mut updates = Vec::new();
        for (index, (argument, spec)) in scope.graph.outputs.iter().zip(specs).enumerate() {
            if matches!(argument, Argument::AsNone(_)) {
                continue;
            }
            let refused = |cause: &str| {
                Error::Refused(format!("output {index} is not read: {}", printable(cause)))
            };
            let value = self.value(scope, argument).map_err(|cause| refused(&cause))?;
            let target = match spec {
                OutputSpec::UserOutput(_) => {
                    let name = self.output_name(scope, argument, value, index);
                    self.output(value, name);
                    continue;
                }
                OutputSpec::BufferMutation { buffer_name } => {
                    lasting.iter().find(|x| x.weight == Some(buffer_name))
                }
                OutputSpec::UserInputMutation { user_input_name } => {
                    lasting.iter().find(|x| x.name == user_input_name)
                }
                OutputSpec::GradientToParameter(_) => {
                    return Err(refused("it is a gradient or an effect token"));
                }
            };
            updates.push((target.ok_or_else(|| refused("it updates no input"))?.slot, value));
        }
        for (slot, value) in updates {
            let old = self.memory.read(slot).map_err(damaged)?;
            let value = value.cast(old.dtype()).expand(&old.sizes());
            self.memory.write(slot, value).map_err(Error::Refused)?;
        }
        let mut written = FxHashSet::default();
        for Lasting { name, weight, slot } in lasting.iter().unique_by(|lasting| lasting.slot) {
            if self.memory.was_written(*slot) {
                let value = self.memory.read(*slot).map_err(damaged)?;
                let updated = self.names.fresh(&name!("{name}/updated"));
                self.output(value, updated);
                written.extend(weight.map(|_| Name::clone(name)));
            }
        }
        self.builder.check().map_err(damaged)?;
        Ok(written)
    }

    /// The name in the program, unless an input, another output or an earlier value has that.
    fn output_name(
        &mut self,
        scope: &Scope<'a>,
        argument: &Argument,
        value: Val<'a>,
        index: usize,
    ) -> Name {
        let graph = self.builder.graph.borrow();
        let is_result = graph.producer(value.id).is_some() && !graph.is_output(value.id);
        let unwritten =
            scope.slot(argument.name()).is_ok_and(|slot| !self.memory.was_written(slot));
        match argument.name() {
            Some(name) if is_result && graph[value.id].name == *name => name.clone(),
            Some(name) if unwritten && self.names.reserve(name) => name.clone(),
            Some(name) => self.names.fresh(&name!("{name}/output")),
            None => self.names.fresh(&name!("output/{index}")),
        }
    }

    fn output(&mut self, value: Val<'a>, name: Name) {
        let is_named = self.builder.graph.borrow()[value.id].name == name;
        let (output, ty) = (if is_named { value } else { value.apply("Identity") }, value.ty());
        self.builder.graph.borrow_mut()[output.id].name = name.clone();
        self.builder.graph.borrow_mut().add_output(Graph::MAIN, output.id, ty);
        self.label(&name, None);
    }
}

/// Rules add nodes freely, and assertions leave their conditions behind.
fn remove_unused(graph: &mut Graph) {
    for node in graph.walk().into_iter().rev() {
        if graph[node].results().all(|value| graph[value].uses().is_empty()) {
            graph.remove_node(node);
        }
    }
    for value in graph.values().collect_vec() {
        if graph[value].source() == Source::Constant && graph[value].uses().is_empty() {
            graph.remove_value(value);
        }
    }
}
