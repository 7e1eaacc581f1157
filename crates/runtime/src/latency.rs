//! Times a model file as an application would run it.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Instant;

use graphlathe_files::cleanup::Temporary;
use graphlathe_ir::evaluate::{EvalError, Feeds};
use ort::session::Session;

use crate::aligned::AlignedTensors;
use crate::binding::memory_of;
use crate::evaluator::Purpose;
use crate::{OnnxRuntime, Provider, values};

/// In milliseconds.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Latency {
    /// Half of the runs took no longer.
    pub median: f64,
    /// A quarter of the runs took no longer.
    pub lower_quartile: f64,
    /// Three quarters of the runs took no longer.
    pub upper_quartile: f64,
    /// With a GPU provider, the nodes that ran on the CPU.
    pub cpu_nodes: Vec<PlacedNode>,
}

/// A node as the runtime's profile names it, after the runtime's own optimisations.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct PlacedNode {
    /// Its operator.
    pub op: String,
    /// Its name, which the runtime may have made up.
    pub name: String,
}

impl OnnxRuntime {
    /// Runs the ONNX file with the runtime's own optimisations, and with inputs and outputs that
    /// stay on the device. The first `warmup` runs are not counted.
    pub fn latency(
        &self,
        path: &Path,
        feeds: &Feeds,
        warmup: usize,
        runs: usize,
    ) -> Result<Latency, EvalError> {
        let folder = Temporary::folder(&std::env::temp_dir())
            .map_err(|error| EvalError::Unavailable(error.to_string()))?;
        let load = |error: &dyn ToString| EvalError::Load(error.to_string());
        let mut session = self
            .builder(Purpose::Timing)?
            .with_profiling(folder.path().join("profile"))
            .map_err(|error| load(&error))?
            .commit_from_file(path)
            .map_err(|error| load(&error))?;
        let (times, profile) = time(&mut session, self.provider(), feeds, warmup, runs.max(1))
            .map_err(|error| EvalError::Run(error.to_string()))?;
        let quantile = |share: f64| times[((times.len() - 1) as f64 * share).round() as usize];
        Ok(Latency {
            median: quantile(0.5),
            lower_quartile: quantile(0.25),
            upper_quartile: quantile(0.75),
            cpu_nodes: if self.provider() == Provider::Cpu {
                Vec::new()
            } else {
                cpu_nodes(&profile)
            },
        })
    }
}

/// The times in order, and the profile of one earlier run.
fn time(
    session: &mut Session,
    provider: Provider,
    feeds: &Feeds,
    warmup: usize,
    runs: usize,
) -> Result<(Vec<f64>, serde_json::Value), Box<dyn std::error::Error>> {
    let memory = memory_of(provider)?;
    let given = AlignedTensors::new(feeds.clone())?;
    let lent = given.iter().map(|input| Ok((input.name, values::lend(input.tensor, input.bytes)?)));
    let lent = lent.collect::<ort::Result<Vec<_>>>()?;
    let mut binding = session.create_binding()?;
    for (name, value) in &lent {
        binding.bind_input(name.as_str(), &**value)?;
    }
    for output in session.outputs() {
        binding.bind_output_to_device(output.name(), &memory)?;
    }
    let run = |session: &mut Session| {
        let start = Instant::now();
        session.run_binding(&binding)?;
        binding.synchronize_outputs()?;
        ort::Result::Ok(start.elapsed().as_secs_f64() * 1e3)
    };
    run(session)?;
    let profile = serde_json::from_slice(&std::fs::read(session.end_profiling()?)?)?;
    let mut times = (0..warmup + runs)
        .map(|_| run(session))
        .collect::<ort::Result<Vec<_>>>()?
        .split_off(warmup);
    times.sort_by(f64::total_cmp);
    Ok((times, profile))
}

fn cpu_nodes(profile: &serde_json::Value) -> Vec<PlacedNode> {
    let on_cpu = |event: &serde_json::Value| {
        if event["args"]["provider"] != "CPUExecutionProvider" {
            return None;
        }
        let name = event["name"].as_str()?.strip_suffix("_kernel_time")?.into();
        let op = event["args"]["op_name"].as_str()?.into();
        Some(PlacedNode { op, name })
    };
    let events = profile.as_array().into_iter().flatten();
    events.filter_map(on_cpu).collect::<BTreeSet<_>>().into_iter().collect()
}
