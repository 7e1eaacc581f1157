//! The models and bundles in a folder, and the files that each of them needs.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};

use graphlathe_bundle::Manifest;
use graphlathe_files::cleanup::Temporary;
use graphlathe_files::{entries, entry, extension, folder_of};

use crate::error::Cause;

/// Files of these kinds hold no model's weights, so replacing one needs no look at its neighbours.
const NEVER_WEIGHTS: [&str; 13] = [
    "circle", "csv", "dot", "glir", "gv", "htm", "html", "json", "onnx", "svg", "xlsx", "yaml",
    "yml",
];
/// An MDF document names its format within this many bytes.
const HEAD: u64 = 256;
/// A larger YAML file is no bundle's manifest.
pub(crate) const MAX_MANIFEST_BYTES: usize = 16 << 20;

/// The folder is only read once there is a question about a file that exists.
pub(crate) struct Neighbours {
    folder: PathBuf,
    users: OnceCell<Vec<User>>,
}

/// A model or a bundle. Both lists are of [`entries`].
struct User {
    own: Vec<PathBuf>,
    needed: Vec<PathBuf>,
}

impl Neighbours {
    pub fn of(path: &Path) -> Neighbours {
        Neighbours { folder: folder_of(path).into(), users: OnceCell::new() }
    }

    /// A model that needs `file`, other than those in `replaced` and links to them.
    pub fn other_user(&self, file: &Path, replaced: &[&Path]) -> Option<&Path> {
        let mut users = self.users_of(file);
        let other = users.find(|user| !replaced.iter().any(|model| user.is(model)))?;
        other.own.first().map(PathBuf::as_path)
    }

    fn users_of(&self, file: &Path) -> impl Iterator<Item = &User> {
        let users: &[User] =
            if file.exists() { self.users.get_or_init(|| scan(&self.folder)) } else { &[] };
        let file = entry(file).unwrap_or_default();
        users.iter().filter(move |user| user.needed.contains(&file))
    }
}

impl User {
    fn is(&self, model: &Path) -> bool {
        entry(model).is_ok_and(|model| self.own.contains(&model))
    }
}

/// Fails if an output that the caller has named would replace the weights of some model.
pub(crate) fn check_holds_no_weights(output: &Path) -> Result<(), Cause> {
    if NEVER_WEIGHTS.contains(&extension(output).as_str()) {
        return Ok(());
    }
    match Neighbours::of(output).other_user(output, &[output]) {
        Some(user) => Err(format!(
            "that would overwrite a file of the model {}; choose another name",
            user.display()
        )
        .into()),
        None => Ok(()),
    }
}

/// Any name may be a model's, as `model.onnx.bak` is. What cannot be read is passed over.
fn scan(folder: &Path) -> Vec<User> {
    let mut users = Vec::new();
    for file in folder.read_dir().into_iter().flatten().flatten() {
        let path = file.path();
        // Opening a pipe would block.
        if !path.is_file() || file.file_name().to_string_lossy().starts_with(Temporary::PREFIX) {
            continue;
        }
        let names = files_named_in(&path).unwrap_or_default();
        let needed: Vec<_> = names.iter().flat_map(|name| entries(&folder.join(name))).collect();
        if !needed.is_empty() {
            users.push(User { own: entries(&path), needed });
        }
    }
    users.sort_by(|a, b| a.own.cmp(&b.own));
    users
}

fn files_named_in(path: &Path) -> Result<Vec<String>, Cause> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut head = Vec::new();
    file.by_ref().take(HEAD).read_to_end(&mut head)?;
    file.rewind()?;
    if graphlathe_backend_mdf::is_document(&head) {
        let text = std::io::read_to_string(file)?;
        return Ok(graphlathe_backend_mdf::weights_file(&text).into_iter().collect());
    }
    if matches!(extension(path).as_str(), "yaml" | "yml") && len <= MAX_MANIFEST_BYTES as u64 {
        let manifest = Manifest::parse(&std::io::read_to_string(file)?)?;
        let models = manifest.files().filter_map(|(_, model)| model.model_path.clone());
        let others = manifest.other_checksums().into_iter().flat_map(|sums| sums.keys().cloned());
        return Ok(models.chain(others).chain(manifest.initial_values().map(Into::into)).collect());
    }
    Ok(graphlathe_frontend_onnx::data_locations(file, len))
}
