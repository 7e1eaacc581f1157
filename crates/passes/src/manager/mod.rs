//! The pass manager: pipelines, the registry of passes, and hooks around each pass.

mod dump;
mod pipeline;
mod registry;

use std::ops::ControlFlow;
use std::time::Instant;

use graphlathe_ir::Model;
use graphlathe_ir::verify::{Stage, verify};

use crate::context::Form;
use crate::{Context, Error, Findings, Target};
pub use dump::{Dump, DumpStyle};
pub use pipeline::{Invocation, Options, Pipeline, Step};
pub use registry::{OptionInfo, PassInfo, Registry};

/// A group that still changes the model after this many rounds has rules that undo each other.
const MAX_ROUNDS: usize = 32;

/// A step of a pipeline. A function with the signature of [`Pass::run`] is one.
pub trait Pass {
    /// Must leave the model well formed, and tell [`Context::count`] of its changes, or a fixpoint
    /// group may end early.
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error>;
}

impl<F: Fn(&mut Model, &mut Context<'_>) -> Result<(), Error>> Pass for F {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        self(model, context)
    }
}

/// Watches a run. A closure that takes the name of each step is a hook too.
pub trait Hook {
    /// `Break` ends the run with [`Error::Cancelled`].
    fn before_pass(&mut self, _pass: &str, _model: &Model) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// Called unless the pass has failed.
    fn after_pass(&mut self, _record: &PassRecord, _model: &Model) {}
}

impl<F: FnMut(&str) -> ControlFlow<()>> Hook for F {
    fn before_pass(&mut self, pass: &str, _: &Model) -> ControlFlow<()> {
        self(pass)
    }
}

/// Tells `hooks` that a step starts, and fails if one of them ends the run.
pub fn announce(hooks: &mut [&mut dyn Hook], step: &str, model: &Model) -> Result<(), Error> {
    let flow = hooks.iter_mut().try_for_each(|hook| hook.before_pass(step, model));
    flow.continue_value().ok_or(Error::Cancelled)
}

/// The size of a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Size {
    /// In all subgraphs and functions too. A function's body counts once.
    pub nodes: usize,
    /// Of the weights, and of the tensors in attributes.
    pub constant_bytes: usize,
}

/// One run of one pass.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PassRecord {
    /// Its name and options, as a pipeline spells them.
    pub pass: String,
    /// By the wall clock.
    pub seconds: f64,
    /// How many changes it reported.
    pub rewrites: usize,
    /// After the pass.
    #[serde(flatten)]
    pub size: Size,
}

impl Size {
    /// Counts without reading any weight.
    pub fn of(model: &Model) -> Size {
        let mut size = Size::default();
        for graph in model.graphs() {
            let mut blocks = vec![graphlathe_ir::Graph::MAIN];
            while let Some(block) = blocks.pop() {
                size.constant_bytes +=
                    graph.weights(block).map(|(_, weight)| weight.byte_len()).sum::<usize>();
                for node in graph.nodes(block).map(|node| &graph[node]) {
                    let tensors =
                        node.attributes().iter().flat_map(|attribute| attribute.value.tensors());
                    size.constant_bytes += tensors.map(|tensor| tensor.byte_len()).sum::<usize>();
                    size.nodes += 1;
                    blocks.extend(node.blocks());
                }
            }
        }
        size
    }
}

/// Runs a pipeline of built-in passes, for standard ONNX at the model's own opset.
pub fn run(model: &mut Model, pipeline: &str) -> Result<Findings, Error> {
    let mut context = Context::new(Target::onnx(model));
    PassManager::new(&Registry::default()).run(&pipeline.parse()?, model, &mut context)?;
    Ok(context.findings)
}

/// Runs pipelines. It adds `canonicalize` before a pass that needs it, and `legalize` at the end.
pub struct PassManager<'a> {
    registry: &'a Registry,
    /// Verifies after every pass, not only after the last.
    pub verify_each: bool,
    /// Called around each pass, in this order.
    pub hooks: Vec<&'a mut dyn Hook>,
    /// One for each pass that has run, the added ones too.
    pub records: Vec<PassRecord>,
}

