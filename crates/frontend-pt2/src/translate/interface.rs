//! The inputs, weights and outputs of the main graph.

use graphlathe_ir::{Graph, Name, Op, Tensor, name, printable};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::memory::Slot;
use super::scope::Scope;
use super::translator::Translator;
use crate::build::Val;
use crate::error::Error;
use crate::program::{Argument, InputSpec, OutputSpec};
use crate::weights::{StoredWeight, Weights};

/// An input of the program: one of the user's, or a weight. A write to it outlasts the run.
pub struct ProgramInput<'a> {
    name: &'a Name,
    /// Its name in the module, for a weight.
    weight_name: Option<&'a Name>,
    slot: Slot,
}

impl<'a> Translator<'a> {
    /// Binds the program's inputs. The weights in `mutable_weights` become inputs with defaults.
    pub fn add_inputs(
        &mut self,
        scope: &mut Scope<'a>,
        specs: &'a [InputSpec],
        weights: &Weights,
        mutable_weights: &FxHashSet<Name>,
    ) -> Result<Vec<ProgramInput<'a>>, Error> {
        let places = weights.values().map(|weight| &weight.place).unique();
        let views_of_entry = places.counts_by(|place| &place.entry);
        // Tied weights lie at one place, and share one slot.
        let mut slot_of_place = FxHashMap::default();
        let mut inputs = Vec::new();
        for (argument, spec) in scope.graph.inputs.iter().zip(specs) {
            // A constant argument is written into the nodes that use it.
            let Some(name) = argument.name() else { continue };
            let unsupported =
                |reason: &str| Error::Input { name: name.to_string(), reason: reason.into() };
            let weight_name = match spec {
                InputSpec::UserInput(_) => None,
                InputSpec::Parameter { parameter_name } => Some(parameter_name),
                InputSpec::CustomObj(_) => {
                    return Err(unsupported("it is an object or an effect token"));
                }
            };
            let ty = scope.type_of(argument).map_err(|reason| unsupported(&reason))?;
            let stored = weight_name.and_then(|name| weights.get(name));
            let is_duplicate = !self.names.reserve(name);
            if is_duplicate || stored.is_some_and(|stored| stored.tensor.ty().conflicts_with(&ty)) {
                let problem = format!("{name:?} is given twice, or is stored with another type");
                return Err(Error::damaged(problem));
            }
            let slot = match stored {
                None => self.memory.add(self.builder.input(name, ty)),
                Some(StoredWeight { tensor, place }) => {
                    let slot = *slot_of_place.entry(place).or_insert_with(|| {
                        self.add_weight(name, tensor, mutable_weights.contains(name))
                    });
                    if views_of_entry[&place.entry] > 1 {
                        let reason = "it writes to a weight that shares memory with another";
                        self.memory.forbid_writes(slot, reason);
                    }
                    slot
                }
            };
            scope.bind(name, slot);
            inputs.push(ProgramInput { name, weight_name, slot });
        }
        Ok(inputs)
    }

    fn add_weight(&mut self, name: &Name, tensor: &Tensor, is_mutable: bool) -> Slot {
        let value = if is_mutable {
            self.builder.input(name, tensor.ty())
        } else {
            self.builder.placeholder(tensor.ty())
        };
        let graph = &mut *self.builder.graph.borrow_mut();
        graph.set_weight(value.id, tensor.clone().into());
        graph[value.id].name = name.clone();
        self.memory.add(value)
    }

    /// Adds the program's results, then the last value of each input or weight that it writes.
    /// Returns the names of those weights.
    pub fn add_outputs(
        &mut self,
        scope: &Scope<'a>,
        specs: &[OutputSpec],
        inputs: &[ProgramInput<'a>],
    ) -> Result<FxHashSet<Name>, Error> {
        let mut mutations = Vec::new();
        for (index, (argument, spec)) in scope.graph.outputs.iter().zip(specs).enumerate() {
            if matches!(argument, Argument::AsNone(_)) {
                continue;
            }
            let unsupported =
                |reason: &str| Error::Output { index, reason: printable(reason).into_owned() };
            let value = self.value(scope, argument).map_err(|reason| unsupported(&reason))?;
            let target = match spec {
                OutputSpec::UserOutput(_) => {
                    let name = self.output_name(scope, argument, value, index);
                    self.add_output(value, name);
                    continue;
                }
                OutputSpec::BufferMutation { buffer_name } => {
                    inputs.iter().find(|input| input.weight_name == Some(buffer_name))
                }
                OutputSpec::UserInputMutation { user_input_name } => {
                    inputs.iter().find(|input| input.name == user_input_name)
                }
                OutputSpec::GradientToParameter(_) => {
                    return Err(unsupported("it is a gradient or an effect token"));
                }
            };
            let target = target.ok_or_else(|| unsupported("it updates no input"))?;
            mutations.push((target.slot, value));
        }
        for (slot, value) in mutations {
            let old = self.memory.read(slot).map_err(Error::damaged)?;
            let value = value.cast(old.dtype()).expand(&old.sizes());
            self.memory.write(slot, value).map_err(|reason| Error::Mutation { reason })?;
        }
        let written_weights = self.output_written_inputs(inputs)?;
        self.builder.check().map_err(Error::damaged)?;
        Ok(written_weights)
    }

    /// Adds an output for each input that was written. Returns the names of the weights among them.
    fn output_written_inputs(
        &mut self,
        inputs: &[ProgramInput<'a>],
    ) -> Result<FxHashSet<Name>, Error> {
        let mut written_weights = FxHashSet::default();
        for input in inputs.iter().unique_by(|input| input.slot) {
            if !self.memory.was_written(input.slot) {
                continue;
            }
            let value = self.memory.read(input.slot).map_err(Error::damaged)?;
            let name = self.names.fresh(&name!("{}/updated", input.name));
            self.add_output(value, name);
            if input.weight_name.is_some() {
                written_weights.insert(input.name.clone());
            }
        }
        Ok(written_weights)
    }

    /// The name in the program, unless an input, another output or an earlier value has that.
    fn output_name(
        &mut self,
        scope: &Scope<'a>,
        argument: &Argument,
        value: Val<'a>,
        index: usize,
    ) -> Name {
        let Some(name) = argument.name() else { return self.names.fresh(&name!("output/{index}")) };
        let graph = self.builder.graph.borrow();
        let is_result = graph.producer(value.id).is_some() && !graph.is_output(value.id);
        if is_result && graph[value.id].name == *name {
            return name.clone();
        }
        let is_unwritten = scope.slot(Some(name)).is_ok_and(|slot| !self.memory.was_written(slot));
        if is_unwritten && self.names.reserve(name) {
            return name.clone();
        }
        self.names.fresh(&name!("{name}/output"))
    }

    fn add_output(&mut self, value: Val<'a>, name: Name) {
        let has_that_name = self.builder.graph.borrow()[value.id].name == name;
        let output = if has_that_name { value } else { value.apply(Op::Identity) };
        let ty = value.ty();
        self.builder.graph.borrow_mut()[output.id].name = name.clone();
        self.builder.graph.borrow_mut().add_output(Graph::MAIN, output.id, ty);
        self.name_added(&name, None);
    }
}
