//! A model that is ready to run, whole or in pieces.

use std::collections::VecDeque;

use graphlathe_ir::evaluate::{Datum, Evaluator, Feeds, Session};
use graphlathe_ir::{Model, Name};

use super::inputs::fitted;
use super::runnable::load;
use crate::error::Error;
use crate::segments::Chain;

/// How many batches go through a chain of pieces together: at first, and at most.
const FIRST_GROUP: usize = 2;
const LARGEST_GROUP: usize = 256;
/// What the values of such a group may take.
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
    pub(super) fn new(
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
        let session = self.session.take().map_or_else(|| load(self.evaluator, &self.model), Ok);
        self.session
            .insert(session.map_err(&failed)?)
            .run(&fitted(&self.model.graph, feeds))
            .map_err(failed)
    }

    /// Its outputs for each batch in turn. A large model is never loaded whole.
    pub(super) fn run_all(
        &mut self,
        mut batches: impl Iterator<Item = Result<Feeds, Error>>,
    ) -> impl Iterator<Item = Result<Vec<Datum>, Error>> {
        let (mut chain, mut ready, mut group) = (None, VecDeque::new(), FIRST_GROUP);
        let mut next = move || {
            if ready.is_empty() {
                let Some(first) = batches.next().transpose()? else { return Ok(None) };
                let Some(chain) = chain.get_or_insert_with(|| Chain::of(&self.model)) else {
                    return self.run(&first).map(Some);
                };
                let feeds = std::iter::once(Ok(first)).chain(batches.by_ref().take(group - 1));
                let feeds: Vec<_> = feeds
                    .map(|feeds| Ok(fitted(&self.model.graph, &feeds?)))
                    .collect::<Result<_, Error>>()?;
                let (outputs, bytes) = chain
                    .run(&self.model, self.evaluator, &feeds)
                    .map_err(Error::evaluating(self.role))?;
                let fed: usize = feeds[0].iter().map(|(_, tensor)| tensor.byte_len()).sum();
                (ready, group) =
                    (outputs.into(), (GROUP_BYTES / (bytes + fed).max(1)).clamp(1, LARGEST_GROUP));
            }
            Ok(ready.pop_front())
        };
        std::iter::from_fn(move || next().transpose())
    }
}
