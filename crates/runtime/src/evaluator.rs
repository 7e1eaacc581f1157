//! Sessions on ONNX Runtime.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Session};
use graphlathe_ir::{Model, Name, Names};
use ort::logging::LogLevel;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::session::{RunOptions, SessionInputValue};

use crate::library::{self, Library};
use crate::values;
use crate::weights::{Resident, detach_weights};

/// Where ONNX Runtime computes. It parses from `cpu`, `cuda`, `cuda:N` or `trt`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Provider {
    /// It computes much of fp16 in fp32, so checks emulate the rounding.
    #[default]
    Cpu,
    /// With the number of the device.
    Cuda(u16),
    /// With CUDA for the nodes that TensorRT does not take.
    TensorRt,
}

/// Takes a message for the user.
pub type Announce = dyn Fn(&str) + Send + Sync;

/// How ONNX Runtime is found and set up.
#[derive(Clone, Default)]
pub struct RuntimeOptions {
    /// Where models run. One that is not available is an error, not a fall back to the CPU.
    pub provider: Provider,
    /// The shared library. Without it, `ORT_DYLIB_PATH` is tried, then an installed Python package,
    /// graphlathe's cache and the system, and at last the library is fetched into the cache.
    pub library: Option<PathBuf>,
    /// Shared libraries of custom operators.
    pub operator_libraries: Vec<PathBuf>,
    /// Libraries of TensorRT plugins, for [`Provider::TensorRt`].
    pub trt_plugins: Vec<PathBuf>,
    /// Forbids fetching.
    pub offline: bool,
    /// Called with a message before a fetch starts.
    pub on_fetch: Option<Arc<Announce>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Checking,
    /// With the runtime's defaults.
    Timing,
}

/// Loads the library when it is first needed. Models run with the runtime's optimisations off,
/// so that what is checked is the graph as it is written.
#[derive(Default)]
pub struct OnnxRuntime {
    options: RuntimeOptions,
    library: OnceLock<Result<Library, String>>,
    interrupted: AtomicBool,
    /// Shared by all runs, so that they can be ended.
    runs: OnceLock<RunOptions>,
}

impl OnnxRuntime {
    /// Loads nothing yet.
    pub fn new(options: RuntimeOptions) -> OnnxRuntime {
        OnnxRuntime { options, ..OnnxRuntime::default() }
    }

    /// Ends any run that another thread is in at its next node, and makes all later calls fail.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::SeqCst);
        // Should this fail, the run only ends later.
        let _ = self.runs.get().map(RunOptions::terminate);
    }

    fn unless_interrupted(&self) -> Result<(), EvalError> {
        match self.interrupted.load(Ordering::SeqCst) {
            true => Err(EvalError::Unavailable("the run was interrupted".into())),
            false => Ok(()),
        }
    }

    fn run_options(&self) -> Result<&RunOptions, EvalError> {
        let new = RunOptions::new().map_err(|error| EvalError::Unavailable(error.to_string()))?;
        let options = self.runs.get_or_init(|| new);
        self.unless_interrupted().map(|()| options)
    }

    fn library(&self) -> Result<&Library, EvalError> {
        self.library
            .get_or_init(|| library::load(&self.options))
            .as_ref()
            .map_err(|error| EvalError::Unavailable(error.clone()))
    }

    pub(crate) fn provider(&self) -> Provider {
        self.options.provider
    }

    pub(crate) fn builder(&self, purpose: Purpose) -> Result<SessionBuilder, EvalError> {
        self.unless_interrupted()?;
        let environment = &self.library()?.environment;
        let configure = || -> ort::Result<_> {
            let builder =
                ort::session::Session::builder(environment)?.with_log_level(LogLevel::Fatal)?;
            Ok(match purpose {
                Purpose::Timing => builder,
                Purpose::Checking => builder
                    .with_optimization_level(GraphOptimizationLevel::Disable)?
                    .with_memory_pattern(false)?
                    // Between runs, spinning threads would take the cores from the work on weights.
                    .with_config_entry("session.intra_op.allow_spinning", "0")?,
            })
        };
        let mut builder = configure().map_err(|error| EvalError::Unavailable(error.to_string()))?;
        let unavailable = |what: String| {
            move |error: ort::Error<_>| EvalError::Unavailable(format!("{what}: {error}"))
        };
        for library in &self.options.operator_libraries {
            builder = builder
                .with_operator_library(library)
                .map_err(unavailable(format!("{} cannot be loaded", library.display())))?;
        }
        // TF32 would make the fp32 reference as coarse as what it is to judge.
        let tf32 = purpose == Purpose::Timing;
        let cuda = |device: u16| {
            ort::ep::CUDA::default().with_device_id(device.into()).with_tf32(tf32).build()
        };
        let providers = match self.options.provider {
            Provider::Cpu => Vec::new(),
            Provider::Cuda(device) => vec![cuda(device)],
            Provider::TensorRt => {
                let plugins: Vec<_> = self
                    .options
                    .trt_plugins
                    .iter()
                    .map(|path| path.display().to_string())
                    .collect();
                vec![
                    ort::ep::TensorRT::default()
                        .with_extra_plugin_lib_paths(plugins.join(";"))
                        .build(),
                    cuda(0),
                ]
            }
        };
        let needs = format!(
            "the provider {} cannot be used; it needs the onnxruntime-gpu package and a CUDA GPU",
            self.options.provider
        );
        let providers: Vec<_> =
            providers.into_iter().map(|provider| provider.error_on_failure()).collect();
        builder.with_execution_providers(providers).map_err(unavailable(needs))
    }

    fn open(&self, model: &Model) -> Result<ort::session::Session, EvalError> {
        let mut builder = self.builder(Purpose::Checking)?;
        let bytes = graphlathe_backend_onnx::to_bytes(model)
            .map_err(|error| EvalError::Load(error.to_string()))?;
        builder.commit_from_memory(&bytes).map_err(|error| EvalError::Load(error.to_string()))
    }
}

