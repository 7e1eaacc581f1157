//! Runs the original on the samples and on all that is derived from them.

use std::rc::Rc;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Graph, Tensor};
use itertools::Itertools;

use super::change::Change;
use super::choose::{Base, LOUDER, QUIETER, QUIETEST};
use super::domain::{Outcome, Outside, least_scale, rounded, within_domain};
use super::observe::{Instrumented, Observed};
use super::{Calibration, Envelope, Peak, growth};
use crate::case::{Case, Derivation, is_all_zero, usual_size};
use crate::error::{Error, ORIGINAL};
use crate::inputs::{Input, fed};
use crate::reference::Reference;

/// How many samples are changed in level, besides the loudest, if they take other branches or are cheap.
const MAX_OTHER_BASES: usize = 3;
/// How many inputs are tried in search of a branch: where a run is cheap, and where it is not.
const MAX_DETOURS: [usize; 2] = [32, 6];
/// The smallest magnitude at which fp16 has its full precision.
const FP16_SMALLEST: f32 = 6.1e-5;

/// What has been found so far.
pub(crate) struct Survey<'a, 'e> {
    model: Instrumented<'e>,
    graph: &'a Graph,
    inputs: &'a [Input],
    envelope: &'a Envelope,
    peaks: Vec<Option<Peak>>,
    reached: Vec<bool>,
    has_been_nonzero: Vec<bool>,
    /// Whether some value is a square of the input that fp16 loses on quiet inputs.
    has_squares: bool,
    findings: Findings,
}

/// What a survey leaves for the check.
pub(crate) struct Findings {
    /// The surveyed model's outputs on the samples.
    pub reference: Reference,
    pub derived: Vec<Case>,
    /// What a run of each sample, and then of each derived batch, takes in multiply-adds.
    pub efforts: Vec<f64>,
    pub not_covered: Vec<String>,
}

/// The samples that others are derived from.
struct Bases<'a> {
    loudest: Rc<Base<'a>>,
    longest: Rc<Base<'a>>,
    others: Vec<Rc<Base<'a>>>,
}

/// A change that is yet to be run.
struct Attempt<'a> {
    base: Rc<Base<'a>>,
    change: Change,
    one_row: bool,
}

impl<'a> Attempt<'a> {
    fn all(base: &Rc<Base<'a>>, changes: impl IntoIterator<Item = Change>) -> Vec<Attempt<'a>> {
        let attempt =
            |change| Attempt { base: base.clone(), change, one_row: base.is_cut_to_one_row() };
        changes.into_iter().map(attempt).collect()
    }

    /// Whether it is of a size that the user has stated, and so has to be heard of if it fails.
    fn is_of_stated_size(&self) -> bool {
        let Change::Length(length) = &self.change else { return false };
        let limits = &self.base.axes.groups[length.groups[0]].limits;
        limits.as_ref().is_some_and(|limits| limits.high == length.goal as f64)
    }

    /// What to try if this is outside the original's domain.
    fn fallback(&self, why: Outside) -> Option<Attempt<'a>> {
        let base = self.base.clone();
        let may_need_its_rows = !matches!(self.change, Change::Length(_)) && why == Outside::Fails;
        if self.one_row && may_need_its_rows {
            return Some(Attempt { base, change: self.change.clone(), one_row: false });
        }
        Some(Attempt { base, change: self.change.milder()?, one_row: self.one_row })
    }
}

impl<'a, 'e> Survey<'a, 'e> {
    pub fn new(
        model: Instrumented<'e>,
        graph: &'a Graph,
        inputs: &'a [Input],
        envelope: &'a Envelope,
    ) -> Self {
        let reference = Reference::new(model.names.clone(), model.kinds.clone());
        Survey {
            peaks: Vec::new(),
            reached: vec![false; model.blocks.len()],
            has_been_nonzero: vec![false; model.names.len()],
            has_squares: false,
            findings: Findings {
                reference,
                derived: Vec::new(),
                efforts: Vec::new(),
                not_covered: Vec::new(),
            },
            model,
            graph,
            inputs,
            envelope,
        }
    }

    pub fn run(
        mut self,
        samples: impl Iterator<Item = Result<Feeds, Error>>,
        are_generated: bool,
    ) -> Result<(Calibration, Findings), Error> {
        if let Some(mut bases) = self.run_samples(samples, are_generated)? {
            self.enter_branches(&mut bases)?;
            self.run_changes(&bases, are_generated)?;
        }
        let Survey { model, peaks, reached, has_been_nonzero, mut findings, .. } = self;
        let unreached = std::iter::zip(model.blocks, reached).filter(|(_, reached)| !reached);
        let unreached = unreached.map(|(block, _)| block).collect_vec();
        match unreached.len() {
            0 => {}
            1 => findings.not_covered.push("a branch that no input takes".into()),
            count => findings.not_covered.push(format!("{count} branches that no input takes")),
        }
        let blank = std::iter::zip(model.names, has_been_nonzero).filter(|(_, nonzero)| !nonzero);
        let blank_outputs = blank.map(|(name, _)| name).collect();
        Ok((Calibration { peaks, unreached, blank_outputs }, findings))
    }

