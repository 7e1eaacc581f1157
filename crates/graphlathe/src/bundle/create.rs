//! Makes a bundle from models and their wiring.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use graphlathe_bundle::{
    Manifest, Pipeline, Port, Problems, Stage, Wiring, in_running_order, state,
};
use graphlathe_files::{InputFile, Mapping};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Dim, Model, Storage, Type};
use graphlathe_rewrite::manager::PassManager;
use graphlathe_rewrite::{Context, Target};
use itertools::Itertools;

use super::open::interface;
use super::write::{Contents, Member, Writer};
use super::{Created, Outline};
use crate::error::BundleError;
use crate::{Error, Settings};

/// What a bundle is made from.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
    /// Each model's name and file, in any order and any format that can be read.
    pub models: Vec<(String, PathBuf)>,
    /// If it lists no inputs, all unconnected ones are the pipeline's. Likewise for outputs.
    pub wiring: Wiring,
    /// A safetensors or npz file, keyed by `MODEL/PORT`. State without a value starts at zero.
    pub initial_values: Option<PathBuf>,
    /// `batch=1` for each named dimension, since a bundle's shapes are static.
    pub dims: Vec<String>,
    /// `MODEL/PORT=1,3,224,224` for each input with unnamed dynamic dimensions.
    pub input_shapes: Vec<String>,
}

/// Checks the wiring, and writes the bundle into the folder `target`.
pub fn create(recipe: &Recipe, target: &Path) -> Result<Created, Error> {
    let writer = Writer::new(target, "bundle")?;
    let mut loaded = HashMap::new();
    let mut stages = Vec::new();
    let mut used = HashSet::new();
    for (name, path) in &recipe.models {
        let (model, source) = crate::load(path)?;
        let settings = settings_for(name, &model, recipe, &mut used);
        let stage = stage(name, &model, &settings);
        stages.push(stage.map_err(|error| BundleError::InModel {
            model: path.display().to_string(),
            cause: error.into(),
        })?);
        loaded.insert(name, (model, source));
    }
    if let Some(unused) = recipe.dims.iter().chain(&recipe.input_shapes).find(|x| !used.contains(x))
    {
        return Err(BundleError::UnusedSize(unused.clone()).into());
    }
    let wiring = completed(recipe.wiring.clone(), &stages);
    let pipeline = in_running_order(stages, &wiring)
        .and_then(|stages| Pipeline::new(stages, &wiring, &[]))
        .map_err(BundleError::Wiring)?;
    let initial = initial_values(recipe.initial_values.as_deref(), &pipeline)?;

    let member = |stage: &Stage| {
        let (model, source) = &loaded[&stage.name];
        let external_data = !source.data_files.is_empty();
        let is_whole = has_extension(source.path(), "onnx") && !external_data;
        let file = if is_whole { Some(source.path()) } else { None };
        Member { model, file, external_data }
    };
    let members = pipeline.stages().iter().map(member).collect();
    let manifest = Manifest::new(&pipeline).map_err(|cause| Error::write(target, cause))?;
    let mut spared = loaded.values().flat_map(|(_, source)| source.inputs()).cloned().collect_vec();
    spared.extend(recipe.initial_values.as_deref().map(InputFile::new));
    let contents = Contents { manifest, pipeline: &pipeline, members, initial: &initial };
    Ok(Created { pipeline: Outline::of(&pipeline), output: writer.write(contents, &spared)? })
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// LEAPP splits `MODEL/PORT` at every slash. Ports bind by position, so they can be renamed.
fn port_name(name: &str) -> String {
    name.replace('/', "_")
}

/// The recipe's sizes that concern one model. They are added to `used`.
fn settings_for<'a>(
    name: &str,
    model: &Model,
    recipe: &'a Recipe,
    used: &mut HashSet<&'a String>,
) -> Settings {
    let [inputs, _] = interface(&model.graph);
    let mut settings = Settings::default();
    for given in &recipe.dims {
        let mut symbols =
            inputs.iter().flat_map(|(_, ty)| ty.leaf_dims()).filter_map(Dim::as_symbol);
        if symbols.any(|symbol| given.rsplit_once('=').is_some_and(|(dim, _)| dim == symbol)) {
            settings.dims.push(given.clone());
            used.insert(given);
        }
    }
    for (given, (input, _)) in recipe.input_shapes.iter().cartesian_product(&inputs) {
        if let Some(sizes) = given.strip_prefix(&format!("{name}/{}=", port_name(input))) {
            settings.input_shapes.push(format!("{input}={sizes}"));
            used.insert(given);
        }
    }
    settings
}

