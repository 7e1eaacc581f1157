//! What fitting leaves: the rounded weights of each form of each unit.

use graphlathe_ir::{Tensor, ValueId};
use graphlathe_lowering::Level;
use graphlathe_quantize::{RangeTracker, Transform};
use rustc_hash::FxHashMap;

use super::form::Form;

/// Of a whole model.
#[derive(Default)]
pub(super) struct Fit {
    pub units: Vec<FittedUnit>,
    /// Of the values that may get a fixed scale.
    pub ranges: FxHashMap<ValueId, RangeTracker>,
    /// The levels of the inputs that those ranges hold for, if they do not for the whole envelope.
    pub levels: Vec<Level>,
    /// How many batches it was fitted to.
    pub batches: usize,
    /// How many layers saw fewer rows than they have inputs.
    pub starved_layers: usize,
}

#[derive(Default)]
pub(super) struct FittedUnit {
    /// Those with the most error first.
    pub forms: Vec<Fitted>,
    /// How many rows or pixels its layers work on in one run, if that has been seen.
    pub rows: Option<f64>,
}

/// One unit in one form.
pub(super) struct Fitted {
    pub form: Form,
    pub transform: Transform,
    /// Of the transformed input with its headroom, for a fixed scale.
    pub range: [f32; 2],
    /// For an input with a scale for each row.
    pub zero_point: u8,
    /// One for each matrix; none if the weights stay floats.
    pub matrices: Vec<Codes>,
    /// The squared error of the unit's results, as a share of their variance.
    pub noise: f64,
}

/// One rounded matrix.
#[derive(Clone)]
pub(super) struct Codes {
    /// `[outputs, depth]`, except for blocks, which are packed as their operator takes them.
    pub codes: Tensor,
    /// `[outputs, blocks]`.
    pub scales: Tensor,
    /// See [`Rounded::correction`](graphlathe_quantize::Rounded::correction).
    pub correction: Vec<f32>,
}

impl Fit {
    /// Whether some unit has a form with a fixed scale.
    pub fn has_fixed_scales(&self) -> bool {
        self.units.iter().flat_map(|unit| &unit.forms).any(|fitted| fitted.form.is_static())
    }
}

impl FittedUnit {
    pub fn get(&self, form: Form) -> Option<&Fitted> {
        self.forms.iter().find(|fitted| fitted.form == form)
    }
}