    /// `None` if there are no samples.
    fn run_samples(
        &mut self,
        samples: impl Iterator<Item = Result<Feeds, Error>>,
        are_generated: bool,
    ) -> Result<Option<Bases<'a>>, Error> {
        let Survey { model, inputs, envelope, .. } = self;
        let (inputs, stated) = (*inputs, &envelope.stated);
        let loudness = |base: &Base<'_>| {
            let floats = inputs.iter().filter(|input| input.purpose.has_level());
            let tensors = floats.filter_map(|input| fed(&base.observed.feeds, &input.name));
            tensors.filter_map(Tensor::magnitudes).map(|x| x.peak).fold(0.0, f32::max)
        };
        let length = |base: &Base<'_>| {
            let has_rows = base.axes.rows().is_none_or(|rows| base.axes.groups[rows].size > 0);
            (has_rows, base.axes.lengths().map(|group| base.axes.groups[group].size).sum::<usize>())
        };
        let mut bases: Option<Bases<'a>> = None;
        for observed in model.run(0, samples) {
            let base = Rc::new(Base::new(observed?, inputs, stated));
            let observed = &base.observed;
            merge_peaks(&mut self.peaks, observed, |peak, _, seen| {
                peak.on_samples = peak.on_samples.max(seen)
            });
            let takes_new_branch = merge_flags(&mut self.reached, observed.reached.iter().copied());
            merge_flags(
                &mut self.has_been_nonzero,
                observed.outputs.iter().map(|x| !is_all_zero(x)),
            );
            self.findings.efforts.push(observed.work.effort(1.0, 1.0));
            self.findings.reference.record(observed.outputs.clone());

            let first =
                || Bases { loudest: base.clone(), longest: base.clone(), others: Vec::new() };
            let bases = bases.get_or_insert_with(first);
            if loudness(&base) > loudness(&bases.loudest) {
                bases.loudest = base.clone();
            }
            // Later generated batches have odd sizes on purpose.
            if !are_generated && length(&base) > length(&bases.longest) {
                bases.longest = base.clone();
            }
            let has_room = bases.others.len() < MAX_OTHER_BASES;
            if takes_new_branch || (has_room && base.is_cheap()) {
                bases.others.push(base);
            }
        }
        Ok(bases)
    }

    /// Tries inputs that may take other branches. Those that do count as samples from here on.
    fn enter_branches(&mut self, bases: &mut Bases<'a>) -> Result<(), Error> {
        // A branch that has been entered may hold further ones.
        let mut starts = vec![bases.longest.clone()];
        while let Some(start) = starts.pop()
            && self.reached.contains(&false)
        {
            let most = MAX_DETOURS[usize::from(!start.is_cheap())];
            let detours = start.detours().into_iter().take(most);
            let attempts =
                detours.map(|change| Attempt { base: start.clone(), change, one_row: false });
            for (attempt, outcome) in self.observe(attempts.collect())? {
                let Ok(observed) = outcome else { continue };
                if merge_flags(&mut self.reached, observed.reached.iter().copied()) {
                    merge_peaks(&mut self.peaks, &observed, |peak, _, seen| {
                        peak.on_samples = peak.on_samples.max(seen)
                    });
                    self.keep(&attempt, &observed);
                    let base = Rc::new(Base::new(observed, self.inputs, &self.envelope.stated));
                    bases.others.push(base.clone());
                    starts.push(base);
                }
            }
        }
        Ok(())
    }

    fn run_changes(&mut self, bases: &Bases<'a>, are_generated: bool) -> Result<(), Error> {
        let Bases { loudest, longest, others } = bases;
        let leveled =
            [loudest].into_iter().chain(others).unique_by(|base| Rc::as_ptr(base)).collect_vec();
        let mut attempts = Vec::new();
        for base in &leveled {
            attempts.extend(Attempt::all(base, base.levels(&[LOUDER, QUIETEST])));
            attempts.extend(Attempt::all(base, base.ranges()));
        }
        attempts.extend(Attempt::all(longest, longest.paddings()));
        let is_new = |change: &Change| {
            let description = change.to_string();
            !self.findings.derived.iter().any(|case| case.description() == Some(&description))
        };
        attempts.extend(Attempt::all(longest, longest.flags().into_iter().filter(is_new)));
        self.findings.not_covered.extend(loudest.kept_levels());
        for base in [longest].into_iter().chain(others).unique_by(|base| &base.observed.reached) {
            attempts.extend(Attempt::all(base, base.lengths()));
            attempts.extend(Attempt::all(base, base.more_trips()));
        }
        let stuck = self.run_until_done(attempts)?;

        let mut attempts = Vec::new();
        for base in leveled.iter().filter(|base| base.is_cheap() || self.has_squares) {
            attempts.extend(Attempt::all(base, base.levels(&QUIETER)));
            if are_generated && self.has_squares {
                attempts.extend(Attempt::all(base, base.as_pcm()));
            }
        }
        if stuck > 1 {
            attempts.extend(Attempt::all(longest, longest.all_lengths().map(Change::Length)));
        }
        self.run_until_done(attempts)?;
        Ok(())
    }

    /// Runs `attempts`, and the fallbacks of those that fail. Returns how many axes could not grow at all.
    fn run_until_done(&mut self, mut attempts: Vec<Attempt<'a>>) -> Result<usize, Error> {
        let mut stuck = 0;
        while !attempts.is_empty() {
            for (attempt, outcome) in self.observe(std::mem::take(&mut attempts))? {
                match outcome {
                    Ok(observed) => self.take_in(&attempt, &observed),
                    Err(why) => {
                        let fallback = attempt.fallback(why);
                        if fallback.is_none() || attempt.is_of_stated_size() {
                            stuck += usize::from(matches!(attempt.change, Change::Length(_)));
                            self.findings.not_covered.push(format!(
                                "{} ({})",
                                attempt.change,
                                why.phrase()
                            ));
                        }
                        attempts.extend(fallback);
                    }
                }
            }
        }
        Ok(stuck)
    }

    fn observe(
        &mut self,
        attempts: Vec<Attempt<'a>>,
    ) -> Result<Vec<(Attempt<'a>, Outcome)>, Error> {
        let interface = self.envelope.interface;
        let mut outcomes = Vec::new();
        let mut derived = Vec::new();
        for attempt in attempts {
            let Base { observed, axes, .. } = &*attempt.base;
            match attempt.change.apply(self.graph, &observed.feeds, axes, attempt.one_row) {
                Some(feeds) => derived.push((attempt, rounded(feeds, interface))),
                None => outcomes.push((attempt, Err(Outside::NotDerived))),
            }
        }
        let (attempts, feeds): (Vec<_>, Vec<_>) = derived.into_iter().unzip();
        let runs = self.model.run(feeds.len(), feeds.into_iter().map(Ok));
        for (attempt, run) in attempts.into_iter().zip(runs) {
            let outcome = match run {
                Ok(observed) => within_domain(&attempt.base.observed, observed, interface),
                Err(error) if error.is_failed_run_of(ORIGINAL) => Err(Outside::Fails),
                Err(error) => return Err(error),
            };
            outcomes.push((attempt, outcome));
        }
        Ok(outcomes)
    }

    fn take_in(&mut self, attempt: &Attempt<'a>, observed: &Observed) {
        let on_sample = &attempt.base.observed.peaks;
        let mut has_squares = false;
        merge_peaks(&mut self.peaks, observed, |peak, index, seen| {
            let before = on_sample[index].unwrap_or(0.0);
            let mut reach = seen;
            match &attempt.change {
                Change::Length(length) => reach = growth::extrapolated(before, seen, length),
                &Change::Level { factor, .. } if seen < FP16_SMALLEST => {
                    has_squares |= factor < 1.0 && growth::is_square(before, seen, factor);
                }
                _ => {}
            }
            peak.on_envelope = peak.on_envelope.max(reach);
        });
        self.has_squares |= has_squares;
        merge_flags(&mut self.reached, observed.reached.iter().copied());
        self.keep(attempt, observed);
    }

    /// Makes a derived batch part of the check.
    fn keep(&mut self, attempt: &Attempt<'a>, observed: &Observed) {
        merge_flags(&mut self.has_been_nonzero, observed.outputs.iter().map(|x| !is_all_zero(x)));
        let level = if let Change::Level { factor, .. } = attempt.change { factor } else { 1.0 };
        let outputs = &attempt.base.observed.outputs;
        let least_scales = outputs.iter().map(|output| least_scale(output, level)).collect();
        let floors =
            if level < 1.0 { Some(outputs.iter().map(usual_size).collect()) } else { None };
        let description = attempt.change.to_string();
        self.findings.derived.push(Case {
            number: self.findings.efforts.len(),
            feeds: observed.feeds.clone(),
            wanted: observed.outputs.clone(),
            derivation: Some(Derivation { description, least_scales, floors }),
        });
        self.findings.efforts.push(observed.work.effort(1.0, 1.0));
    }
}

/// Calls `update` with the peak so far, the position and the reading of each value that was computed.
fn merge_peaks(
    peaks: &mut Vec<Option<Peak>>,
    observed: &Observed,
    mut update: impl FnMut(&mut Peak, usize, f32),
) {
    peaks.resize(observed.peaks.len(), None);
    for (index, (peak, seen)) in peaks.iter_mut().zip(&observed.peaks).enumerate() {
        if let Some(seen) = *seen {
            update(peak.get_or_insert_default(), index, seen);
        }
    }
}

/// Sets each of `flags` that is set in `new`, and says whether that changed any.
fn merge_flags(flags: &mut [bool], new: impl Iterator<Item = bool>) -> bool {
    let mut has_changed = false;
    for (flag, new) in flags.iter_mut().zip(new) {
        has_changed |= new && !*flag;
        *flag |= new;
    }
    has_changed
}
