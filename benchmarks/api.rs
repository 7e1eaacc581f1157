//! Times the library in one process: `cargo bench --bench api -- FOLDER...`, with absolute paths.
//! Prints one JSON object a model, with the best seconds of each job.

use std::path::{Path, PathBuf};
use std::time::Instant;

use graphlathe::runtime::OnnxRuntime;
use graphlathe::samples::{self, Batching};
use graphlathe::{Compiler, Error, LowPrecision, PrecisionOptions};

fn best(mut job: impl FnMut(&Path) -> Result<(), Error>) -> f64 {
    let once = |_| {
        let folder = tempfile::tempdir().ok()?;
        let start = Instant::now();
        job(&folder.path().join("out.onnx")).ok().map(|()| start.elapsed().as_secs_f64())
    };
    (0..5).filter_map(once).fold(f64::NAN, f64::min)
}

fn main() {
    let runtime = OnnxRuntime::default();
    for folder in std::env::args_os().skip(1).map(PathBuf::from).filter(|path| path.is_dir()) {
        let load = || Ok::<_, Error>(graphlathe::load(folder.join("model.onnx"))?.0);
        let optimize = |output: &Path, precision: Option<&PrecisionOptions>| {
            let model = load()?;
            let data =
                samples::read(folder.join("calibration.npz"), &model.graph, Batching::Short)?;
            let mut compiler = Compiler::new(&runtime);
            compiler.samples = Some(&data);
            graphlathe::save(&compiler.optimize(model, precision)?.0, output).map(drop)
        };
        let fp16 = PrecisionOptions::new(LowPrecision::Fp16);
        let row = serde_json::json!({
            "model": folder.file_name().unwrap_or_default().to_string_lossy(),
            "load": best(|_| load().map(drop)),
            "optimize": best(|output| optimize(output, None)),
            "fp16": best(|output| optimize(output, Some(&fp16))),
        });
        println!("{row}");
    }
}
