//! Sessions on ONNX Runtime.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use graphlathe_ir::evaluate::{Datum, EvalError, Evaluator, Feeds, Session};
use graphlathe_ir::{Builder, DType, Model, Name, Names, Op, Type, attrs};
use ort::logging::LogLevel;
use ort::session::builder::{GraphOptimizationLevel, SessionBuilder};
use ort::session::{RunOptions, SessionInputValue};

use crate::aligned::AlignedTensors;
use crate::library::{self, Library, LibraryError};
use crate::options::{Preference, Provider, RuntimeOptions};
use crate::weights::detach_weights;
use crate::{cuda, values, webgpu};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Checking,
    /// Checking what the runtime's optimisations make of a model.
    CheckingOptimized,
    /// With the runtime's defaults.
    Timing,
}

/// Loads the library when it is first needed. Models run with the runtime's optimisations off,
/// so that what is checked is the graph as it is written.
#[derive(Default)]
pub struct OnnxRuntime {
    options: RuntimeOptions,
    library: OnceLock<Result<Library, LibraryError>>,
    /// Chosen when it is first needed.
    provider: OnceLock<Provider>,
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
        if self.interrupted.load(Ordering::SeqCst) {
            return Err(EvalError::Unavailable("the run was interrupted".into()));
        }
        Ok(())
    }

    fn run_options(&self) -> Result<&RunOptions, EvalError> {
        let new = RunOptions::new().map_err(|error| EvalError::Unavailable(error.to_string()))?;
        let options = self.runs.get_or_init(|| new);
        self.unless_interrupted()?;
        Ok(options)
    }

    fn library(&self) -> Result<&Library, EvalError> {
        self.library.get_or_init(|| library::load(&self.options)).as_ref().map_err(EvalError::from)
    }

    pub(crate) fn provider(&self) -> Provider {
        *self.provider.get_or_init(|| self.choose_provider())
    }

    fn choose_provider(&self) -> Provider {
        // Without the library none can be used, and loading a model says why.
        if self.options.preferred.is_empty() || self.library().is_err() {
            return self.options.provider;
        }
        let mut chosen = self.options.provider;
        let mut problems = Vec::new();
        for preference in &self.options.preferred {
            match preference {
                Preference::Unsupported(name) => {
                    problems.push(format!("the provider {name} is not supported"));
                }
                &Preference::Supported(provider) => match self.try_provider(provider) {
                    Ok(()) => {
                        chosen = provider;
                        break;
                    }
                    Err(error) => problems.push(error),
                },
            }
        }
        if let Some(announce) = &self.options.on_fallback {
            for problem in problems {
                announce(&format!("running on {chosen}, since {problem}"));
            }
        }
        chosen
    }

    /// A provider may register, and find only in a session that its device is missing.
    fn try_provider(&self, provider: Provider) -> Result<(), String> {
        let mut probe = Builder::new("probe", 13);
        let x = probe.input("x", Type::tensor(DType::F32, [1]));
        let y = probe.op(Op::Relu, &[x], attrs![]).map_err(|error| error.to_string())?;
        probe.output("y", y);
        match self.open_on(provider, &probe.model, Purpose::Checking) {
            Ok(_) => Ok(()),
            Err(EvalError::Load(cause)) => {
                Err(format!("the provider {provider} cannot be used: {cause}"))
            }
            Err(error) => Err(error.to_string()),
        }
    }

    pub(crate) fn builder(&self, purpose: Purpose) -> Result<SessionBuilder, EvalError> {
        self.builder_on(self.provider(), purpose)
    }

    fn builder_on(
        &self,
        provider: Provider,
        purpose: Purpose,
    ) -> Result<SessionBuilder, EvalError> {
        self.unless_interrupted()?;
        let environment = &self.library()?.environment;
        let configure = || -> ort::Result<_> {
            let builder =
                ort::session::Session::builder(environment)?.with_log_level(LogLevel::Fatal)?;
            Ok(match purpose {
                Purpose::Timing => builder,
                Purpose::Checking => {
                    frugal(builder.with_optimization_level(GraphOptimizationLevel::Disable)?)?
                }
                Purpose::CheckingOptimized => frugal(builder)?,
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
            cuda::preload();
            ort::ep::CUDA::default().with_device_id(device.into()).with_tf32(tf32).build()
        };
        let providers = match provider {
            Provider::Cpu => Vec::new(),
            Provider::WebGpu => {
                webgpu::append(&mut builder, environment).map_err(|cause| {
                    EvalError::Unavailable(format!(
                        "the provider {provider} cannot be used: {cause}"
                    ))
                })?;
                Vec::new()
            }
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
            "the provider {provider} cannot be used; it needs the onnxruntime-gpu package and a CUDA GPU"
        );
        let providers: Vec<_> =
            providers.into_iter().map(|provider| provider.error_on_failure()).collect();
        builder.with_execution_providers(providers).map_err(unavailable(needs))
    }

    fn open_on(
        &self,
        provider: Provider,
        model: &Model,
        purpose: Purpose,
    ) -> Result<ort::session::Session, EvalError> {
        let mut builder = self.builder_on(provider, purpose)?;
        let bytes = graphlathe_backend_onnx::to_bytes(model)
            .map_err(|error| EvalError::Load(error.to_string()))?;
        builder.commit_from_memory(&bytes).map_err(|error| EvalError::Load(error.to_string()))
    }

    fn load_on(
        &self,
        provider: Provider,
        model: &Model,
        purpose: Purpose,
    ) -> Result<Box<dyn Session + '_>, EvalError> {
        // The optimisations only look at constants.
        let (skeleton, weights) = match purpose {
            Purpose::CheckingOptimized => (model.clone(), Feeds::new()),
            _ => detach_weights(model),
        };
        let (session, weights) = rayon::join(
            || self.open_on(provider, &skeleton, purpose),
            || AlignedTensors::new(weights),
        );
        let weights = weights.map_err(|error| {
            EvalError::Load(format!("its weights do not fit in memory: {error}"))
        })?;
        let names = Names::scoped(&skeleton.graph);
        let outputs =
            skeleton.graph.outputs().iter().map(|port| names[port.value()].clone()).collect();
        Ok(Box::new(OrtSession { runtime: self, session: session?, weights, outputs }))
    }
}