fn stage(name: &str, model: &Model, settings: &Settings) -> Result<Stage, Error> {
    let (mut typed, mut passes) = (model.clone(), settings.fix_shapes());
    // Folding shows the sizes that inference alone leaves open.
    passes.append("simplify,infer-shapes")?;
    let context = &mut Context::new(Target::default(), model);
    PassManager::new(&crate::registry()).run(&passes, &mut typed, context)?;

    let [inputs, outputs] = interface(&typed.graph);
    let ports = |side: Vec<(&str, &Type)>| {
        side.into_iter().map(|(own, ty)| port(name, own, ty)).collect::<Result<_, _>>()
    };
    Ok(Stage { name: name.into(), inputs: ports(inputs)?, outputs: ports(outputs)? })
}

fn port(model: &str, name: &str, ty: &Type) -> Result<Port, BundleError> {
    let name = port_name(name);
    let port = format!("{model}/{name}");
    let Some(dtype) = ty.dtype().filter(|&dtype| state::can_hold(dtype)) else {
        return Err(BundleError::PortType { port, ty: ty.clone() });
    };
    let Some(shape) = ty.fixed_shape() else {
        return Err(BundleError::DynamicPort { port, ty: ty.clone() });
    };
    Ok(Port { name, dtype, shape })
}

/// Makes the unconnected ports of a side the pipeline's, unless some are listed already.
fn completed(mut wiring: Wiring, stages: &[Stage]) -> Wiring {
    let wires = wiring.data.iter().chain(&wiring.feedback).cloned();
    let (sources, targets): (HashSet<_>, HashSet<_>) = wires.unzip();
    let free = |ports: fn(&Stage) -> &[Port], taken: HashSet<String>| {
        let keys = stages.iter().flat_map(|stage| ports(stage).iter().map(|port| stage.key(port)));
        keys.filter(|key| !taken.contains(key)).collect()
    };
    if wiring.inputs.is_empty() {
        wiring.inputs = free(|stage| &stage.inputs, targets);
    }
    if wiring.outputs.is_empty() {
        wiring.outputs = free(|stage| &stage.outputs, sources);
    }
    wiring
}

/// A value for each state.
fn initial_values(path: Option<&Path>, pipeline: &Pipeline) -> Result<Feeds, Error> {
    let mut given = match path {
        Some(path) => read_state(path, pipeline)?.into_iter().collect(),
        None => HashMap::new(),
    };
    let mut values = Feeds::new();
    for id in pipeline.state() {
        let key = pipeline.input_key(id).into();
        let value = match given.remove(&key) {
            Some(value) => value,
            None => state::zeros(pipeline.input(id))
                .map_err(|problem| BundleError::Wiring(Problems(vec![problem])))?,
        };
        values.push((key, value));
    }
    Ok(values)
}

fn read_state(path: &Path, pipeline: &Pipeline) -> Result<Feeds, Error> {
    let keys = Outline::of(pipeline).state;
    if keys.is_empty() {
        return Err(Error::read(path, "there is no feedback, and so no state to give values to"));
    }
    if !has_extension(path, "safetensors") {
        let batches = super::sequence::read_arrays(path, &pipeline.signature(pipeline.state()))?;
        let one = batches.into_iter().exactly_one();
        return one.map_err(|_| Error::read(path, "it holds several values for a state"));
    }
    let file = Mapping::open(path).map_err(|error| Error::read(path, error))?;
    let values = state::decode(file.bytes()).map_err(|why| Error::read(path, why))?;
    let strays = values.iter().filter(|(key, _)| !keys.iter().any(|own| own == key));
    let strays = strays.map(|(key, _)| format!("{key:?} is not a state; those are {keys:?}"));
    Problems::check(strays.collect())
        .and_then(|()| state::check(pipeline, &values))
        .map_err(|problems| Error::read(path, problems))?;
    Ok(values)
}
