//! How the conversion gets into a pipeline.

use std::cell::RefCell;

use graphlathe_check::Tolerances;
use graphlathe_ir::Model;
use graphlathe_rewrite::manager::{Declared, Options, PassInfo, PassManager};
use graphlathe_rewrite::{Context, Error};

use crate::convert::{Converted, convert};
use crate::doubles::{self, NARROW_FP64};
use crate::error::Error as PrecisionError;
use crate::options::PrecisionOptions;
use crate::quantization::{QuantizationReport, quantize};
use crate::resources::{Resources, Retry};
use crate::{PASS, QUANTIZE};

/// The passes as a registry holds them. They refuse to run unless a [`Conversion`] is bound in their place.
pub fn passes() -> Vec<PassInfo> {
    let unbound = |name: &'static str, summary: &'static str| {
        let build = move |options: &Options| {
            suited(name, PrecisionOptions::parse(options)?)?;
            Ok(move |_: &mut Model, _: &mut Context<'_>| {
                Err(PrecisionError::NeedsSamples(name).into())
            })
        };
        let info = PassInfo::with_options(name, summary, build).canonical().essential();
        info.options_of::<PrecisionOptions>()
    };
    vec![
        doubles::pass(),
        unbound(
            QUANTIZE,
            "Quantizes to int8, int4 or fp8 as far as a tolerance or a size allows; the result is checked.",
        ),
        unbound(
            PASS,
            "Converts to fp16 or bf16 where that is safe; the result is checked on sample inputs.",
        ),
    ]
}

/// Fails unless the pass `name` is the one for the precision of `options`.
fn suited(name: &'static str, options: PrecisionOptions) -> Result<PrecisionOptions, Error> {
    let precision = options.precision;
    if precision.is_quantized() == (name == QUANTIZE) {
        return Ok(options);
    }
    Err(PrecisionError::NotForPrecision { option: name, precision }.into())
}

/// What the last call of each pass did.
#[derive(Default)]
pub struct Finished {
    /// `None` unless something was converted to fp16 or bf16.
    pub converted: Option<Converted>,
    /// `None` unless something was quantized.
    pub quantization: Option<QuantizationReport>,
    /// Whether a plan of a quantization was made for other layers, and had to be fitted to these.
    pub layers_were_fitted: bool,
    /// What a quantized result is held to.
    pub tolerances: Option<Tolerances>,
}

/// Gives the passes their [`Resources`] for one run of a pipeline, and collects what they report.
///
/// [`bind`](Conversion::bind) it to the manager, run the pipeline, then
/// [`finish`](Conversion::finish).
pub struct Conversion<'a, 'c> {
    options: &'a PrecisionOptions,
    // In cells, because a pipeline may name the pass more than once, and each call shares them.
    resources: RefCell<Resources<'a, 'c>>,
    finished: RefCell<Finished>,
}

impl<'a, 'c> Conversion<'a, 'c> {
    /// A call of the pass that was written from `options` uses them as they are. Any other call
    /// reads its own from the pipeline.
    pub fn new(options: &'a PrecisionOptions, resources: Resources<'a, 'c>) -> Self {
        Conversion { options, resources: RefCell::new(resources), finished: RefCell::default() }
    }

    /// Has `manager` run this wherever a pipeline names one of the passes.
    pub fn bind<'m>(&'m self, manager: &mut PassManager<'m>) {
        manager.bind(NARROW_FP64, move |_: &Options| {
            Ok(move |model: &mut Model, context: &mut Context<'_>| {
                let checker = &mut self.resources.borrow_mut().checker;
                doubles::narrow(model, context, self.options, checker.as_deref_mut())
            })
        });
        manager.bind(QUANTIZE, move |written: &Options| {
            let options = suited(QUANTIZE, self.options_for(written)?)?;
            Ok(move |model: &mut Model, context: &mut Context<'_>| {
                let resources = &mut *self.resources.borrow_mut();
                let quantized = quantize(model, context, &options, resources)?;
                // New forms may be all the repair that is needed.
                if !quantized.is_unchanged && matches!(resources.retry, Some(Retry::Search(_))) {
                    resources.retry = None;
                }
                resources.tolerances.clone_from(&quantized.tolerances);
                let finished = &mut *self.finished.borrow_mut();
                finished.quantization = Some(quantized.report);
                finished.tolerances = quantized.tolerances;
                finished.layers_were_fitted = quantized.plan_was_fitted;
                Ok(())
            })
        });
        manager.bind(PASS, move |written: &Options| {
            let options = suited(PASS, self.options_for(written)?)?;
            Ok(move |model: &mut Model, context: &mut Context<'_>| {
                let converted =
                    convert(model, context, &options, &mut self.resources.borrow_mut())?;
                self.finished.borrow_mut().converted = Some(converted);
                Ok(())
            })
        });
    }

    /// What the passes did.
    pub fn finish(self) -> Finished {
        self.finished.into_inner()
    }

    fn options_for(&self, written: &Options) -> Result<PrecisionOptions, Error> {
        if *written == self.options.to_options() {
            Ok(self.options.clone())
        } else {
            PrecisionOptions::parse(written)
        }
    }
}
