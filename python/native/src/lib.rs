//! `graphlathe._native`, which the Python package wraps. Arguments come in as plain values, and
//! reports go out as JSON and as text.

mod arguments;
mod errors;
mod metric;
mod work;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use graphlathe::check::Tolerance;
use graphlathe::inspect::diff::Diff;
use graphlathe::inspect::interface::Interface;
use graphlathe::inspect::sbs::Criterion;
use graphlathe::inspect::{self, Pattern, SbsOptions, with_types};
use graphlathe::rewrite::manager::{Declared, Options};
use graphlathe::runtime::{self, Host};
use graphlathe::{Compiler, Destination, Encoded, Error, Job, ReportFile, Settings, Source};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use arguments::{Data, Given, Keywords, Request, RuntimeArgs};
use work::{Work, work};

/// The command's allocator, for the same speed. It serves only this module.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A report as JSON and as text.
type Reported = (String, String);

fn reported(report: &(impl serde::Serialize + std::fmt::Display)) -> Reported {
    // Reports hold only strings, numbers, lists and maps with string keys.
    (serde_json::to_string(report).unwrap_or_default(), report.to_string())
}

/// A model in memory, whose weights may be views of files or of a `bytes` object.
#[pyclass(frozen, module = "graphlathe._native")]
struct Model {
    model: Arc<graphlathe::Model>,
    source: Option<Source>,
    /// The other files that it was made with, which saving it must not overwrite.
    inputs: Vec<PathBuf>,
}

impl Model {
    /// The interpreter's signals are not ours to handle, so a truncated file must be noticed before it is read.
    fn checked(&self) -> Result<&graphlathe::Model, Error> {
        self.source.iter().try_for_each(Source::check_unchanged)?;
        Ok(&self.model)
    }
}

#[pymethods]
impl Model {
    #[allow(unsafe_code)]
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let encoded = work(py, None, None, |_| Ok(Encoded::new(self.checked()?)?))?;
        // `bytes(n)` leaves its pages for the filling threads to touch. `PyBytes::new_with` would
        // first clear them on one thread, which takes longer than compiling.
        let len = encoded.byte_len();
        let bytes = py.get_type::<PyBytes>().call1((len,))?.cast_into::<PyBytes>()?;
        // SAFETY: the object holds `len` zeros. Nothing else has seen it, unless `len` is 0.
        let buffer = unsafe {
            std::slice::from_raw_parts_mut(pyo3::ffi::PyBytes_AsString(bytes.as_ptr()).cast(), len)
        };
        work(py, None, None, |_| {
            encoded.fill(buffer);
            Ok(())
        })?;
        Ok(bytes)
    }

    fn save(&self, py: Python<'_>, path: PathBuf, external_data: bool) -> PyResult<Reported> {
        work(py, None, None, |_| {
            let destination = Destination::new(path)?.external_data(external_data);
            let destination = self.source.iter().try_fold(destination, Destination::sparing)?;
            let destination =
                destination.sparing_files(self.inputs.iter().map(PathBuf::as_path))?;
            Ok(reported(&destination.save(&self.model)?))
        })
    }

    /// An edited copy, whose files are treated as this one's are.
    fn edited(&self, py: Python<'_>, model: Given) -> PyResult<Model> {
        let source = self.source.as_ref().map(Source::unmapped);
        Ok(Model { source, inputs: self.inputs.clone(), ..load(py, model)? })
    }
}

#[pyfunction]
fn load(py: Python<'_>, model: Given) -> PyResult<Model> {
    let (model, source) = work(py, None, None, |_| model.load())?;
    Ok(Model { model: model.into(), source, inputs: Vec::new() })
}

#[pyfunction]
fn compile(
    py: Python<'_>,
    model: Given,
    request: Request,
    data: Option<Data>,
    runtime: RuntimeArgs,
    on_step: Py<PyAny>,
) -> PyResult<(Model, Reported)> {
    work(py, Some(runtime.options()?), Some(on_step), |Work { runtime, mut hook, shares }| {
        let (model, source) = model.load()?;
        let (settings, task) = request.task()?;
        // Absolute, since the caller may change its folder before it saves the result.
        let inputs = data.as_ref().and_then(Data::path).into_iter().chain(request.plan.as_deref());
        let inputs: Vec<_> = inputs.flat_map(std::path::absolute).collect();
        let samples = data
            .map(|data| data.samples(&settings.with_fixed_shapes(&model)?.graph))
            .transpose()?;
        let progress = |step: &str, share: f64| shares.report(step, share);
        let mut compiler = Compiler::new(runtime);
        compiler.progress = &progress;
        compiler.settings = settings;
        compiler.samples = samples.as_deref();
        compiler.precision_rules.extend(request.rule());
        compiler.hooks.push(&mut hook);
        let Request { output, external_data, save_plan: plan, report: page, metric, .. } = request;
        compiler.metric = metric::from_python(metric);
        let mut outcome = compiler.perform(
            Job { task, output, external_data, plan, page, inputs: inputs.clone() },
            model,
            source.as_ref(),
        )?;
        outcome.report.spell_remedies(errors::spell);
        let report = reported(&outcome);
        Ok((Model { model: outcome.model.into(), source: outcome.source, inputs }, report))
    })
}

