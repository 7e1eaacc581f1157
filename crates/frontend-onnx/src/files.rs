//! The rules for finding a model's external data.

use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use graphlathe_files::Mapping;
use rustc_hash::FxHashMap;

/// The external data of one model. A model is untrusted, so it may not name files elsewhere.
pub(crate) struct DataFiles {
    folder: PathBuf,
    /// Where the model really lies, if it is a link. A Hugging Face cache keeps all blobs there.
    blobs: PathBuf,
    open: FxHashMap<String, (PathBuf, Arc<Mapping>)>,
}

impl DataFiles {
    pub fn beside(model: &Path) -> io::Result<DataFiles> {
        let parent = |path: PathBuf| path.parent().map_or(path.clone(), Path::to_path_buf);
        let folder = parent(std::path::absolute(model)?).canonicalize()?;
        Ok(DataFiles { folder, blobs: parent(model.canonicalize()?), open: FxHashMap::default() })
    }

    pub fn open(&mut self, location: &str) -> Result<Arc<Mapping>, String> {
        if !self.open.contains_key(location) {
            let failed =
                |error: io::Error| format!("its data file {location:?} cannot be read: {error}");
            let outside = || {
                format!("its data file {location:?} is outside the model's folder; move it inside")
            };
            if !Path::new(location)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
            {
                return Err(outside());
            }
            let path = self.folder.join(location).canonicalize().map_err(failed)?;
            if !path.starts_with(&self.folder) && path.parent() != Some(&self.blobs) {
                return Err(outside());
            }
            let mapping = Mapping::open(&path).map_err(failed)?;
            self.open.insert(location.into(), (path, mapping));
        }
        Ok(Arc::clone(&self.open[location].1))
    }

    pub fn into_paths(self) -> Vec<PathBuf> {
        self.open
            .into_iter()
            .flat_map(|(location, (real, _))| [self.folder.join(location), real])
            .collect()
    }
}
