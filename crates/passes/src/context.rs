//! What the passes of one run share.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Target;
use crate::check::Checker;
use crate::precision::{Plan, PrecisionReport, PrecisionRule};
use crate::rewrite::growth::Growth;

/// The state of one run of a pipeline, on one model.
pub struct Context<'a> {
    /// What the result may contain. Passes may raise its opset.
    pub target: Target,
    /// Runs the model for passes that need measurements.
    pub checker: Option<Checker<'a>>,
    /// A caller's own rules. They come before the built-in ones.
    pub precision_rules: Vec<Arc<dyn PrecisionRule>>,
    /// Takes the place of calibration and of the rules.
    pub plan: Option<&'a Plan>,
    /// The share of the tolerance that an earlier run's result used, if that is to be repaired.
    pub repair: Option<f64>,
    /// How many more optional rewrites may be made, for bisecting a bad one.
    pub rewrites_left: Option<usize>,
    /// Passes and rules that are left out.
    pub skip: Vec<String>,
    /// Whether to record why rules decline.
    pub trace: bool,
    /// What becomes the report.
    pub findings: Findings,
    pub(crate) form: Form,
    pub(crate) growth: Growth,
    /// Grows with every change, so that a group of passes can tell when it is done.
    pub(crate) changes: usize,
}

/// What the passes did and found.
#[derive(Debug, Default, serde::Serialize)]
pub struct Findings {
    /// How often each rule was applied.
    pub rewrites: BTreeMap<&'static str, usize>,
    /// The last rewrite that a limit on rewrites let through.
    pub last_rewrite: Option<String>,
    /// Things that the user should know, as sentences.
    pub notes: Vec<String>,
    /// With [`Context::trace`]: which rule last declined each node, and why.
    pub trace: Vec<String>,
    /// Why the opset is higher than it was, if nobody asked for that.
    pub opset_raised_for: Option<String>,
    /// Whether a plan was made under rules that gave other nodes, and had to be fitted to these.
    pub plan_was_fitted: bool,
    /// `None` unless the pipeline changed the precision.
    pub precision: Option<PrecisionReport>,
}

/// How much has been established about the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Form {
    Raw,
    /// In order, with inferred types.
    Typed,
    /// Also without functions, and with each operator at its newest version.
    Canonical,
}

impl Context<'_> {
    /// A context that can run no model, skips nothing and has no limit on rewrites.
    pub fn new(target: Target) -> Self {
        Context {
            target,
            checker: None,
            precision_rules: Vec::new(),
            plan: None,
            repair: None,
            rewrites_left: None,
            skip: Vec::new(),
            trace: false,
            findings: Findings::default(),
            form: Form::Raw,
            growth: Growth::default(),
            changes: 0,
        }
    }

    /// Records that `rule` changed the model `count` times.
    pub fn count(&mut self, rule: &'static str, count: usize) {
        if count > 0 {
            self.changes += count;
            *self.findings.rewrites.entry(rule).or_default() += count;
        }
    }

    /// Asks whether an optional rewrite may be made, and records it if so.
    pub fn permit(&mut self, rule: &'static str, subject: impl FnOnce() -> String) -> bool {
        if self.skips(rule) || self.rewrites_left == Some(0) {
            return false;
        }
        if let Some(left) = &mut self.rewrites_left {
            *left -= 1;
            self.findings.last_rewrite = Some(format!("{rule} at {}", subject()));
        }
        self.count(rule, 1);
        true
    }

    /// Whether the pass or rule of this name is left out.
    pub fn skips(&self, name: &str) -> bool {
        self.skip.iter().any(|skipped| skipped == name)
    }

    /// Adds a note for the user, unless it is there already.
    pub fn note(&mut self, sentence: String) {
        if !self.findings.notes.contains(&sentence) {
            self.findings.notes.push(sentence);
        }
    }
}
