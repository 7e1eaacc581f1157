//! The `bundle` commands, and `optimize` of a bundle.

use std::path::{Path, PathBuf};

use graphlathe::bundle::{self, Bundle, Optimization, Optimized, Outline, Recipe, Wiring};
use graphlathe::{Error, ReportFile};

use crate::args::{Common, PrecisionArgs, RuntimeArgs};
use crate::failure::Failure;
use crate::output::Output;
use crate::progress::Progress;

#[derive(clap::Subcommand)]
pub enum BundleCommand {
    /// Make a bundle in LEAPP's format from models and their wiring
    #[command(
        after_help = "Example:\n  graphlathe bundle create pre.onnx policy.onnx -o robot --connect pre/feat=policy/feat --feedback policy/h_out=policy/h_in"
    )]
    Create(CreateArgs),
    /// Check a bundle's checksums, external data included, and its wiring
    #[command(after_help = "Example:\n  graphlathe bundle verify robot/bundle.yaml")]
    Verify {
        /// The bundle's .yaml file
        bundle: PathBuf,
    },
    /// Step a bundle over a sequence of inputs, carrying its state
    #[command(
        after_help = "Example:\n  graphlathe bundle run robot/bundle.yaml --inputs episode.npz -o actions.npz"
    )]
    Run(RunArgs),
}

#[derive(clap::Args)]
pub struct CreateArgs {
    /// The models, in any order; each is named after its file unless NAME= is given
    #[arg(required = true, value_name = "[NAME=]MODEL", value_parser = named_model)]
    models: Vec<(String, PathBuf)>,
    /// The folder to write, which gets bundle.yaml; or FOLDER/NAME.yaml
    #[arg(short, long)]
    output: PathBuf,
    /// Pass an output to an input within a step, as pre/feat=policy/feat
    #[arg(long, value_name = "FROM=TO", value_parser = wire)]
    connect: Vec<(String, String)>,
    /// Pass an output to an input on the next step
    #[arg(long, value_name = "FROM=TO", value_parser = wire)]
    feedback: Vec<(String, String)>,
    /// The first value of each feedback input, keyed MODEL/PORT: .safetensors or .npz [default: zeros]
    #[arg(long, value_name = "FILE")]
    initial_values: Option<PathBuf>,
    /// An input of the pipeline [default: every unconnected one]
    #[arg(long, value_name = "MODEL/PORT")]
    pipeline_input: Vec<String>,
    /// An output of the pipeline [default: every unconnected one]
    #[arg(long, value_name = "MODEL/PORT")]
    pipeline_output: Vec<String>,
    /// The size of a named dimension, as batch=1
    #[arg(long, value_name = "NAME=SIZE")]
    dim: Vec<String>,
    /// The shape of an input, as pre/image=1,3,224,224
    #[arg(long, value_name = "MODEL/PORT=SIZES")]
    input_shape: Vec<String>,
}

#[derive(clap::Args)]
pub struct RunArgs {
    /// The bundle's .yaml file
    bundle: PathBuf,
    /// An array named MODEL/PORT for each input, with the steps along its first axis
    #[arg(long, value_name = "DATA")]
    inputs: Option<PathBuf>,
    /// An .npz file for the outputs, laid out likewise
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Take this many steps, repeating the inputs if need be
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    steps: Option<u32>,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

fn named_model(text: &str) -> Result<(String, PathBuf), &'static str> {
    if let Some((name, path)) = text.split_once('=').filter(|(name, _)| !name.contains('/')) {
        return Ok((name.into(), path.into()));
    }
    let stem = Path::new(text).file_stem().and_then(|stem| stem.to_str());
    Ok((stem.ok_or("expected a file")?.into(), text.into()))
}

fn wire(text: &str) -> Result<(String, String), &'static str> {
    let ends = text.split_once('=').filter(|(from, to)| from.contains('/') && to.contains('/'));
    let (from, to) = ends.ok_or("expected MODEL/OUTPUT=MODEL/INPUT")?;
    Ok((from.into(), to.into()))
}

