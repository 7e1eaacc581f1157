//! The formats that can be written, and the back ends of those that cannot hold every model.

use std::fmt;
use std::path::Path;

use graphlathe_backend_circle::passes as circle;
use graphlathe_backend_mdf::passes as mdf;
use graphlathe_files::extension;
use graphlathe_ir::{DType, Graph, Model};
use graphlathe_rewrite::manager::Pipeline;
use graphlathe_rewrite::{Error, Target};

use crate::pipelines::CLEAN;

/// Extensions that promise a format which is not written.
const OTHER_FORMATS: [&str; 10] =
    ["json", "npy", "npz", "ort", "pt", "pt2", "tflite", "txt", "yaml", "yml"];
/// A back end brings its own target, which this pass would otherwise replace.
const CIRCLE_PREPARE: &str = "circle-prepare{set-target=false}";
const MDF_ENDINGS: [&str; 3] = [".mdf.json", ".mdf.yaml", ".mdf.yml"];

/// A format that models are written in. It chooses the writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// ONNX.
    Onnx,
    /// The text form, `.glir`.
    Text,
    /// Circle, for onert and LiteRT.
    Circle,
    /// ModECI MDF, as JSON or YAML.
    Mdf,
}

/// What takes a model to the form that a format's writer needs. A [`Compiler`](crate::Compiler) runs it.
#[derive(Clone, Debug)]
pub struct Backend {
    /// The writer that it prepares for.
    pub format: Format,
    /// The operators that the format has.
    pub target: Target,
    /// From a model in ONNX's operators to one in the format's.
    pub lowering: Pipeline,
    /// The last passes. They are all that a model needs which is in the format's own dialect already.
    pub finish: Pipeline,
}

impl Format {
    /// The format that a file's name asks for. ONNX is the default; `None` is a format that is not written.
    pub fn of(path: &Path) -> Option<Format> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        match extension(path).as_str() {
            "glir" => Some(Format::Text),
            "circle" => Some(Format::Circle),
            _ if MDF_ENDINGS.iter().any(|ending| name.ends_with(ending)) => Some(Format::Mdf),
            other if OTHER_FORMATS.contains(&other) => None,
            _ => Some(Format::Onnx),
        }
    }

    /// The built-in back end; `None` for a format that holds any model as it is.
    pub fn backend(self) -> Result<Option<Backend>, Error> {
        Ok(match self {
            Format::Onnx | Format::Text => None,
            Format::Circle => Some(Backend {
                format: self,
                target: circle::target(),
                lowering: [CIRCLE_PREPARE, CLEAN, circle::LEGALIZE].join(",").parse()?,
                finish: circle::FINISH.parse()?,
            }),
            Format::Mdf => Some(Backend {
                format: self,
                target: mdf::target(graphlathe_backend_mdf::OPSET),
                lowering: [CLEAN, mdf::PIPELINE].join(",").parse()?,
                finish: Pipeline::default(),
            }),
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Format::Onnx => "ONNX",
            Format::Text => "text",
            Format::Circle => "Circle",
            Format::Mdf => "MDF",
        })
    }
}

impl Backend {
    pub(crate) fn pipeline_for(&self, model: &Model) -> Pipeline {
        // The lowering's passes know nothing of quantized types, which such a model may have.
        if self.format == Format::Circle && model.opsets.get(circle::DOMAIN).is_some() {
            return self.finish.clone();
        }
        Pipeline([self.lowering.0.as_slice(), &self.finish.0].concat())
    }

    /// Whether the lowered `model` should give the same numbers as `model` itself in an evaluator.
    /// Circle's operators run in none. MDF widens half types, in the inputs and outputs too, and
    /// draws random numbers in another type.
    pub(crate) fn can_be_checked(&self, model: &Model) -> bool {
        let is_changed = |graph: &Graph| {
            let mut dtypes = graph.values().filter_map(|value| graph[value].ty.leaf_dtype());
            dtypes.any(DType::is_half) || graph.walk().iter().any(|&node| graph[node].is_random())
        };
        self.format != Format::Circle && !model.graphs().any(is_changed)
    }
}
