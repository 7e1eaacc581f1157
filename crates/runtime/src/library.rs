//! Finds and loads the ONNX Runtime library.

use std::env::consts::{DLL_EXTENSION, DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use ort::environment::Environment;
use ort::logging::LogLevel;

use crate::{RuntimeOptions, fetch};

const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };

/// Prints the folders of the installed package without importing it, or anything from the working directory.
const FIND_PACKAGE: &str = "import sys; sys.path[:] = filter(None, sys.path); import importlib.util; \
     print(*importlib.util.find_spec('onnxruntime').submodule_search_locations, sep='\\n')";

#[derive(Clone)]
pub(crate) struct Library {
    pub environment: Environment,
    pub version: String,
}

/// The Python interpreter that graphlathe runs in.
#[derive(Clone, Debug)]
pub struct Host {
    /// Its executable, whose pip fetches the library if need be.
    pub python: PathBuf,
    /// The folders of its `onnxruntime` package; none if that is not installed.
    pub packages: Vec<PathBuf>,
}

static HOST: Mutex<Option<Host>> = Mutex::new(None);

/// Takes `host` in place of the `python3` on the path, when the library is looked for.
pub fn set_host(host: Host) {
    *HOST.lock().unwrap_or_else(PoisonError::into_inner) = Some(host);
}

fn host() -> Option<Host> {
    HOST.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// A process can load only one.
static LOADED: Mutex<Option<Library>> = Mutex::new(None);

pub(crate) fn load(options: &RuntimeOptions) -> Result<Library, String> {
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(library) = &*loaded {
        return Ok(library.clone());
    }
    disable_telemetry();
    let stated = options.library.clone().or_else(|| {
        std::env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty()).map(PathBuf::from)
    });
    let library = match stated {
        Some(path) => open(&std::path::absolute(&path).unwrap_or(path))?,
        None => discover(options)?,
    };
    Ok(loaded.insert(library).clone())
}

/// The official builds upload telemetry unless this is set before they load.
#[allow(unsafe_code)]
fn disable_telemetry() {
    if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none_or(|value| value != "1") {
        // SAFETY: Rust's own accesses to the environment are locked, and ONNX Runtime, which reads
        // it from C, has not started. A host with C threads of its own can set the variable first.
        unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
    }
}

fn discover(options: &RuntimeOptions) -> Result<Library, String> {
    let system = || Some(PathBuf::from(format!("{DLL_PREFIX}onnxruntime{DLL_SUFFIX}")));
    let cached = || in_folder(&fetch::cache_folder()?);
    let places: [&dyn Fn() -> Option<PathBuf>; 3] = [&in_python_package, &cached, &system];
    // One that is too old or broken is passed over.
    if let Some(library) = places.iter().find_map(|place| open(&place()?).ok()) {
        return Ok(library);
    }
    let missing = "ONNX Runtime 1.22 or later was not found";
    let advice =
        "run `pip install onnxruntime`, or name the library with --ort-library or ORT_DYLIB_PATH";
    if options.offline {
        return Err(format!("{missing}, and --offline forbids fetching it; {advice}"));
    }
    let python = host().map_or(PYTHON.into(), |host| host.python);
    let folder = fetch::fetch(&python, options.on_fetch.as_deref())
        .map_err(|error| format!("{missing}, and fetching it failed: {error}\n{advice}"))?;
    open(
        &in_folder(&folder)
            .ok_or_else(|| format!("{missing} in {}; {advice}", folder.display()))?,
    )
}

fn in_python_package() -> Option<PathBuf> {
    let ask = || {
        let output =
            Command::new(PYTHON).args(["-c", FIND_PACKAGE]).stdin(Stdio::null()).output().ok()?;
        Some(str::from_utf8(&output.stdout).ok()?.lines().map(PathBuf::from).collect())
    };
    let packages: Vec<PathBuf> = host().map(|host| host.packages).or_else(ask)?;
    packages.iter().find_map(|package| in_folder(&package.join("capi")))
}

/// Whether a file is the library itself, whose name may hold a version.
fn is_library(name: &str) -> bool {
    name.strip_prefix(DLL_PREFIX).is_some_and(|name| name.starts_with("onnxruntime."))
        && name.split('.').any(|part| part == DLL_EXTENSION)
}

fn in_folder(folder: &Path) -> Option<PathBuf> {
    let entries = folder.read_dir().ok()?.flatten();
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_library))
        .map(|entry| entry.path())
        .max()
}

fn open(path: &Path) -> Result<Library, String> {
    let failed = |error: &dyn std::fmt::Display| {
        format!("{} cannot be loaded as ONNX Runtime: {error}", path.display())
    };
    let builder = ort::init_from(path).map_err(|error| failed(&error))?;
    let environment = builder
        .with_telemetry(false)
        .with_logger(std::sync::Arc::new(|_, _, _, _, _| {}))
        .build()
        .map_err(|error| failed(&error))?;
    environment.set_log_level(LogLevel::Fatal);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let numbers: Vec<_> = name.split('.').filter(|part| part.parse::<u32>().is_ok()).collect();
    Ok(Library { environment, version: numbers.join(".") })
}
