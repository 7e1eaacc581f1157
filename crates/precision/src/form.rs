//! The forms that a unit can take, and the pins that hold it to one.

use crate::flow::UnitTable;
use crate::reason::Reason;

/// How a unit is stored and computed in the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Form {
    /// As in the original. Every unit has this form.
    #[default]
    Fp32,
    /// In the low type, fp16 or bf16.
    Low,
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
