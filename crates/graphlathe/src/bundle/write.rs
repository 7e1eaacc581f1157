//! Writes a bundle's folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use graphlathe_bundle::{Checksums, Manifest, Pipeline, state};
use graphlathe_files::{InputFile, StagedFolder};
use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Model, NamePool};

use crate::error::Cause;
use crate::formats::onnx::data_path;
use crate::neighbours::Neighbours;
use crate::source::check_unchanged;
use crate::{Destination, Error, Saved};

/// Keeps a file's name well under what file systems allow.
const MAX_STEM: usize = 100;

/// Where a bundle will be written. Making one checks the path, so that a mistake costs no work.
pub(super) struct Writer {
    staged: StagedFolder,
    /// Of the manifest.
    path: PathBuf,
    stem: String,
}

/// One model of the bundle.
pub(super) struct Member<'a> {
    pub model: &'a Model,
    /// A file that holds just this model, and is copied as it is.
    pub file: Option<&'a Path>,
    pub external_data: bool,
}

/// All that goes into the folder.
pub(super) struct Contents<'a> {
    pub manifest: Manifest,
    pub pipeline: &'a Pipeline,
    pub members: Vec<Member<'a>>,
    pub initial: &'a Feeds,
}

impl Writer {
    /// `target` is the manifest if it ends in `.yaml`, and otherwise its folder.
    pub fn new(target: &Path, default_stem: &str) -> Result<Writer, Error> {
        let ending = graphlathe_files::extension(target);
        let (folder, stem) = match ending.as_str() {
            _ if target.is_dir() => (target, default_stem.into()),
            "yaml" => {
                let stem = target.file_stem().unwrap_or_default().to_string_lossy();
                (target.parent().unwrap_or(target), stem)
            }
            "yml" | "onnx" => {
                return Err(Error::write(target, "give a folder, or a file that ends in .yaml"));
            }
            _ => (target, default_stem.into()),
        };
        let staged = StagedFolder::for_merging(if folder == "" { Path::new(".") } else { folder });
        let staged = staged.map_err(|error| Error::write(target, error))?;
        Ok(Writer { staged, path: folder.join(format!("{stem}.yaml")), stem: stem.into() })
    }

    /// Fails if that would change one of `inputs`, or if something else has.
    pub fn write(self, contents: Contents<'_>, inputs: &[InputFile]) -> Result<Saved, Error> {
        let (path, name) = (self.path.clone(), format!("{}.yaml", self.stem));
        let external_data =
            self.fill(contents, &name).map_err(|cause| Error::write(&path, cause))?;
        check_unchanged(inputs)?;
        let bytes = self.staged.merge(&name, inputs).map_err(|cause| Error::write(&path, cause))?;
        Ok(Saved { path, external_data, bytes, notes: Vec::new() })
    }

    /// Says whether a model has external data.
    fn fill(&self, contents: Contents<'_>, manifest_name: &str) -> Result<bool, Cause> {
        let Contents { mut manifest, pipeline, members, initial } = contents;
        let (mut stems, mut others) = (NamePool::default(), Vec::new());
        let neighbours = Neighbours::of(&self.path);
        for (position, (stage, member)) in pipeline.stages().iter().zip(members).enumerate() {
            let name = self.free_name(&file_stem(&stage.name), "onnx", &mut stems, &neighbours);
            let path = self.staged.path(&name);
            if let Some(file) = member.file {
                // Not `fs::copy`, which would pass on a read-only mode.
                std::io::copy(&mut fs::File::open(file)?, &mut fs::File::create(&path)?)?;
            } else {
                let destination = Destination::new(&path)?.external_data(member.external_data);
                if destination.save(member.model)?.external_data {
                    others.push(format!("{name}.data"));
                }
            }
            manifest.set_model(position, &name, Checksums::of(&path)?, member.model.opset());
        }
        let external_data = !others.is_empty();
        if !initial.is_empty() || manifest.initial_values().is_some() {
            let stem = format!("{}_initial_values", self.stem);
            let name = self.free_name(&stem, "safetensors", &mut stems, &neighbours);
            fs::write(self.staged.path(&name), state::encode(initial)?)?;
            manifest.set_initial_values(&name);
            others.push(name);
        }
        let mut checksums = BTreeMap::new();
        for name in others {
            let sha256 = Checksums::of(&self.staged.path(&name))?.sha256;
            checksums.insert(name, sha256);
        }
        manifest.set_other_checksums(checksums);
        fs::write(self.staged.path(&format!("{}.svg", self.stem)), pipeline.svg())?;
        let mut text = Vec::new();
        manifest.write(&mut text)?;
        fs::write(self.staged.path(manifest_name), text)?;
        Ok(external_data)
    }

    /// A name under which neither the file nor its data replaces what another bundle or model needs.
    fn free_name(
        &self,
        stem: &str,
        extension: &str,
        stems: &mut NamePool,
        neighbours: &Neighbours,
    ) -> String {
        loop {
            let name = format!("{}.{extension}", stems.fresh(stem));
            let file = self.path.with_file_name(&name);
            let is_free = |path: &Path| neighbours.other_user(path, &[&self.path, &file]).is_none();
            if is_free(&file) && is_free(&data_path(&file)) {
                return name;
            }
        }
    }
}

/// A model's name is any text, so only its harmless characters reach a path.
fn file_stem(name: &str) -> String {
    let harmless = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    name.chars().map(harmless).take(MAX_STEM).collect()
}