pub fn run(command: BundleCommand, out: &mut Output) -> Result<(), Failure> {
    match command {
        BundleCommand::Create(args) => create(args, out),
        BundleCommand::Verify { bundle } => verify(&bundle, out),
        BundleCommand::Run(args) => step(&args, out),
    }
}

fn create(args: CreateArgs, out: &mut Output) -> Result<(), Failure> {
    let recipe = Recipe {
        models: args.models,
        wiring: Wiring {
            data: args.connect,
            feedback: args.feedback,
            inputs: args.pipeline_input,
            outputs: args.pipeline_output,
        },
        initial_values: args.initial_values,
        dims: args.dim,
        input_shapes: args.input_shape,
    };
    out.show(&bundle::create(&recipe, &args.output)?)
}

fn verify(path: &Path, out: &mut Output) -> Result<(), Failure> {
    let found = bundle::verify(path)?;
    out.show(&found)?;
    if found.problems.is_empty() {
        return Ok(());
    }
    Err(Failure::Refused(format!("{}: {}", path.display(), found.problems.join("\n  "))))
}

fn step(args: &RunArgs, out: &mut Output) -> Result<(), Failure> {
    let is_npz = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "npz");
    if !args.output.iter().all(is_npz) || (args.output.is_some() && args.output == args.inputs) {
        return Err(Failure::Usage("--output must be an .npz file other than the inputs".into()));
    }
    let bundle = Bundle::open(&args.bundle)?;
    let spared = bundle.files().chain(args.inputs.as_deref());
    let file = args.output.as_ref().map(|path| ReportFile::new(path, &[], spared)).transpose()?;
    let inputs = Outline::of(bundle.pipeline()).inputs;
    let sequence = match &args.inputs {
        Some(path) => bundle::read_sequence(path, bundle.pipeline())?,
        None if inputs.is_empty() => vec![Vec::new()],
        None => return Err(Failure::Usage(format!("give --inputs, with arrays for {inputs:?}"))),
    };
    let steps = args.steps.map_or(sequence.len(), |steps| steps as usize);
    let run = bundle
        .run(&args.runtime.runtime(), sequence.iter().cycle().take(steps))
        .map_err(Failure::about(&args.bundle))?;
    file.iter().try_for_each(|file| run.write(file))?;
    out.show(&run)
}

pub fn is_named(path: &Path) -> bool {
    path.extension().is_some_and(|ending| {
        ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml")
    })
}

pub fn optimize(args: &Common, precision: &PrecisionArgs, out: &mut Output) -> Result<(), Failure> {
    let debug = &args.debug;
    let one_model_only = [
        ("--plan", precision.plan.is_some()),
        ("--save-plan", precision.save_plan.is_some()),
        ("--report", args.report.is_some()),
        ("--dump", debug.dump.is_some()),
        ("--timings", debug.timings),
        ("--explain", debug.explain),
        ("--trace", args.settings.0.trace),
    ];
    if let Some((flag, _)) = one_model_only.iter().find(|(_, given)| *given) {
        return Err(Failure::Usage(format!("{flag} is for one model; a bundle has --json")));
    }
    let mut optimized = optimized(args, precision).map_err(Failure::about(&args.input))?;
    optimized.spell_remedies(crate::hints::spell);
    out.show(&optimized)
}

fn optimized(args: &Common, precision: &PrecisionArgs) -> Result<Optimized, Error> {
    let progress = Progress::start(true);
    progress.show("reading");
    let bundle = Bundle::open(&args.input)?;
    let read = |path: &PathBuf| bundle::read_sequence(path, bundle.pipeline());
    let how = Optimization {
        evaluator: &args.runtime.runtime(),
        settings: args.settings.0.clone(),
        precision: precision.options.0.clone(),
        sequence: args.calibration.as_ref().map(read).transpose()?,
        external_data: args.external_data,
        progress: &|stage| progress.show(stage),
    };
    bundle.optimize(&how, &args.output)
}
