//! The YAML file. It is held whole, so that keys which mean nothing here are written back.

use std::collections::BTreeMap;
use std::io::{self, Write};

use graphlathe_files::{Syntax, python_dtype, python_name, write_text};
use indexmap::IndexMap;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use yaml_serde::Value;

use crate::{Checksums, Link, Pipeline, Port, PortId, Problems, Stage, Wiring};

/// The version of LEAPP's format that is written. Any with the same major number is read.
const CONFIG_VERSION: &str = "1.3";
/// The key of what we add to that format, and the version of it.
const ADDITIONS: &str = "graphlathe";
const ADDITIONS_VERSION: u64 = 1;

/// A bundle's description.
#[derive(Clone, Debug)]
pub struct Manifest {
    tree: Value,
    known: Known,
}

/// Where a model is, and what it must hash to. LEAPP leaves these null for a model that it did not export.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ModelFile {
    /// Relative to the manifest.
    pub model_path: Option<String>,
    /// Of the model's own file, without its external data.
    pub md5sum: Option<String>,
    /// Likewise.
    pub sha256sum: Option<String>,
    /// What runs it: `onnx`, `jit` or `pt2`.
    pub backend: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Known {
    models: IndexMap<String, ModelEntry>,
    pipeline: Flows,
    #[serde(rename = "system information")]
    system: System,
    #[serde(rename = "graphlathe", skip_serializing_if = "Option::is_none")]
    additions: Option<Additions>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct ModelEntry {
    inputs: Vec<PortEntry>,
    outputs: Vec<PortEntry>,
    parameters: ModelFile,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct PortEntry {
    name: String,
    dtype: String,
    /// A list, or a string that holds one.
    shape: Value,
    #[serde(rename = "type", default)]
    kind: Value,
}

type Lists = IndexMap<String, Vec<String>>;

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Flows {
    #[serde(default)]
    data_flow: Lists,
    #[serde(default)]
    feedback_flow: Lists,
    #[serde(default)]
    inputs: Lists,
    outputs: Lists,
    #[serde(skip_serializing_if = "Option::is_none")]
    initial_values: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct System {
    #[serde(rename = "leapp config version", default)]
    version: Value,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Additions {
    version: u64,
    /// Of the files that LEAPP's checksums leave out: external data and initial values.
    sha256: BTreeMap<String, String>,
}

impl Manifest {
    /// Describes a pipeline of ONNX models, whose files are yet to be set.
    pub fn new(pipeline: &Pipeline) -> Result<Manifest, Problems> {
        let entry = |stage: &Stage| {
            let [inputs, outputs] = [&stage.inputs, &stage.outputs]
                .map(|ports| ports.iter().map(PortEntry::of).collect());
            let parameters = ModelFile { backend: Some("onnx".into()), ..ModelFile::default() };
            (stage.name.clone(), ModelEntry { inputs, outputs, parameters })
        };
        let flow = |feedback: bool| {
            let ends = |link: &Link| (pipeline.output_key(link.from), pipeline.input_key(link.to));
            grouped(pipeline.links.iter().filter(|link| link.feedback == feedback).map(ends))
        };
        let by_model = |ids: &[PortId], port: fn(&Pipeline, PortId) -> &Port| {
            let names = |&id: &PortId| {
                (pipeline.stages[id.stage].name.clone(), port(pipeline, id).name.clone())
            };
            grouped(ids.iter().map(names))
        };
        let known = Known {
            models: pipeline.stages.iter().map(entry).collect(),
            pipeline: Flows {
                data_flow: flow(false),
                feedback_flow: flow(true),
                inputs: by_model(&pipeline.inputs, Pipeline::input),
                outputs: by_model(&pipeline.outputs, Pipeline::output),
                initial_values: None,
            },
            system: System { version: CONFIG_VERSION.into() },
            additions: None,
        };
        let tree = yaml_serde::to_value(&known).map_err(|error| error.to_string())?;
        Ok(Manifest { tree, known })
    }

    /// Reads the text of a manifest, and refuses versions that are too new.
    pub fn parse(text: &str) -> Result<Manifest, Problems> {
        let text = text.trim_start_matches('\u{feff}');
        let invalid = |error: yaml_serde::Error| format!("it is not a LEAPP bundle: {error}");
        let tree = crate::yaml::parse(text).map_err(invalid)?;
        check_versions(&tree)?;
        // Only an error from the text says where it is.
        let known = Known::deserialize(&tree).or_else(|_| yaml_serde::from_str(text));
        Ok(Manifest { known: known.map_err(invalid)?, tree })
    }

    /// The models, in the file's order.
    pub fn stages(&self) -> Result<Vec<Stage>, Problems> {
        let stage = |(name, entry): (&String, &ModelEntry)| {
            let ports =
                |entries: &[PortEntry]| entries.iter().map(|port| port.read(name)).try_collect();
            Ok::<_, Problems>(Stage {
                name: name.clone(),
                inputs: ports(&entry.inputs)?,
                outputs: ports(&entry.outputs)?,
            })
        };
        self.known.models.iter().map(stage).collect()
    }

    /// The wires, unchecked.
    pub fn wiring(&self) -> Wiring {
        let Flows { data_flow, feedback_flow, inputs, outputs, .. } = &self.known.pipeline;
        let keys = |lists| pairs(lists).map(|(model, port)| format!("{model}/{port}")).collect();
        Wiring {
            data: pairs(data_flow).collect(),
            feedback: pairs(feedback_flow).collect(),
            inputs: keys(inputs),
            outputs: keys(outputs),
        }
    }

    /// Each model's name and file, in the file's order.
    pub fn files(&self) -> impl Iterator<Item = (&str, &ModelFile)> {
        self.known.models.iter().map(|(name, entry)| (name.as_str(), &entry.parameters))
    }

    /// The safetensors file with the first value of each state.
    pub fn initial_values(&self) -> Option<&str> {
        self.known.pipeline.initial_values.as_deref().filter(|path| !path.is_empty())
    }

    /// The SHA-256 of each file that is not a model; `None` unless graphlathe wrote the bundle.
    pub fn other_checksums(&self) -> Option<&BTreeMap<String, String>> {
        self.known.additions.as_ref().map(|additions| &additions.sha256)
    }

    /// Records the file of the model at `position`. LEAPP's note of its opset is kept up to date.
    pub fn set_model(&mut self, position: usize, path: &str, sums: Checksums, opset: Option<i64>) {
        let models = self.tree["models"].as_mapping_mut();
        let Some(model) = models.and_then(|models| models.values_mut().nth(position)) else {
            return;
        };
        let written = &mut model["parameters"];
        let known = &mut self.known.models[position].parameters;
        for (key, field, text) in [
            ("model_path", &mut known.model_path, path.into()),
            ("md5sum", &mut known.md5sum, sums.md5),
            ("sha256sum", &mut known.sha256sum, sums.sha256),
        ] {
            written[key] = text.as_str().into();
            *field = Some(text);
        }
        if let Some(noted) = written.get_mut("opset_version")
            && let Some(opset) = opset
        {
            *noted = opset.into();
        }
    }

    /// Records the file of initial values.
    pub fn set_initial_values(&mut self, path: &str) {
        self.tree["pipeline"]["initial_values"] = path.into();
        self.known.pipeline.initial_values = Some(path.into());
    }

    /// Records the SHA-256 of each file that is not a model.
    pub fn set_other_checksums(&mut self, sha256: BTreeMap<String, String>) {
        let files = sha256.iter().map(|(path, sum)| (path.as_str().into(), sum.as_str().into()));
        self.tree[ADDITIONS]["version"] = ADDITIONS_VERSION.into();
        self.tree[ADDITIONS]["sha256"] = Value::Mapping(files.collect());
        self.known.additions = Some(Additions { version: ADDITIONS_VERSION, sha256 });
    }

    /// Writes it as YAML.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        write_text(&self.tree, Syntax::Yaml, out)
    }
}

fn check_versions(tree: &Value) -> Result<(), String> {
    let major = |version: &str| version.split('.').next().map(String::from);
    let config = match &tree["system information"]["leapp config version"] {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => CONFIG_VERSION.into(),
    };
    if major(&config) != major(CONFIG_VERSION) {
        return Err(format!(
            "it has LEAPP config version {config:?}, and this graphlathe knows 1.x"
        ));
    }
    match tree[ADDITIONS]["version"].as_u64() {
        None | Some(ADDITIONS_VERSION) => Ok(()),
        Some(version) => Err(format!(
            "its graphlathe section has version {version}, and this graphlathe knows {ADDITIONS_VERSION}"
        )),
    }
}

fn grouped(pairs: impl Iterator<Item = (String, String)>) -> Lists {
    let mut lists = Lists::new();
    for (key, item) in pairs {
        lists.entry(key).or_default().push(item);
    }
    lists
}

fn pairs(lists: &Lists) -> impl Iterator<Item = (String, String)> {
    lists.iter().flat_map(|(key, items)| items.iter().map(|item| (key.clone(), item.clone())))
}

impl PortEntry {
    fn of(port: &Port) -> PortEntry {
        PortEntry {
            name: port.name.clone(),
            dtype: python_name(port.dtype).unwrap_or(port.dtype.name()).into(),
            shape: port.shape.clone().into(),
            kind: "tensor".into(),
        }
    }

    fn read(&self, model: &str) -> Result<Port, String> {
        let key = format!("{model}/{}", self.name);
        let dtype = python_dtype(&self.dtype)
            .ok_or_else(|| format!("{key:?} has the unknown dtype {:?}", self.dtype))?;
        let shape = match &self.shape {
            Value::String(text) => yaml_serde::from_str(text),
            list => Vec::deserialize(list),
        };
        let shape = shape.map_err(|_| format!("the shape of {key:?} is not a list of sizes"))?;
        Ok(Port { name: self.name.clone(), dtype, shape })
    }
}
