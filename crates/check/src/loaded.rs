//! A model that is ready to run, whole or in pieces.

use std::collections::VecDeque;

use graphlathe_ir::evaluate::{Datum, Evaluator, Feeds, Session};
use graphlathe_ir::{Model, Name};

use crate::error::Error;
use crate::inputs::fitted;
use crate::runnable::load;
use crate::segments::Chain;

/// Batches go through a chain in groups, so that each piece is loaded once for all of a group. The
/// first group is small, since it is not known yet how much memory a batch takes.
const FIRST_GROUP: usize = 2;
const LARGEST_GROUP: usize = 256;
/// The most bytes that the values of one group may take.
const GROUP_BYTES: usize = 256 << 20;

/// A model with its evaluator.
pub struct Loaded<'a> {
    evaluator: &'a dyn Evaluator,
    /// What errors call it.
    role: &'static str,
    model: Model,
    session: Option<Box<dyn Session + 'a>>,
}

impl<'a> Loaded<'a> {
    pub(crate) fn new(
        evaluator: &'a dyn Evaluator,
        model: Model,
        role: &'static str,
    ) -> Loaded<'a> {
        Loaded { evaluator, role, model, session: None }
    }

    /// The names of its outputs.
    pub fn names(&self) -> Vec<Name> {
        let graph = &self.model.graph;
        graph.outputs().iter().map(|port| graph[port.value()].name.clone()).collect()
    }

    /// Its outputs for one batch. The whole model is loaded on the first call, and stays so.
    pub fn run(&mut self, feeds: &Feeds) -> Result<Vec<Datum>, Error> {
        if self.model.graph.outputs().is_empty() {
            return Ok(Vec::new());
        }
        let failed = Error::evaluating(self.role);
        let session = match &mut self.session {
            Some(session) => session,
            unloaded => unloaded.insert(load(self.evaluator, &self.model).map_err(&failed)?),
        };
        session.run(&fitted(&self.model.graph, feeds)).map_err(failed)
    }

    /// Its outputs for each batch in turn. A large model is never loaded whole.
    pub(crate) fn run_all(
        &mut self,
        batches: impl Iterator<Item = Result<Feeds, Error>>,
    ) -> impl Iterator<Item = Result<Vec<Datum>, Error>> {
        let chain = Chain::of(&self.model);
        Outputs { loaded: self, chain, batches, group_size: FIRST_GROUP, ready: VecDeque::new() }
    }
}

/// The iterator of [`Loaded::run_all`].
struct Outputs<'l, 'a, B> {
    loaded: &'l mut Loaded<'a>,
    /// `None` if the model is run whole.
    chain: Option<Chain>,
    batches: B,
    group_size: usize,
    /// The outputs of the last group that have not been handed out.
    ready: VecDeque<Vec<Datum>>,
}

impl<B: Iterator<Item = Result<Feeds, Error>>> Outputs<'_, '_, B> {
    fn try_next(&mut self) -> Result<Option<Vec<Datum>>, Error> {
        if let Some(outputs) = self.ready.pop_front() {
            return Ok(Some(outputs));
        }
        let Some(first) = self.batches.next().transpose()? else { return Ok(None) };
        let Some(chain) = &self.chain else { return self.loaded.run(&first).map(Some) };

        let Loaded { evaluator, role, model, .. } = &*self.loaded;
        let mut group = vec![fitted(&model.graph, &first)];
        for feeds in self.batches.by_ref().take(self.group_size - 1) {
            group.push(fitted(&model.graph, &feeds?));
        }
        let results = chain.run(model, *evaluator, &group).map_err(Error::evaluating(role))?;

        let input_bytes: usize = group[0].iter().map(|(_, tensor)| tensor.byte_len()).sum();
        let batch_bytes = (input_bytes + results.bytes_per_batch).max(1);
        self.group_size = (GROUP_BYTES / batch_bytes).clamp(1, LARGEST_GROUP);
        self.ready = results.outputs.into();
        Ok(self.ready.pop_front())
    }
}

impl<B: Iterator<Item = Result<Feeds, Error>>> Iterator for Outputs<'_, '_, B> {
    type Item = Result<Vec<Datum>, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.try_next().transpose()
    }
}
