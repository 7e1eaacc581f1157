//! Reads a bundle, and checks its files and its wiring.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use graphlathe_bundle::{Checksums, Manifest, ModelFile, Pipeline, Port, Problems, Stage, state};
use graphlathe_files::{InputFile, Mapping};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Dim, Graph, Model, Storage, Type};
use itertools::Itertools;

use super::{Bundle, Outline, Verification};
use crate::Error;
use crate::neighbours::MAX_MANIFEST_BYTES;

/// Checks the checksums of all files, the wiring, and the ports against the models.
/// It only fails if the manifest itself cannot be read.
pub fn verify(path: impl AsRef<Path>) -> Result<Verification, Error> {
    let (bundle, Audit { verified, problems, notes, .. }) = audit(path.as_ref())?;
    let pipeline = bundle.map(|bundle| Outline::of(&bundle.pipeline));
    Ok(Verification { pipeline, verified, problems, notes })
}

impl Bundle {
    /// Fails with all that [`verify`] finds. The files must not be changed in place while it is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Bundle, Error> {
        let (bundle, audit) = audit(path.as_ref())?;
        bundle.ok_or_else(|| Error::read(path.as_ref(), Problems(audit.problems)))
    }
}

#[derive(Default)]
struct Audit {
    folder: PathBuf,
    /// Whether graphlathe wrote the bundle, so that every file has a checksum.
    is_ours: bool,
    /// The real path of each file so far.
    seen: HashSet<PathBuf>,
    verified: Vec<String>,
    problems: Vec<String>,
    notes: Vec<String>,
}

fn audit(path: &Path) -> Result<(Option<Bundle>, Audit), Error> {
    let manifest = read_manifest(path).map_err(|cause| Error::read(path, cause))?;
    let stages = manifest.stages().map_err(|cause| Error::read(path, cause))?;
    let mut audit = Audit {
        folder: path.parent().unwrap_or(Path::new("")).into(),
        is_ours: manifest.other_checksums().is_some(),
        seen: path.canonicalize().into_iter().collect(),
        ..Audit::default()
    };
    for (name, sha256) in manifest.other_checksums().into_iter().flatten() {
        if let Some(path) = audit.inside(name) {
            audit.checksum(name, &path, sha256, None);
        }
    }
    let files = manifest.files().zip(&stages);
    let models = files.filter_map(|((_, file), stage)| audit.model(stage, file)).collect();
    let initial = manifest.initial_values().and_then(|name| audit.initial_values(name));
    let initial = initial.unwrap_or_default();

    let preset = initial.iter().map(|(key, _)| key.as_str()).collect_vec();
    let pipeline = Pipeline::new(stages, &manifest.wiring(), &preset)
        .and_then(|pipeline| state::check(&pipeline, &initial).map(|()| pipeline));
    let pipeline = pipeline.map_err(|Problems(problems)| audit.problems.extend(problems)).ok();
    audit.problems = audit.problems.into_iter().unique().collect();
    let mut bundle = None;
    if let Some(pipeline) = pipeline
        && audit.problems.is_empty()
    {
        let files = audit.seen.iter().sorted().map(|path| InputFile::new(path)).collect();
        let notes = audit.notes.clone();
        bundle =
            Some(Bundle { path: path.into(), manifest, pipeline, initial, models, files, notes });
    }
    Ok((bundle, audit))
}

fn read_manifest(path: &Path) -> Result<Manifest, crate::error::Cause> {
    if path.is_dir() {
        return Err("it is a folder; give the bundle's .yaml file".into());
    }
    let file = Mapping::open(path)?;
    if file.bytes().len() > MAX_MANIFEST_BYTES {
        return Err("it is larger than 16 MiB, and so is not a bundle's .yaml file".into());
    }
    Ok(Manifest::parse(file.text()?)?)
}

fn stays_inside(name: &str) -> bool {
    Path::new(name)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn describe(name: &str, error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound => format!("{name:?} is missing"),
        _ => format!("{name:?} cannot be read: {error}"),
    }
}

impl Audit {
    fn fail<T>(&mut self, problem: String) -> Option<T> {
        self.problems.push(problem);
        None
    }

    fn inside(&mut self, name: &str) -> Option<PathBuf> {
        if !stays_inside(name) {
            return self.fail(format!("{name:?} is outside the bundle's folder; move it inside"));
        }
        Some(self.folder.join(name))
    }

