//! A model that is ready to run, whole or in pieces.

use std::collections::VecDeque;

use graphlathe_ir::evaluate::{Datum, Evaluator, Feeds, Session};
use graphlathe_ir::{Graph, Model, Name};
use graphlathe_rewrite::manager::Size;

use crate::error::{Error, ORIGINAL};
use crate::inputs::fitted;
use crate::runnable::{Loading, load};
use crate::segments::Chain;

/// Batches go through a chain in groups, so that each piece is loaded once for all of a group. The
/// first group is small, unless the caller knows how much memory its batches take.
const FIRST_GROUP: usize = 2;
const LARGEST_GROUP: usize = 256;
/// The most bytes that the values of one group may take.
const GROUP_BYTES: usize = 256 << 20;

/// The runtime holds several copies of such weights while it rewrites them.
const MAX_OPTIMIZED_BYTES: usize = 256 << 20;

/// A model with its evaluator.
pub struct Loaded<'a> {
    evaluator: &'a dyn Evaluator,
    /// What errors call it.
    role: &'static str,
    loading: Loading,
    model: Model,
    session: Option<Box<dyn Session + 'a>>,
}

impl<'a> Loaded<'a> {
    pub(crate) fn new(
        evaluator: &'a dyn Evaluator,
        model: Model,
        role: &'static str,
    ) -> Loaded<'a> {
        let loading = if role == ORIGINAL { Loading::Reference } else { Loading::Plain };
        Loaded { evaluator, role, loading, model, session: None }
    }

    /// The same model with the runtime's own rewrites, unless it is too large to be loaded whole.
    pub(crate) fn optimized(self) -> Loaded<'a> {
        if can_be_optimized(&self.model) {
            Loaded { loading: Loading::Optimized, ..self }
        } else {
            self
        }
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
            unloaded => {
                unloaded.insert(load(self.evaluator, &self.model, self.loading).map_err(&failed)?)
            }
        };
        session.run(&fitted(&self.model.graph, feeds)).map_err(failed)
    }

    /// Its outputs for each batch in turn. A large model is never loaded whole.
    pub(crate) fn run_all(
        &mut self,
        batches: impl Iterator<Item = Result<Feeds, Error>>,
    ) -> impl Iterator<Item = Result<Vec<Datum>, Error>> {
        self.run_keeping(FIRST_GROUP, batches, |feeds| feeds).map(|run| run?.1)
    }

    /// Like [`Loaded::run_all`], for anything that has feeds, which is given back beside the outcome
    /// of its run. The first `together` are known to fit in memory at once.
    pub(crate) fn run_keeping<T>(
        &mut self,
        together: usize,
        batches: impl Iterator<Item = Result<T, Error>>,
        feeds_of: fn(&T) -> &Feeds,
    ) -> impl Iterator<Item = Result<(T, Outcome), Error>> {
        let chain = if self.loading == Loading::Optimized { None } else { Chain::of(&self.model) };
        let group_size = together.clamp(FIRST_GROUP, LARGEST_GROUP);
        Outputs { loaded: self, chain, batches, feeds_of, group_size, ready: VecDeque::new() }
    }

    pub(crate) fn graph(&self) -> &Graph {
        &self.model.graph
    }
}

pub(crate) fn can_be_optimized(model: &Model) -> bool {
    Size::of(model).constant_bytes <= MAX_OPTIMIZED_BYTES
}

/// The outputs on one batch, or why the model fails on it.
pub(crate) type Outcome = Result<Vec<Datum>, Error>;

/// The iterator of [`Loaded::run_keeping`].
struct Outputs<'l, 'a, T, B> {
    loaded: &'l mut Loaded<'a>,
    /// `None` if the model is run whole.
    chain: Option<Chain>,
    batches: B,
    feeds_of: fn(&T) -> &Feeds,
    group_size: usize,
    /// What has not been handed out of the last group.
    ready: VecDeque<(T, Outcome)>,
}

impl<T, B: Iterator<Item = Result<T, Error>>> Outputs<'_, '_, T, B> {
    fn try_next(&mut self) -> Result<Option<(T, Outcome)>, Error> {
        if let Some(ready) = self.ready.pop_front() {
            return Ok(Some(ready));
        }
        let Some(first) = self.batches.next().transpose()? else { return Ok(None) };
        let Some(chain) = &self.chain else {
            let outcome = self.loaded.run((self.feeds_of)(&first));
            return Ok(Some((first, outcome)));
        };

        let Loaded { evaluator, role, model, loading, .. } = &*self.loaded;
        let mut group = vec![first];
        for batch in self.batches.by_ref().take(self.group_size - 1) {
            group.push(batch?);
        }
        let fit = |batch: &T| fitted(&model.graph, (self.feeds_of)(batch));
        let feeds: Vec<Feeds> = group.iter().map(fit).collect();
        let failed = Error::evaluating(role);
        let results = chain.run(model, *evaluator, *loading, &feeds).map_err(&failed)?;

        let input_bytes: usize = feeds[0].iter().map(|(_, tensor)| tensor.byte_len()).sum();
        let batch_bytes = (input_bytes + results.bytes_per_batch).max(1);
        self.group_size = (GROUP_BYTES / batch_bytes).clamp(1, LARGEST_GROUP);
        let outcomes = results.outputs.into_iter().map(|outputs| outputs.map_err(&failed));
        self.ready = group.into_iter().zip(outcomes).collect();
        Ok(self.ready.pop_front())
    }
}

impl<T, B: Iterator<Item = Result<T, Error>>> Iterator for Outputs<'_, '_, T, B> {
    type Item = Result<(T, Outcome), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.try_next().transpose()
    }
}
