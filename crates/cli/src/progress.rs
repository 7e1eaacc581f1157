//! Shows the running pass on a terminal.

use std::ops::ControlFlow;
use std::time::Duration;

use graphlathe::Model;
use graphlathe::rewrite::manager::Hook;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The length of the bar of a long step.
const STEPS: u64 = 1000;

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
        self.0.set_style(ProgressStyle::default_spinner());
        self.0.set_message(step.to_string());
    }

    /// Shows that `share` of a long step is done, and how long the rest will take.
    pub fn advance(&self, step: &str, share: f64) {
        if self.0.message() != step {
            let style = ProgressStyle::with_template("{spinner} {msg:6} {bar:30} {eta} left");
            self.0.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            self.0.set_message(step.to_string());
            self.0.set_length(STEPS);
            self.0.reset();
        }
        self.0.set_position((share * STEPS as f64) as u64);
    }
}

impl Hook for Progress {
    fn before_pass(&mut self, pass: &str, _: &Model) -> ControlFlow<()> {
        self.show(pass);
        ControlFlow::Continue(())
    }
}