    /// `None` unless the file is as it was.
    fn checksum(&mut self, name: &str, path: &Path, sha256: &str, md5: Option<&str>) -> Option<()> {
        self.seen.extend(path.canonicalize());
        let wrong = match Checksums::of(path) {
            Err(error) => return self.fail(describe(name, &error)),
            Ok(found) if found.sha256 != sha256 => "SHA-256",
            Ok(found) if md5.is_some_and(|md5| md5 != found.md5) => "MD5",
            Ok(_) => {
                self.verified.push(name.into());
                return Some(());
            }
        };
        self.fail(format!("{name:?} has changed: its {wrong} is not the one in the bundle"))
    }

    /// For a file that LEAPP's own checksums leave out.
    fn expect_recorded(&mut self, path: &Path) {
        let Ok(real) = path.canonicalize() else { return };
        let name = path.file_name().unwrap_or_default();
        if !self.seen.insert(real) {
            return;
        }
        if self.is_ours {
            self.problems.push(format!("the bundle has no checksum for {name:?}"));
        } else {
            self.notes.push(format!("LEAPP records no checksum for {name:?}"));
        }
    }

    fn model(&mut self, stage: &Stage, file: &ModelFile) -> Option<(PathBuf, Option<Model>)> {
        let ModelFile {
            model_path: Some(name),
            sha256sum: Some(sha256),
            md5sum: Some(md5),
            backend: Some(backend),
        } = file
        else {
            return self.fail(format!(
                "the model {:?} needs a model_path, an md5sum, a sha256sum and a backend",
                stage.name
            ));
        };
        // LEAPP leaves a prebuilt model where it lies. Its checksum keeps other files from being read.
        let path = if !self.is_ours && !stays_inside(name) && Path::new(name).is_relative() {
            self.notes.push(format!("{name:?} is outside the bundle's folder"));
            self.folder.join(name)
        } else {
            self.inside(name)?
        };
        self.checksum(name, &path, sha256, Some(md5))?;
        if backend != "onnx" {
            self.notes.push(format!("{name:?} is not ONNX, so its ports were not held against it"));
            return Some((path, None));
        }
        let loaded = match graphlathe_frontend_onnx::read_file(&path) {
            Ok(loaded) => loaded,
            Err(error) => return self.fail(format!("{name:?} cannot be read: {error}")),
        };
        for file in loaded.data_files.iter().sorted() {
            self.expect_recorded(file);
        }
        self.problems.extend(port_problems(stage, &loaded.model.graph));
        Some((path, Some(loaded.model)))
    }

    fn initial_values(&mut self, name: &str) -> Option<Feeds> {
        let path = self.inside(name)?;
        self.expect_recorded(&path);
        let values = match Mapping::open(&path) {
            Ok(file) => state::decode(file.bytes()).map_err(|why| format!("{name:?}: {why}")),
            Err(error) => Err(describe(name, &error)),
        };
        values.map_or_else(|problem| self.fail(problem), Some)
    }
}

/// The inputs and the outputs that a model's ports bind to, each with its name and type.
pub(super) fn interface(graph: &Graph) -> [Vec<(&str, &Type)>; 2] {
    let inputs = graph.inputs().iter().filter(|port| graph[port.value()].weight.is_none());
    [inputs.collect_vec(), graph.outputs().iter().collect_vec()].map(|ports| {
        ports.into_iter().map(|port| (graph[port.value()].name.as_str(), &port.declared)).collect()
    })
}

fn port_problems(stage: &Stage, graph: &Graph) -> Vec<String> {
    let [inputs, outputs] = interface(graph);
    let mut problems = side_problems(stage, "inputs", &stage.inputs, &inputs);
    problems.extend(side_problems(stage, "outputs", &stage.outputs, &outputs));
    problems
}

fn side_problems(stage: &Stage, side: &str, listed: &[Port], own: &[(&str, &Type)]) -> Vec<String> {
    let listed_names = listed.iter().map(|port| port.name.as_str()).collect_vec();
    let own_names = own.iter().map(|(name, _)| *name).collect_vec();
    let is_shuffled =
        listed_names != own_names && listed_names.iter().sorted().eq(own_names.iter().sorted());
    if listed.len() != own.len() || is_shuffled {
        return vec![format!(
            "the {side} of {:?} are listed as {listed_names:?}, but bind by position to {own_names:?}",
            stage.name
        )];
    }
    let mut problems = Vec::new();
    for (port, (_, declared)) in listed.iter().zip(own) {
        // Some exporters write -1 for a dynamic axis.
        let open = declared
            .map_dims(|dim| dim.fixed().filter(|&n| n >= 0).map_or(Dim::Unknown, Dim::Fixed));
        let ty = port.ty();
        if open.conflicts_with(&ty) {
            problems.push(format!("{:?} is listed as {ty}, but is {declared}", stage.key(port)));
        }
    }
    problems
}