#[pyfunction]
fn validate(
    py: Python<'_>,
    models: (Given, Given),
    data: Option<Data>,
    tolerances: Vec<String>,
    metric: Option<Py<PyAny>>,
    runtime: RuntimeArgs,
) -> PyResult<(bool, Reported)> {
    work(py, Some(runtime.options()?), None, |Work { runtime, .. }| {
        let tolerances: Vec<Tolerance> =
            Options::default().with("tolerance", tolerances).all("tolerance")?;
        let pair = arguments::pair(models, data)?;
        let mut compiler = Compiler::new(runtime);
        compiler.samples = pair.samples();
        compiler.metric = metric::from_python(metric);
        let comparison = compiler.validate(pair.models(), &tolerances)?;
        Ok((comparison.passed() && !comparison.outputs.is_empty(), reported(&comparison)))
    })
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct SbsArgs {
    tolerance: Option<f64>,
    /// atol and rtol.
    elementwise: Option<(f64, f64)>,
    reset: Vec<String>,
    batch: Option<usize>,
    report: Option<PathBuf>,
}

#[pyfunction]
fn side_by_side(
    py: Python<'_>,
    models: (Given, Given),
    data: Option<Data>,
    args: SbsArgs,
    runtime: RuntimeArgs,
) -> PyResult<Reported> {
    let elementwise = args.elementwise.map(|(atol, rtol)| Criterion::Elementwise { atol, rtol });
    let options = SbsOptions {
        criterion: elementwise.or(args.tolerance.map(Criterion::Tolerance)),
        reset: args.reset.iter().map(|text| Pattern::new(text)).collect(),
        batch: args.batch,
    };
    work(py, Some(runtime.options()?), None, |Work { runtime, .. }| {
        let samples = data.as_ref().and_then(Data::path).map(PathBuf::from);
        let pair = arguments::pair(models, data)?;
        let spared = pair.files().chain(samples.as_deref());
        let page = args.report.map(|path| ReportFile::new(path, ReportFile::PAGES, spared));
        let page = page.transpose()?;
        let comparison = inspect::side_by_side(runtime, pair.models(), pair.samples(), &options)?;
        page.iter().try_for_each(|file| file.write(pair.page(&comparison)))?;
        Ok(reported(&comparison.report))
    })
}

#[pyfunction]
fn check(py: Python<'_>, model: Given, settings: Keywords) -> PyResult<Reported> {
    work(py, None, None, |_| {
        let settings: Settings = settings.read()?;
        let (model, _) = model.load()?;
        Ok(reported(&match &settings.target {
            Some(target) => graphlathe::check_for(&model, target),
            None => graphlathe::check(&model),
        }))
    })
}

#[pyfunction]
fn summary(py: Python<'_>, model: Given) -> PyResult<Reported> {
    work(py, None, None, |_| Ok(reported(&Interface::of(&model.load()?.0))))
}

#[pyfunction]
fn stats(py: Python<'_>, model: Given, settings: Keywords) -> PyResult<Reported> {
    work(py, None, None, |_| Ok(reported(&inspect::stats(&model.load()?.0, &settings.read()?)?)))
}

#[pyfunction]
fn diff(py: Python<'_>, a: Given, b: Given) -> PyResult<Reported> {
    let typed = |model: Given| Ok::<_, Error>(with_types(model.load()?.0));
    work(py, None, None, |_| Ok(reported(&Diff::between(&typed(a)?, &typed(b)?))))
}

/// The keywords that cannot be given beside a plan, which holds their values.
#[pyfunction]
fn settled_by_plans() -> Vec<&'static str> {
    let settled = Settings::OPTIONS.iter().filter(|option| option.is_in_plans);
    settled.map(|option| option.field).collect()
}

/// Says which Python this is, and where its `onnxruntime` package lies.
#[pyfunction]
fn set_host(python: PathBuf, packages: Vec<PathBuf>) {
    runtime::set_host(Host { python, packages });
}

/// Runs a command line, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| graphlathe_cli::main(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        Model, check, compile, diff, load, main, set_host, settled_by_plans, side_by_side, stats,
        summary, validate,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
