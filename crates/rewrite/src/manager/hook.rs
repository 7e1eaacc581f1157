//! Watching a run.

use std::ops::ControlFlow;

use graphlathe_ir::Model;

use super::record::PassRecord;
use crate::error::Error;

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
    for hook in hooks {
        if hook.before_pass(step, model).is_break() {
            return Err(Error::Cancelled);
        }
    }
    Ok(())
}
