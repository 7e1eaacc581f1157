//! What quantizing needs from its caller, and keeps from one attempt to the next.

use graphlathe_check::segments::Stow;
use graphlathe_ir::evaluate::Feeds;

use super::fitted::Fit;
use super::form::Form;

/// Hears of a long step by its name, and which share of it is done.
pub type Progress<'a> = &'a (dyn Fn(&str, f64) + Sync);

/// One model's quantization. It is fitted once, however often the pipeline is run.
pub struct Quantizer<'a> {
    /// The batches to fit to, which the checker must not have. With none, nothing is fitted.
    pub(super) samples: Vec<Feeds>,
    pub(super) stow: Stow<'a>,
    pub(super) progress: Progress<'a>,
    pub(super) fit: Option<Fit>,
    /// For each unit and each of its fitted forms, the squared share of the aim that it takes.
    pub(super) estimates: Option<Vec<Vec<f64>>>,
    /// The form of each unit in the last result.
    pub(super) last: Option<Vec<Form>>,
    /// How many searches have followed the first.
    pub(super) repairs: i32,
    /// The bytes that the search counted for those forms, and those of the file that they did not explain.
    pub(super) counted_bytes: u64,
    pub(super) other_bytes: Option<u64>,
}

impl<'a> Quantizer<'a> {
    /// Rounded weights go to `stow`, so that only those of one layer are in memory.
    pub fn new(samples: Vec<Feeds>, stow: Stow<'a>, progress: Progress<'a>) -> Quantizer<'a> {
        Quantizer {
            samples,
            stow,
            progress,
            fit: None,
            estimates: None,
            last: None,
            repairs: 0,
            counted_bytes: 0,
            other_bytes: None,
        }
    }

    /// Takes in the size of the last result's file, so that the next comes closer to a limit on that.
    pub fn learn_size(&mut self, bytes: u64) {
        self.other_bytes = Some(bytes.saturating_sub(self.counted_bytes));
    }
}
