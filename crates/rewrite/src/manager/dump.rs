//! A hook that shows the IR after each pass.

use std::ops::ControlFlow;

use graphlathe_ir::Model;
use graphlathe_ir::text::{Detail, print};
use similar::TextDiff;

use super::hook::Hook;
use super::record::PassRecord;

/// How much a [`Dump`] shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DumpStyle {
    /// The outline of the whole model.
    Whole,
    /// Only what the pass changed.
    Diff,
}

/// Hands `sink` one piece of text for each pass.
pub struct Dump<F> {
    style: DumpStyle,
    sink: F,
    /// The outline of the model before the current pass; empty until the first pass starts.
    before: String,
}

impl<F: FnMut(&str)> Dump<F> {
    /// Each piece of text starts with a comment that names the pass.
    pub fn new(style: DumpStyle, sink: F) -> Dump<F> {
        Dump { style, sink, before: String::new() }
    }
}

impl<F: FnMut(&str)> Hook for Dump<F> {
    fn before_pass(&mut self, _: &str, model: &Model) -> ControlFlow<()> {
        if self.style == DumpStyle::Diff && self.before.is_empty() {
            self.before = print(model, Detail::Outline).to_string();
        }
        ControlFlow::Continue(())
    }

    fn after_pass(&mut self, record: &PassRecord, model: &Model) {
        let after = print(model, Detail::Outline).to_string();
        let body = match self.style {
            DumpStyle::Whole => after.clone(),
            DumpStyle::Diff => TextDiff::from_lines(&self.before, &after)
                .unified_diff()
                .context_radius(1)
                .to_string(),
        };
        (self.sink)(&format!("// after {}\n{body}", record.pass));
        self.before = after;
    }
}
