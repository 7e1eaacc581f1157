//! The command line.

use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use graphlathe::check::Tolerance;
use graphlathe::precision::{CustomPrecision, Selector};
use graphlathe::rewrite::manager::Pipeline;
use graphlathe::runtime::{OnnxRuntime, Provider, RuntimeOptions};
use graphlathe::{LowPrecision, PrecisionOptions, Settings, TargetKind};

use crate::autocast::AutocastArgs;
use crate::{agg, compare, edit, inspect};

/// Cleans, converts and checks neural-network graphs.
#[derive(Parser)]
#[command(
    name = "graphlathe",
    version,
    after_help = "Exit status: 0 done, 1 refused or failed, 2 wrong usage."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the report as JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Clean and fuse a model, and convert it to fp16 or bf16 if asked
    #[command(
        after_help = "Example:\n  graphlathe optimize model.onnx -o model.fp16.onnx --precision fp16 --calibration data.npz"
    )]
    Optimize {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        precision: PrecisionArgs,
    },
    /// Write a model in another format or at another opset; with no option, losslessly
    #[command(after_help = "Example:\n  graphlathe convert model.onnx -o model.13.onnx --opset 13")]
    Convert {
        #[command(flatten)]
        common: Common,
    },
    /// Run a pipeline of passes
    #[command(
        after_help = "Example:\n  graphlathe transform in.onnx -o out.onnx --passes 'infer-shapes,fuse-layer-norm,convert-opset{to=17}'"
    )]
    Transform {
        #[command(flatten)]
        common: Common,
        /// Passes between commas, with options in braces; fixpoint(...) repeats a group
        #[arg(long, value_name = "PIPELINE")]
        passes: Pipeline,
    },
    /// Convert to fp16 or bf16 with the flags and defaults of ModelOpt AutoCast; the result is still checked
    #[command(
        after_help = "Example:\n  graphlathe autocast --onnx_path model.onnx --keep_io_types -d data.npz"
    )]
    Autocast(AutocastArgs),
    /// List every pass, with its options and rules
    #[command(after_help = "Example:\n  graphlathe passes --json")]
    Passes,
    /// Run two models on the same inputs and compare their outputs
    #[command(
        after_help = "Example:\n  graphlathe validate model.onnx model.fp16.onnx --inputs data.npz"
    )]
    Validate(compare::ValidateArgs),
    /// Run two models side by side, compare their inner values, and name the node at which they part
    #[command(
        after_help = "Example:\n  graphlathe sbs model.onnx model.fp16.onnx --inputs data.npz --replay cases"
    )]
    Sbs(compare::SbsArgs),
    /// List how two models differ in structure and weights
    #[command(after_help = "Example:\n  graphlathe diff before.onnx after.onnx")]
    Diff(compare::DiffArgs),
    /// Time models on ONNX Runtime, each against the first
    #[command(
        after_help = "Example:\n  graphlathe bench model.onnx model.fp16.onnx --inputs data.npz --provider cuda"
    )]
    Bench(BenchArgs),
    /// List a model's errors, by node
    #[command(after_help = "Example:\n  graphlathe check model.onnx")]
    Check { model: PathBuf },
    /// Show a model as typed text, or a summary of its interface
    #[command(after_help = "Example:\n  graphlathe print model.onnx | less")]
    Print(inspect::PrintArgs),
    /// Show what produces and what consumes a value
    #[command(after_help = "Example:\n  graphlathe find model.onnx 'layer.0/.*Softmax'")]
    Find(inspect::FindArgs),
    /// Count operators, parameters and multiply-adds, and show what fp16 would do to each weight
    #[command(after_help = "Example:\n  graphlathe stats model.onnx --dim batch=1 -o stats.xlsx")]
    Stats(inspect::StatsArgs),
    /// Draw a model, as DOT or as SVG
    #[command(after_help = "Example:\n  graphlathe dot model.onnx --around Softmax -o model.svg")]
    Dot(inspect::DotArgs),
    /// Cut a model between named values, or add, drop and rename outputs
    #[command(
        after_help = "Example:\n  graphlathe extract model.onnx -o part.onnx --from hidden --to scores --rename scores=y"
    )]
    Extract(edit::ExtractArgs),
    /// Write a model without its large weights, for sharing
    #[command(after_help = "Example:\n  graphlathe lighten model.onnx -o light.onnx")]
    Lighten(edit::LightenArgs),
    /// Give a light model made-up weights with the statistics of its old ones
    #[command(after_help = "Example:\n  graphlathe unlighten light.onnx -o runnable.onnx")]
    Unlighten(edit::UnlightenArgs),
    /// Gather many JSON or CSV reports into one table or workbook
    #[command(after_help = "Example:\n  graphlathe agg reports/*.json -o all.xlsx")]
    Agg(agg::AggArgs),
    /// Create, verify and run pipelines of models with state
    #[command(subcommand, after_help = "Example:\n  graphlathe bundle verify bundle.yaml")]
    Bundle(crate::bundle::BundleCommand),
    /// Print a script that completes commands and flags in a shell
    #[command(
        after_help = "Example:\n  graphlathe completions bash > ~/.local/share/bash-completion/completions/graphlathe"
    )]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Default)]