enum Built<'a> {
    Pass(&'a PassInfo, String, Box<dyn Pass>),
    Fixpoint(Vec<Built<'a>>),
}

impl<'a> PassManager<'a> {
    /// A manager without hooks, for pipelines of the passes in `registry`.
    pub fn new(registry: &'a Registry) -> PassManager<'a> {
        PassManager { registry, verify_each: false, hooks: Vec::new(), records: Vec::new() }
    }

    /// Verifies the model, runs the pipeline and verifies the result.
    pub fn run(
        &mut self,
        pipeline: &Pipeline,
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        // Built first, so that a mistake in the last pass's options costs no work.
        let steps = self.build(pipeline)?;
        context.skip.iter().try_for_each(|name| self.registry.check_skippable(name))?;
        verify(model, Stage::Raw)?;
        self.steps(&steps, model, context)?;
        if context.form == Form::Canonical {
            self.implied("legalize", model, context)?;
        }
        self.verify(model, context)
    }

    fn build(&self, pipeline: &Pipeline) -> Result<Vec<Built<'a>>, Error> {
        let step = |step: &Step| match step {
            Step::Fixpoint(group) => self.build(group).map(Built::Fixpoint),
            Step::Pass(call) => self
                .registry
                .build(call)
                .map(|(info, pass)| Built::Pass(info, call.to_string(), pass)),
        };
        pipeline.0.iter().map(step).collect()
    }

    fn implied(
        &mut self,
        name: &str,
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        self.steps(&self.build(&name.parse()?)?, model, context)
    }

    fn steps(
        &mut self,
        steps: &[Built<'_>],
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        steps.iter().try_for_each(|step| match step {
            Built::Pass(info, ..) if context.skips(info.name) => Ok(()),
            Built::Pass(info, text, pass) => {
                if info.needs_canonical && context.form != Form::Canonical {
                    self.implied("canonicalize", model, context)?;
                }
                self.pass(info, text, pass.as_ref(), model, context)
            }
            Built::Fixpoint(group) => self.fixpoint(group, model, context),
        })
    }

    fn fixpoint(
        &mut self,
        group: &[Built<'_>],
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        // Steps in a row that have changed nothing; and whether one without rules, which may refine
        // types and not say so, has had its turn since the last change.
        let (mut idle, mut refined) = (0, false);
        for step in group.iter().cycle().take(MAX_ROUNDS * group.len()) {
            let before = context.changes;
            self.steps(std::slice::from_ref(step), model, context)?;
            let has_rules = matches!(step, Built::Pass(info, ..) if !info.rules.is_empty());
            (idle, refined) = match context.changes == before {
                false => (0, false),
                true if !has_rules && !refined => (1, true),
                true => (idle + 1, refined),
            };
            if idle == group.len() {
                break;
            }
        }
        if idle == group.len() {
            return Ok(());
        }
        context.note(format!("a fixpoint group was stopped after {MAX_ROUNDS} rounds"));
        Ok(())
    }

    fn pass(
        &mut self,
        info: &PassInfo,
        text: &str,
        pass: &dyn Pass,
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        announce(&mut self.hooks, text, model)?;
        let (start, before) = (Instant::now(), context.changes);
        pass.run(model, context)?;
        let (seconds, rewrites) = (start.elapsed().as_secs_f64(), context.changes - before);
        // Measuring a large graph takes as long as a small pass. Only the essential ones change it without counting.
        let unchanged = self.records.last().filter(|_| rewrites == 0 && !info.essential);
        let size = unchanged.map_or_else(|| Size::of(model), |last| last.size);
        let record = PassRecord { pass: text.into(), seconds, rewrites, size };
        self.hooks.iter_mut().for_each(|hook| hook.after_pass(&record, model));
        self.records.push(record);
        if self.verify_each { self.verify(model, context) } else { Ok(()) }
    }

    fn verify(&self, model: &Model, context: &Context<'_>) -> Result<(), Error> {
        let Some(last) = self.records.last() else { return Ok(()) };
        let stage = if context.form == Form::Raw { Stage::Raw } else { Stage::Sanitized };
        let pass = if self.verify_each {
            last.pass.clone()
        } else {
            format!("{} or an earlier one", last.pass)
        };
        verify(model, stage).map_err(|problems| Error::Broken { pass, problems })
    }
}