impl Evaluator for OnnxRuntime {
    fn load(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        let (skeleton, weights) = detach_weights(model);
        let (session, weights) = rayon::join(|| self.open(&skeleton), || Resident::new(weights));
        let weights = weights.map_err(|error| {
            EvalError::Load(format!("its weights do not fit in memory: {error}"))
        })?;
        let names = Names::scoped(&skeleton.graph);
        let outputs =
            skeleton.graph.outputs().iter().map(|port| names[port.value()].clone()).collect();
        Ok(Box::new(OrtSession { runtime: self, session: session?, weights, outputs }))
    }

    fn accepts(&self, model: &Model) -> Result<(), EvalError> {
        self.open(&detach_weights(model).0).map(drop)
    }

    fn rounds_natively(&self) -> bool {
        self.options.provider != Provider::Cpu
    }

    fn describe(&self) -> String {
        let version = self.library().map(|library| library.version.as_str()).unwrap_or_default();
        format!("{} ({})", format!("ONNX Runtime {version}").trim_end(), self.options.provider)
    }
}

struct OrtSession<'a> {
    runtime: &'a OnnxRuntime,
    session: ort::session::Session,
    weights: Resident,
    outputs: Vec<Name>,
}

impl Session for OrtSession<'_> {
    fn run(&mut self, feeds: &Feeds) -> Result<Vec<Datum>, EvalError> {
        let failed = |error: &dyn fmt::Display| EvalError::Run(error.to_string());
        let given = Resident::new(feeds.clone()).map_err(|error| failed(&error))?;
        let defaults =
            self.weights.iter().filter(|(name, ..)| !feeds.iter().any(|(fed, _)| fed == *name));
        let input = |(name, tensor, bytes)| Ok((Name::as_str(name), values::lend(tensor, bytes)?));
        let lent: Vec<_> = given
            .iter()
            .chain(defaults)
            .map(input)
            .collect::<ort::Result<_>>()
            .map_err(|error| failed(&error))?;
        let inputs: Vec<_> =
            lent.iter().map(|(name, value)| (*name, SessionInputValue::from(&**value))).collect();
        let results = self.session.run_with_options(inputs, self.runtime.run_options()?);
        self.runtime.unless_interrupted()?;
        let results = results.map_err(|error| failed(&error))?;
        let by_name: std::collections::HashMap<_, _> = results.iter().collect();
        let output = |name: &Name| match by_name.get(name.as_str()) {
            Some(value) => {
                values::datum(value).map_err(|error| failed(&format!("output {name:?}: {error}")))
            }
            None => Err(failed(&format!("it gave no output {name:?}"))),
        };
        self.outputs.iter().map(output).collect()
    }
}

impl FromStr for Provider {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Provider, &'static str> {
        let device = || text.strip_prefix("cuda:")?.parse().ok();
        match text {
            "cpu" => Ok(Provider::Cpu),
            "cuda" => Ok(Provider::Cuda(0)),
            "trt" => Ok(Provider::TensorRt),
            _ => device().map(Provider::Cuda).ok_or("expected cpu, cuda, cuda:N or trt"),
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Provider::Cpu => f.write_str("cpu"),
            Provider::TensorRt => f.write_str("trt"),
            Provider::Cuda(device) => write!(f, "cuda:{device}"),
        }
    }
}