pub struct ShapeArgs {
    /// Fix the shape of an input, as NAME=1,3,224,224
    #[arg(long, value_name = "NAME=SIZES")]
    input_shape: Vec<String>,
    /// Fix a named dimension (batch=1) or rename it (batch=N)
    #[arg(long, value_name = "NAME=SIZE")]
    dim: Vec<String>,
}

#[derive(Args, Default)]
pub struct Common {
    /// The model: ONNX, a torch.export archive (.pt2), or the text form (.glir)
    pub input: PathBuf,
    /// Where to write the result; the extension chooses the format
    #[arg(short, long)]
    pub output: PathBuf,
    /// What the result is for: standard ONNX, or ONNX Runtime's CUDA provider with its fused operators
    #[arg(long, value_name = "onnx|ort-cuda")]
    target: Option<TargetKind>,
    /// The opset of the result
    #[arg(long, value_name = "N")]
    opset: Option<i64>,
    #[command(flatten)]
    shapes: ShapeArgs,
    /// Make constants of the weights that are also listed as inputs, so that they can be folded
    #[arg(long)]
    freeze_weights: bool,
    /// The highest IR version that the result may have
    #[arg(long, value_name = "N")]
    max_ir_version: Option<i64>,
    /// Put the weights in OUTPUT.data even if the model is under 2 GiB
    #[arg(long)]
    pub external_data: bool,
    /// Sample inputs: .npz, .npy, a folder of those, or Polygraphy's .json
    #[arg(long, visible_alias = "inputs", value_name = "DATA")]
    pub calibration: Option<PathBuf>,
    /// Run the result against the original even if the precision stays
    #[arg(long)]
    verify: bool,
    /// Also write a self-contained HTML page on the run, for which both models are run
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub runtime: RuntimeArgs,
    #[command(flatten)]
    pub debug: DebugArgs,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Looking into a run")]
pub struct DebugArgs {
    /// Show each pass's time, rewrites, nodes and constant bytes
    #[arg(long)]
    pub timings: bool,
    /// Show each node's precision and the reason for it
    #[arg(long)]
    pub explain: bool,
    /// Show why rules declined nodes
    #[arg(long)]
    pub trace: bool,
    /// Show the IR after each pass, on standard error
    #[arg(long, value_name = "STYLE")]
    pub dump: Option<DumpStyle>,
    /// Run the verifier after each pass
    #[arg(long)]
    verify_each: bool,
    /// Make no optional rewrite after this many, to bisect a bad one
    #[arg(long, value_name = "N")]
    stop_after: Option<usize>,
    /// Leave out these passes or rules
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    skip: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DumpStyle {
    Ir,
    Diff,
}

#[derive(Args)]
#[command(next_help_heading = "Precision")]
pub struct PrecisionArgs {
    /// Convert to fp16 or bf16, and check the result on --calibration or on generated inputs
    #[arg(long, value_name = "fp16|bf16")]
    precision: Option<LowPrecision>,
    /// The largest relative L2 error of any output, or OUTPUT=X of one [default: 0.01 for fp16, 0.05 for bf16]
    #[arg(long, value_name = "X", requires = "precision")]
    tolerance: Vec<Tolerance>,
    /// Give the low type to all f32 inputs and outputs, or to those whose names start with a pattern
    #[arg(long, value_name = "PATTERN", requires = "precision", num_args = 0..=1, require_equals = true, default_missing_value = ".*")]
    low_io: Vec<Selector>,
    /// The precisions that a custom operator takes: OP:fp16, or OP:[fp16,fp32]:[fp16]
    #[arg(long, value_name = "SPEC", requires = "precision")]
    custom_precision: Vec<CustomPrecision>,
    /// Also write each node's precision and its reason to a plan
    #[arg(long, value_name = "FILE", requires = "precision")]
    pub save_plan: Option<PathBuf>,
    /// Repeat the run that saved this plan, with its precisions; needs no runtime
    #[arg(long, value_name = "FILE", conflicts_with_all = ["precision", "opset", "target", "input_shape", "dim", "freeze_weights", "max_ir_version", "skip", "stop_after"])]
    pub plan: Option<PathBuf>,
    /// Keep an operator type, or nodes whose names start with a regular expression, in fp32
    #[arg(long, value_name = "TYPE|PATTERN", requires = "precision")]
    keep_fp32: Vec<Selector>,
    /// Convert such nodes whatever other rules say; the check still applies
    #[arg(long, value_name = "TYPE|PATTERN", requires = "precision")]
    force_low: Vec<Selector>,
    /// Keep nodes with a larger weight in fp32 [default: 65504 for fp16]
    #[arg(long, value_name = "X", requires = "precision")]
    weight_max: Option<f32>,
    /// Keep nodes with a larger input or output in fp32 [default: 16384 for fp16]
    #[arg(long, value_name = "X", requires = "precision")]
    activation_max: Option<f32>,
    /// Keep nodes that sum more terms in fp32
    #[arg(long, value_name = "N", requires = "precision")]
    depth_max: Option<i64>,
}

#[derive(Args, Default)]
#[command(next_help_heading = "ONNX Runtime")]
pub struct RuntimeArgs {
    /// Where models are run
    #[arg(long, value_name = "cpu|cuda[:N]|trt", default_value = "cpu")]
    pub provider: Provider,
    /// A shared library of custom operators, for ONNX Runtime to load
    #[arg(long, value_name = "FILE")]
    custom_ops: Vec<PathBuf>,
    /// A library of TensorRT plugins, for --provider trt
    #[arg(long = "trt-plugin", value_name = "FILE")]
    pub trt_plugins: Vec<PathBuf>,
    /// The shared library, if it is not to be found by itself
    #[arg(long, value_name = "FILE")]
    ort_library: Option<PathBuf>,
    /// Never fetch the library
    #[arg(long)]
    offline: bool,
}

#[derive(Args)]
pub struct BenchArgs {
    /// ONNX files with the same inputs
    #[arg(required = true)]
    pub models: Vec<PathBuf>,
    /// Sample inputs, of which the first batch is used; without them, inputs are generated
    #[arg(long, value_name = "DATA")]
    pub inputs: Option<PathBuf>,
    /// Runs that are not counted
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub warmup: usize,
    /// Runs that are counted
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    pub runs: u32,
    #[command(flatten)]
    pub runtime: RuntimeArgs,
}

impl ShapeArgs {
    pub fn settings(&self, others: Settings) -> Settings {
        Settings { input_shapes: self.input_shape.clone(), dims: self.dim.clone(), ..others }
    }
}

impl Common {
    pub fn settings(&self) -> Settings {
        self.shapes.settings(Settings {
            target: self.target,
            opset: self.opset,
            max_ir_version: self.max_ir_version,
            freeze_weights: self.freeze_weights,
            verify: self.verify,
            verify_each: self.debug.verify_each,
            stop_after: self.debug.stop_after,
            skip: self.debug.skip.clone(),
            trace: self.debug.trace,
            ..Settings::default()
        })
    }
}

impl PrecisionArgs {
    pub fn options(&self) -> Option<PrecisionOptions> {
        let mut options = PrecisionOptions::new(self.precision?);
        (options.keep, options.force) = (self.keep_fp32.clone(), self.force_low.clone());
        (options.tolerance, options.low_io) = (self.tolerance.clone(), self.low_io.clone());
        (options.weight_max, options.activation_max) = (self.weight_max, self.activation_max);
        (options.depth_max, options.custom) = (self.depth_max, self.custom_precision.clone());
        Some(options)
    }
}

impl RuntimeArgs {
    /// The libraries that are named.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let libraries = self.custom_ops.iter().chain(&self.trt_plugins).chain(&self.ort_library);
        libraries.map(PathBuf::as_path)
    }

    pub fn runtime(&self) -> OnnxRuntime {
        let library = self.ort_library.clone();
        OnnxRuntime::new(RuntimeOptions {
            provider: self.provider,
            library,
            operator_libraries: self.custom_ops.clone(),
            trt_plugins: self.trt_plugins.clone(),
            offline: self.offline,
            on_fetch: Some(std::sync::Arc::new(crate::tell)),
        })
    }
}
