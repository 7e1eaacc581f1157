//! Runs a pipeline one step at a time, carrying its state.

use std::collections::HashMap;

use graphlathe_ir::Tensor;
use graphlathe_ir::evaluate::{EvalError, Feeds};

use crate::{Pipeline, PortId, state};

/// Runs the models of one pipeline, and holds the tensors that pass between them.
pub trait Device {
    /// A handle to a tensor that never changes.
    type Value: Clone;

    /// Makes a tensor available to the models.
    fn put(&self, tensor: &Tensor) -> Result<Self::Value, EvalError>;

    /// Reads an output of the pipeline.
    fn get(&self, value: &Self::Value) -> Result<Tensor, EvalError>;

    /// Runs the model at `stage`. Inputs and outputs go by position.
    fn run(&mut self, stage: usize, inputs: &[Self::Value]) -> Result<Vec<Self::Value>, EvalError>;
}

/// A pipeline that is running.
pub struct Stepper<'a, D: Device> {
    pipeline: &'a Pipeline,
    device: D,
    /// The value at each input of each model.
    slots: Vec<Vec<D::Value>>,
    /// For each model: which of its outputs goes to which input.
    routes: Vec<Vec<(usize, PortId)>>,
    /// The latest outputs of each model.
    results: Vec<Vec<D::Value>>,
}

impl<'a, D: Device> Stepper<'a, D> {
    /// State without an initial value starts at zero.
    pub fn new(pipeline: &'a Pipeline, device: D, initial: &Feeds) -> Result<Self, EvalError> {
        let initial: HashMap<_, _> = initial.iter().map(|(key, x)| (key.as_str(), x)).collect();
        let mut slots = Vec::new();
        for stage in &pipeline.stages {
            let first = |port| match initial.get(stage.key(port).as_str()) {
                Some(value) => device.put(value),
                None => device.put(&state::zeros(port).map_err(EvalError::Load)?),
            };
            slots.push(stage.inputs.iter().map(first).collect::<Result<_, _>>()?);
        }
        let mut routes = vec![Vec::new(); slots.len()];
        for link in &pipeline.links {
            routes[link.from.stage].push((link.from.index, link.to));
        }
        Ok(Stepper { pipeline, device, results: vec![Vec::new(); slots.len()], slots, routes })
    }

    /// Takes the pipeline's inputs and gives its outputs, both in order.
    pub fn step(&mut self, inputs: &Feeds) -> Result<Vec<Tensor>, EvalError> {
        let pipeline = self.pipeline;
        expect_count("the step", "inputs", inputs.len(), pipeline.inputs.len())?;
        for (id, (_, tensor)) in pipeline.inputs.iter().zip(inputs) {
            self.slots[id.stage][id.index] = self.device.put(tensor)?;
        }
        for (position, stage) in pipeline.stages.iter().enumerate() {
            let named = |error| match error {
                EvalError::Run(why) => EvalError::Run(format!("model {:?}: {why}", stage.name)),
                other => other,
            };
            let results = self.device.run(position, &self.slots[position]).map_err(named)?;
            expect_count(&stage.name, "outputs", results.len(), stage.outputs.len())?;
            // Feedback leads to a model that has run already, and so waits there for the next step.
            for &(index, to) in &self.routes[position] {
                self.slots[to.stage][to.index] = results[index].clone();
            }
            self.results[position] = results;
        }
        pipeline.outputs.iter().map(|&id| self.output(id)).collect()
    }

    fn output(&self, id: PortId) -> Result<Tensor, EvalError> {
        let tensor = self.device.get(&self.results[id.stage][id.index])?;
        let shape = &self.pipeline.output(id).shape;
        if tensor.shape() == shape {
            return Ok(tensor);
        }
        let key = self.pipeline.output_key(id);
        let given = tensor.shape();
        Err(EvalError::Run(format!("{key:?} has the shape {given:?}, but is listed as {shape:?}")))
    }

    /// Ends the run.
    pub fn into_device(self) -> D {
        self.device
    }
}

fn expect_count(owner: &str, what: &str, found: usize, expected: usize) -> Result<(), EvalError> {
    if found != expected {
        return Err(EvalError::Run(format!("{owner:?} has {found} {what}, not {expected}")));
    }
    Ok(())
}

/// For each output, its values on all `steps` along a new first axis.
pub fn stack(steps: &[Vec<Tensor>]) -> Result<Vec<Tensor>, EvalError> {
    let column = |(index, first): (usize, &Tensor)| {
        let mut bytes = Vec::with_capacity(steps.len() * first.byte_len());
        for step in steps {
            bytes.extend_from_slice(&step[index].bytes());
        }
        Tensor::from_bytes(first.dtype(), &[&[steps.len()], first.shape()].concat(), bytes.into())
            .map_err(|error| EvalError::Run(error.to_string()))
    };
    steps.first().into_iter().flatten().enumerate().map(column).collect()
}
