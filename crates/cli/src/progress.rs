//! Shows the running pass on a terminal.

use std::ops::ControlFlow;
use std::time::Duration;

use graphlathe::Model;
use graphlathe::rewrite::manager::Hook;
use indicatif::{ProgressBar, ProgressFinish};

/// Draws nothing unless standard error is a terminal, and leaves nothing behind.
#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Progress {
    pub fn start(wanted: bool) -> Progress {
        let bar = if wanted { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Progress(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, step: &str) {
        self.0.set_message(step.to_string());
    }
}

impl Hook for Progress {
    fn before_pass(&mut self, pass: &str, _: &Model) -> ControlFlow<()> {
        self.show(pass);
        ControlFlow::Continue(())
    }
}
