//! The seam between passes, which need to run models, and runtimes, which can.

use crate::{Model, Name, Tensor};

/// A value at run time.
#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    /// A dense tensor.
    Tensor(Tensor),
    /// The elements of a sequence, in order.
    Sequence(Vec<Datum>),
    /// Keys and values, in the order of the keys.
    Map(Tensor, Tensor),
    /// An optional that holds nothing.
    Absent,
}

/// Values for a model's inputs, by name.
pub type Feeds = Vec<(Name, Tensor)>;

/// Inputs for one run after another, each of which may fail to be read.
pub type Batches<'a> = Box<dyn Iterator<Item = Result<Feeds, EvalError>> + 'a>;

/// Sample inputs. They are gone through several times, and need not all be in memory.
pub trait Samples: Sync {
    /// Starts at the first batch. Every call must give the same batches in the same order.
    fn batches(&self) -> Batches<'_>;

    /// Whether they were made up, not taken from real use.
    fn are_generated(&self) -> bool {
        false
    }
}

impl Samples for Vec<Feeds> {
    fn batches(&self) -> Batches<'_> {
        Box::new(self.iter().cloned().map(Ok))
    }
}

impl Datum {
    /// The size of its tensors' data, without a map's keys.
    pub fn byte_len(&self) -> usize {
        match self {
            Datum::Tensor(tensor) | Datum::Map(_, tensor) => tensor.byte_len(),
            Datum::Sequence(elements) => elements.iter().map(Datum::byte_len).sum(),
            Datum::Absent => 0,
        }
    }
}

/// Why a model gave no outputs.
#[derive(Debug, thiserror::Error)]
pub enum EvalError {
    /// The runtime or the samples are missing or unusable; no model would run.
    #[error("{0}")]
    Unavailable(String),
    /// Like [`EvalError::Unavailable`], where the cause is that the runtime's library was not found.
    #[error("{message}")]
    NotInstalled {
        /// What was looked for, and how to get it.
        message: String,
        /// Whether it could have been fetched, had the caller allowed that.
        is_offline: bool,
    },
    /// The runtime refuses this model.
    #[error("the runtime cannot load it: {0}")]
    Load(String),
    /// The model has loaded, but fails on these inputs.
    #[error("it fails to run: {0}")]
    Run(String),
}

impl EvalError {
    /// Whether the model is at fault. Otherwise no model would run.
    pub fn is_of_model(&self) -> bool {
        matches!(self, EvalError::Load(_) | EvalError::Run(_))
    }
}

/// Something that runs models.
pub trait Evaluator: Sync {
    /// Prepares a model whose nodes are in order and legal at its opsets.
    fn load(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError>;

    /// Like [`Evaluator::load`], for the model that others are held against. A device whose own
    /// kernels are in question runs it elsewhere.
    fn load_reference(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        self.load(model)
    }

    /// Like [`Evaluator::load`], with the rewrites that the runtime makes for its users. Only so does
    /// it turn QuantizeLinear and DequantizeLinear into kernels on integers.
    fn load_optimized(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        self.load(model)
    }

    /// Fails as [`Evaluator::load`] would, if possible without reading the weights.
    fn accepts(&self, model: &Model) -> Result<(), EvalError> {
        self.load(model).map(drop)
    }

    /// Whether f16 and bf16 values are really held in those types. If not, callers emulate that.
    fn rounds_natively(&self) -> bool;

    /// What runs the models, for reports.
    fn describe(&self) -> String;
}

/// A model that is ready to run.
pub trait Session: Send {
    /// Returns the outputs in the model's order.
    fn run(&mut self, feeds: &Feeds) -> Result<Vec<Datum>, EvalError>;
}

/// The evaluator of a compiler that runs no models.
pub struct NoEvaluator;

impl Evaluator for NoEvaluator {
    fn load(&self, _: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        Err(EvalError::Unavailable(
            "this job has to run the model, and the compiler was given no evaluator".into(),
        ))
    }

    fn rounds_natively(&self) -> bool {
        false
    }

    fn describe(&self) -> String {
        "nothing".into()
    }
}
