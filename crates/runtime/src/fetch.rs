//! Fetches ONNX Runtime: the makers' own wheel, whose library needs no Python to run.
//!
//! `pip` does the download, so the user's index, proxy and certificates apply, and it checks the hash.

use std::env::consts::{ARCH, OS};
use std::error::Error;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use graphlathe_files::cleanup::Temporary;

use crate::options::Announce;

const VERSION: &str = "1.32.0";

/// The makers' build for one system and processor, and for CPython 3.12.
struct Wheel {
    os: &'static str,
    arch: &'static str,
    /// Its platform tag.
    platform: &'static str,
    sha256: &'static str,
}

const WHEELS: [Wheel; 4] = [
    Wheel {
        os: "linux",
        arch: "x86_64",
        platform: "manylinux_2_28_x86_64",
        sha256: "99e1074c4b2197accd5073052a465361be17b89c093b8ffb6e6bd8f986c52df8",
    },
    Wheel {
        os: "linux",
        arch: "aarch64",
        platform: "manylinux_2_28_aarch64",
        sha256: "e36c187006e7a7c8b8d6d57f1a209dd63f52430dca6c282b177718ad6b841054",
    },
    Wheel {
        os: "macos",
        arch: "aarch64",
        platform: "macosx_14_0_arm64",
        sha256: "d52510bbbcc880c13b826f7d75cdf33ac5cf0bb864d960000fc29ce73f0cb83e",
    },
    Wheel {
        os: "windows",
        arch: "x86_64",
        platform: "win_amd64",
        sha256: "efe7456952c243a05a53d5b8732953625144642c2f3989094277f6217f0c0c40",
    },
];

pub(crate) fn cache_folder() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("graphlathe").join(format!("onnxruntime-{VERSION}")))
}

/// Returns the folder that then holds the library.
pub(crate) fn fetch(python: &Path, announce: Option<&Announce>) -> Result<PathBuf, Box<dyn Error>> {
    let wheel = WHEELS.iter().find(|wheel| wheel.os == OS && wheel.arch == ARCH);
    let Wheel { platform, sha256, .. } =
        wheel.ok_or_else(|| format!("there is no official build for {OS} on {ARCH}"))?;
    let folder = cache_folder().ok_or("there is no cache folder")?;
    let cache = folder.parent().unwrap_or(&folder);
    if let Some(announce) = announce {
        announce(&format!(
            "ONNX Runtime was not found; fetching version {VERSION} with pip into {}",
            folder.display()
        ));
    }
    fs::create_dir_all(cache)?;
    let scratch = Temporary::folder(cache)?;
    fs::write(
        scratch.path().join("pinned.txt"),
        format!("onnxruntime=={VERSION} --hash=sha256:{sha256}\n"),
    )?;
    let pip = Command::new(python)
        .args([
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--only-binary=:all:",
            "--require-hashes",
            "-r",
            "pinned.txt",
        ])
        .args([
            "--python-version",
            "3.12",
            "--implementation",
            "cp",
            "--platform",
            platform,
            "--dest",
            "wheel",
        ])
        .current_dir(scratch.path())
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("{} cannot be run: {error}", python.display()))?;
    if !pip.status.success() {
        return Err(format!("pip says: {}", String::from_utf8_lossy(&pip.stderr).trim()).into());
    }
    let wheel = scratch.path().join("wheel").read_dir()?.next().ok_or("pip saved no file")??;
    let unpacked = scratch.path().join("library");
    unpack(&wheel.path(), &unpacked)?;
    // The folder appears whole. If another process has put it there meanwhile, that one serves.
    fs::rename(&unpacked, &folder)
        .or_else(|error| if folder.is_dir() { Ok(()) } else { Err(error) })?;
    Ok(folder)
}

/// Takes the shared libraries and their licence out of the wheel.
fn unpack(wheel: &Path, folder: &Path) -> Result<(), Box<dyn Error>> {
    let mut archive = zip::ZipArchive::new(File::open(wheel)?)?;
    fs::create_dir(folder)?;
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index)?;
        let path = entry.name()?.into_owned();
        let name = path.rsplit('/').next().unwrap_or_default();
        let is_library = name.contains("onnxruntime")
            && [".so", ".dylib", ".dll"].iter().any(|end| name.contains(end));
        if (is_library && !name.contains("pybind")) || name == "LICENSE" {
            std::io::copy(&mut entry, &mut File::create(folder.join(name))?)?;
        }
    }
    Ok(())
}
