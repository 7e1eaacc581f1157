//! The rules for finding a model's external data.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use graphlathe_files::Mapping;
use rustc_hash::FxHashMap;

/// The external data of one model. A model is untrusted, so it may not name files elsewhere.
pub(crate) struct DataFiles {
    folder: PathBuf,
    /// The folder that the model's path leads to, if that is a link. A Hugging Face cache keeps the
    /// data files there too.
    blobs: PathBuf,
    /// By the location that the model names.
    open: FxHashMap<String, DataFile>,
}

struct DataFile {
    /// With links resolved.
    real_path: PathBuf,
    mapping: Arc<Mapping>,
}

impl DataFiles {
    pub fn beside(model: &Path) -> io::Result<DataFiles> {
        let parent = |path: PathBuf| path.parent().map_or(path.clone(), Path::to_path_buf);
        let folder = parent(std::path::absolute(model)?).canonicalize()?;
        Ok(DataFiles { folder, blobs: parent(model.canonicalize()?), open: FxHashMap::default() })
    }

    /// Maps the file at `location`, or gives the mapping that an earlier call made.
    pub fn open(&mut self, location: &str) -> Result<Arc<Mapping>, String> {
        if !self.open.contains_key(location) {
            let file = self.map(location)?;
            self.open.insert(location.into(), file);
        }
        Ok(Arc::clone(&self.open[location].mapping))
    }

    fn map(&self, location: &str) -> Result<DataFile, String> {
        let failed =
            |error: io::Error| format!("its data file {location:?} cannot be read: {error}");
        let outside =
            || format!("its data file {location:?} is outside the model's folder; move it inside");
        let only_descends = Path::new(location)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        if !only_descends {
            return Err(outside());
        }
        // A link can still lead elsewhere.
        let real_path = self.folder.join(location).canonicalize().map_err(failed)?;
        let is_inside =
            real_path.starts_with(&self.folder) || real_path.parent() == Some(&self.blobs);
        if !is_inside {
            return Err(outside());
        }
        let mapping = Mapping::open(&real_path).map_err(failed)?;
        Ok(DataFile { real_path, mapping })
    }

    /// Each file that was opened, by the path that the model names and by its real one.
    pub fn into_paths(self) -> Vec<PathBuf> {
        self.open
            .into_iter()
            .flat_map(|(location, file)| [self.folder.join(location), file.real_path])
            .collect()
    }
}
