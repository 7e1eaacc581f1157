//! The forms that a unit can take, and the pins that hold it to one.

use crate::flow::UnitTable;
use crate::precision::LowPrecision;
use crate::reason::Reason;

/// How a unit is stored and computed in the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Form {
    /// As in the original. Every unit has this form.
    #[default]
    Fp32,
    /// Computed in fp32, from weights that the file holds in the low type.
    Stored,
    /// In the low type, fp16 or bf16.
    Low,
}

impl Form {
    pub const ALL: [Form; 3] = [Form::Fp32, Form::Stored, Form::Low];

    /// As plans and reports have it.
    pub fn spelled(self, low: LowPrecision) -> String {
        match self {
            Form::Fp32 => "fp32".into(),
            Form::Stored => format!("{low}-weights"),
            Form::Low => low.to_string(),
        }
    }
}

/// A decision that a unit has a certain form.
#[derive(Clone, Debug)]
pub(crate) struct Pin {
    pub form: Form,
    pub reason: Reason,
    /// The figures or the names behind the reason.
    detail: Option<String>,
}

/// The placement chooses the forms of the units that have no pin.
pub(crate) type Pins = UnitTable<Option<Pin>>;

impl Pin {
    pub fn new(form: Form, reason: Reason) -> Pin {
        Pin { form, reason, detail: None }
    }

    pub fn fp32(reason: Reason) -> Pin {
        Pin::new(Form::Fp32, reason)
    }

    pub fn low(reason: Reason) -> Pin {
        Pin::new(Form::Low, reason)
    }

    pub fn is_low(&self) -> bool {
        self.form == Form::Low
    }

    /// Whether it asks for the low type without the user having done so, and so may be overruled.
    pub fn is_preference(&self) -> bool {
        self.form == Form::Low && matches!(self.reason, Reason::Heavy | Reason::Quantized)
    }

    /// The same, with the weights stored in the low type.
    pub fn stored(self) -> Pin {
        Pin { form: Form::Stored, ..self }
    }

    pub fn with_detail(self, detail: String) -> Pin {
        Pin { detail: Some(detail), ..self }
    }

    /// The reason and its detail, as the report words them.
    pub fn explanation(&self) -> String {
        match &self.detail {
            None => self.reason.phrase().into(),
            // A plan holds the whole explanation of the run that made it.
            Some(detail) if self.reason == Reason::Plan => detail.clone(),
            Some(detail) => format!("{}: {detail}", self.reason.phrase()),
        }
    }
}
