//! The commands.

use std::path::PathBuf;

use clap::{Parser, Subcommand};
use graphlathe::rewrite::manager::Pipeline;

use crate::args::{Common, PrecisionArgs};
use crate::autocast::AutocastArgs;
use crate::{agg, bench, compare, edit, inspect};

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
    /// Clean and fuse a model, and convert or quantize it if asked
    #[command(
        after_help = "Example:\n  graphlathe optimize model.onnx -o model.fp16.onnx --precision fp16 --calibration data.npz"
    )]
    Optimize {
        #[command(flatten)]
        common: Common,
        #[command(flatten)]
        precision: Box<PrecisionArgs>,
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
    Bench(bench::BenchArgs),
    /// List a model's errors, by node
    #[command(after_help = "Example:\n  graphlathe check model.onnx --target tensorrt")]
    Check {
        model: PathBuf,
        /// Also list what would fail or fall back to the CPU there
        #[arg(long, value_name = "onnx|ort-cpu|ort-cuda|ort-webgpu|tensorrt")]
        target: Option<graphlathe::TargetKind>,
    },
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