fn frugal(builder: SessionBuilder) -> ort::Result<SessionBuilder> {
    // Between runs, spinning threads would take the cores from the work on weights.
    Ok(builder
        .with_memory_pattern(false)?
        .with_config_entry("session.intra_op.allow_spinning", "0")?)
}

impl Evaluator for OnnxRuntime {
    fn load(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        self.load_on(self.provider(), model, Purpose::Checking)
    }

    fn load_optimized(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        self.load_on(self.provider(), model, Purpose::CheckingOptimized)
    }

    /// Some of WebGPU's kernels are wrong in fp32 too, and would be so for both models.
    fn load_reference(&self, model: &Model) -> Result<Box<dyn Session + '_>, EvalError> {
        match self.provider() {
            Provider::WebGpu => self.load_on(Provider::Cpu, model, Purpose::Checking),
            provider => self.load_on(provider, model, Purpose::Checking),
        }
    }

    fn accepts(&self, model: &Model) -> Result<(), EvalError> {
        self.open_on(self.provider(), &detach_weights(model).0, Purpose::Checking).map(drop)
    }

    fn rounds_natively(&self) -> bool {
        self.provider() != Provider::Cpu
    }

    fn describe(&self) -> String {
        let version = self.library().map(|library| library.version.as_str()).unwrap_or_default();
        format!("{} ({})", format!("ONNX Runtime {version}").trim_end(), self.provider())
    }
}

struct OrtSession<'a> {
    runtime: &'a OnnxRuntime,
    session: ort::session::Session,
    weights: AlignedTensors,
    outputs: Vec<Name>,
}

impl Session for OrtSession<'_> {
    fn run(&mut self, feeds: &Feeds) -> Result<Vec<Datum>, EvalError> {
        let failed = |error: &dyn fmt::Display| EvalError::Run(error.to_string());
        let given = AlignedTensors::new(feeds.clone()).map_err(|error| failed(&error))?;
        let defaults =
            self.weights.iter().filter(|weight| !feeds.iter().any(|(fed, _)| fed == weight.name));
        let lent: Vec<_> = given
            .iter()
            .chain(defaults)
            .map(|input| Ok((input.name.as_str(), values::lend(input.tensor, input.bytes)?)))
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
