//! Running a pipeline.

use std::time::Instant;

use graphlathe_ir::Model;
use graphlathe_ir::verify::{Stage, verify};

use super::hook::{Hook, announce};
use super::pass::Pass;
use super::pipeline::{Invocation, Options, Pipeline, Step};
use super::record::{PassRecord, Size};
use super::registry::{PassInfo, Registry};
use crate::context::{Context, Form};
use crate::error::Error;

/// A group that still changes the model after this many rounds has rules that undo each other.
const MAX_ROUNDS: usize = 32;

/// Runs pipelines. It enters the canonical form before a pass that needs it, and leaves that form
/// at the end, by the passes that the registry names for this.
pub struct PassManager<'a> {
    registry: &'a Registry,
    bound: Vec<(&'a str, BoundBuilder<'a>)>,
    /// Verifies after every pass, not only after the last.
    pub verify_each: bool,
    /// Called around each pass, in this order.
    pub hooks: Vec<&'a mut dyn Hook>,
    /// One for each pass that has run, the added ones too.
    pub records: Vec<PassRecord>,
}

/// Makes a pass from the options of one call. Unlike a registry's builder, it may borrow.
type BoundBuilder<'a> = Box<dyn Fn(&Options) -> Result<Box<dyn Pass + 'a>, Error> + 'a>;

/// A step whose passes have been found in the registry.
enum Built<'a> {
    Pass(BuiltPass<'a>),
    Fixpoint(Vec<Built<'a>>),
}

struct BuiltPass<'a> {
    info: &'a PassInfo,
    /// With its options.
    text: String,
    pass: Box<dyn Pass + 'a>,
}

impl<'a> PassManager<'a> {
    /// A manager without hooks, for pipelines of the passes in `registry`.
    pub fn new(registry: &'a Registry) -> PassManager<'a> {
        PassManager {
            registry,
            bound: Vec::new(),
            verify_each: false,
            hooks: Vec::new(),
            records: Vec::new(),
        }
    }

    /// Has `build` make the registered pass `name` from the options of each call in a pipeline.
    /// This is for a pass that needs more than text can give, such as a runtime.
    pub fn bind<P: Pass + 'a>(
        &mut self,
        name: &'a str,
        build: impl Fn(&Options) -> Result<P, Error> + 'a,
    ) {
        self.bound.push((name, Box::new(move |options| Ok(Box::new(build(options)?)))));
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
        for name in context.skip {
            self.registry.check_skippable(name)?;
        }
        verify(model, Stage::Raw)?;
        for step in &steps {
            self.run_step(step, model, context)?;
        }
        if context.form == Form::Canonical {
            self.run_implied(self.registry.leaves_canonical_form, model, context)?;
        }
        self.verify(model, context)
    }

    fn build(&self, pipeline: &Pipeline) -> Result<Vec<Built<'a>>, Error> {
        let step = |step: &Step| match step {
            Step::Fixpoint(group) => self.build(group).map(Built::Fixpoint),
            Step::Pass(call) => self.build_pass(call).map(Built::Pass),
        };
        pipeline.0.iter().map(step).collect()
    }

    fn build_pass(&self, call: &Invocation) -> Result<BuiltPass<'a>, Error> {
        let info = self.registry.find(call)?;
        let pass = match self.bound.iter().find(|(name, _)| *name == call.name) {
            Some((_, build)) => build(&call.options)?,
            None => info.build(&call.options)?,
        };
        Ok(BuiltPass { info, text: call.to_string(), pass })
    }

    /// Runs a pass that the pipeline does not name.
    fn run_implied(
        &mut self,
        name: &str,
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        let pass =
            self.build_pass(&Invocation { name: name.into(), options: Options::default() })?;
        self.run_pass(&pass, model, context)
    }

    fn run_step(
        &mut self,
        step: &Built<'_>,
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        match step {
            Built::Fixpoint(group) => self.run_to_fixpoint(group, model, context),
            Built::Pass(pass) if context.skips(pass.info.name) => Ok(()),
            Built::Pass(pass) => {
                if pass.info.needs_canonical && context.form != Form::Canonical {
                    self.run_implied(self.registry.enters_canonical_form, model, context)?;
                }
                self.run_pass(pass, model, context)
            }
        }
    }

    /// Repeats `group` until each of its steps in a row has changed nothing.
    ///
    /// A pass without rules may refine types and not count that as a change. So after each change,
    /// the first such pass starts the count anew, and the others get a turn on its types.
    fn run_to_fixpoint(
        &mut self,
        group: &[Built<'_>],
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        let mut idle_steps = 0;
        let mut types_are_current = false;
        for step in group.iter().cycle().take(MAX_ROUNDS * group.len()) {
            let before = context.changes();
            self.run_step(step, model, context)?;
            let has_rules = matches!(step, Built::Pass(pass) if !pass.info.rules.is_empty());
            if context.changes() > before {
                idle_steps = 0;
                types_are_current = false;
            } else if !has_rules && !types_are_current {
                idle_steps = 1;
                types_are_current = true;
            } else {
                idle_steps += 1;
            }
            if idle_steps == group.len() {
                break;
            }
        }
        if idle_steps < group.len() {
            context.note(format!("a fixpoint group was stopped after {MAX_ROUNDS} rounds"));
        }
        Ok(())
    }

    fn run_pass(
        &mut self,
        BuiltPass { info, text, pass }: &BuiltPass<'_>,
        model: &mut Model,
        context: &mut Context<'_>,
    ) -> Result<(), Error> {
        announce(&mut self.hooks, text, model)?;
        let before = context.changes();
        let start = Instant::now();
        pass.run(model, context)?;
        let seconds = start.elapsed().as_secs_f64();
        let rewrites = context.changes() - before;
        // Measuring a large graph takes as long as a small pass. Only the essential passes change
        // the graph without counting.
        let size = match self.records.last() {
            Some(last) if rewrites == 0 && !info.essential => last.size,
            _ => Size::of(model),
        };
        let record = PassRecord { pass: text.clone(), seconds, rewrites, size };
        for hook in &mut self.hooks {
            hook.after_pass(&record, model);
        }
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
