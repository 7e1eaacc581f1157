//! The ZIP container.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use graphlathe_files::{Member, members};
use graphlathe_ir::{Bytes, Storage, printable};
use itertools::Itertools;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use crate::error::{Error, SCHEMA_MAJOR};
use crate::program::{Program, SchemaVersion};

/// The most bytes of an entry that is not mapped: JSON, or a weight that was compressed.
const MAX_UNPACKED: u64 = 1 << 31;
/// This many bytes are unpacked from an archive of any size.
const ALLOWANCE: u64 = 256 << 20;

/// Storage for bytes that are not in a mapped file.
pub struct InMemory(pub Bytes);

impl Storage for InMemory {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// An archive of the supported format that holds one program.
pub struct Archive<'a> {
    storage: &'a Arc<dyn Storage>,
    zip: ZipArchive<Cursor<&'a [u8]>>,
    /// The position of each file in `zip`.
    indices: BTreeMap<String, usize>,
    /// The folder that holds all entries, with its slash.
    root: String,
    /// The name of the one program.
    pub model: String,
}

/// Where the bytes of an entry are.
pub struct Extent {
    pub storage: Arc<dyn Storage>,
    pub range: Range<usize>,
}

impl<'a> Archive<'a> {
    pub fn open(storage: &'a Arc<dyn Storage>) -> Result<Archive<'a>, Error> {
        // In a file that is cut short, the reader may find the directory of an inner ZIP file.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let mut zip = match ZipArchive::with_config(config, Cursor::new(storage.bytes())) {
            Ok(zip) if zip.offset() == 0 => zip,
            _ => return Err(not_an_archive("it is cut short, or is no ZIP file")),
        };
        let members =
            members(&mut zip, storage.bytes().len(), ALLOWANCE).map_err(Error::UnsafeZip)?;
        let indices: BTreeMap<_, _> =
            members.into_iter().map(|Member { name, index }| (name, index)).collect();
        let names = indices.keys().map(String::as_str).collect_vec();
        let root = root_folder(&names)?;
        let model = only_program(&names, &root)?;
        let mut archive = Archive { storage, zip, indices, root, model };
        archive.require("archive_format", "pt2")?;
        archive.require("archive_version", "0")?;
        archive.require("byteorder", "little")?;
        let has_pickled_weights = archive.has(&format!("data/weights/{}.pt", archive.model));
        if has_pickled_weights {
            return Err(Error::TooOld);
        }
        Ok(archive)
    }

    pub fn program(&mut self) -> Result<Program, Error> {
        #[derive(Deserialize)]
        struct Header {
            schema_version: SchemaVersion,
        }
        let name = format!("models/{}.json", self.model);
        let program = self.json::<Program>(&name);
        // Another version is the better explanation of a program that does not parse.
        let SchemaVersion { major, minor } = match &program {
            Ok(program) => program.schema_version,
            Err(_) => self.json::<Header>(&name)?.schema_version,
        };
        if major != SCHEMA_MAJOR {
            return Err(Error::SchemaVersion { major, minor });
        }
        program
    }

    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        let text = self.unpack(name)?;
        let without_bom = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        serde_json::from_slice(without_bom).map_err(|error| damaged(name, error))
    }

    /// Where an entry's bytes are. Only one that was compressed is copied.
    pub fn locate(&mut self, name: &str) -> Result<Extent, Error> {
        let index = self.index(name)?;
        let entry = self.zip.by_index_raw(index).map_err(|error| damaged(name, error))?;
        if entry.compression() != CompressionMethod::Stored {
            drop(entry);
            let bytes = Bytes::from(self.unpack(name)?);
            return Ok(Extent { range: 0..bytes.len(), storage: Arc::new(InMemory(bytes)) });
        }
        if let Some(start) = entry.data_start()
            && let Some(end) = start.checked_add(entry.compressed_size())
            && end <= self.storage.bytes().len() as u64
        {
            let range = start as usize..end as usize;
            return Ok(Extent { storage: Arc::clone(self.storage), range });
        }
        Err(damaged(name, "it reaches past the end of the file"))
    }

    fn has(&self, name: &str) -> bool {
        self.index(name).is_ok()
    }

    fn index(&self, name: &str) -> Result<usize, Error> {
        let index = self.indices.get(&format!("{}{name}", self.root)).copied();
        index.ok_or_else(|| damaged(name, "it is missing"))
    }

    fn unpack(&mut self, name: &str) -> Result<Vec<u8>, Error> {
        let index = self.index(name)?;
        let entry = self.zip.by_index(index).map_err(|error| damaged(name, error))?;
        let size = entry.size();
        if size > MAX_UNPACKED {
            return Err(Error::EntryTooLarge { entry: name.into() });
        }
        let mut bytes = Vec::new();
        // Reading up to the end makes the reader compare the checksum.
        entry.take(size + 1).read_to_end(&mut bytes).map_err(|error| damaged(name, error))?;
        Ok(bytes)
    }

    /// Fails unless the entry holds the text `expected`.
    fn require(&mut self, entry: &'static str, expected: &'static str) -> Result<(), Error> {
        let bytes = self.unpack(entry)?;
        let start = String::from_utf8_lossy(&bytes[..bytes.len().min(32)]);
        let found = start.trim();
        if found != expected {
            return Err(Error::Format { entry, found: found.into(), expected });
        }
        Ok(())
    }
}

/// The folder that holds `archive_format`. If there is none, the error says what the file is.
fn root_folder(names: &[&str]) -> Result<String, Error> {
    for name in names {
        if let Some(folder) = name.strip_suffix("archive_format")
            && (folder.is_empty() || folder.ends_with('/'))
        {
            return Ok(folder.into());
        }
    }
    let holds = |file: &str| names.iter().any(|name| name.ends_with(file));
    Err(if holds("serialized_exported_program.json") {
        Error::TooOld
    } else if holds("/data.pkl") {
        not_an_archive("torch.save or torch.jit.save wrote it; use torch.export.save")
    } else if holds(".pt2") {
        not_an_archive("it is a ZIP file around one; unpack it")
    } else {
        not_an_archive("it is a ZIP file with no archive_format entry")
    })
}

/// The name of the archive's one program.
fn only_program(names: &[&str], root: &str) -> Result<String, Error> {
    let programs = names
        .iter()
        .filter_map(|name| name.strip_prefix(root)?.strip_prefix("models/")?.strip_suffix(".json"));
    let mut names = programs.map(String::from).collect_vec();
    if names.len() > 1 {
        return Err(Error::SeveralPrograms { names });
    }
    names
        .pop()
        .ok_or_else(|| not_an_archive("it holds no exported program; compiled ones are not read"))
}

fn not_an_archive(cause: &str) -> Error {
    Error::NotAnArchive(cause.into())
}

fn damaged(entry: &str, cause: impl ToString) -> Error {
    Error::Damaged(format!("{entry:?}: {}", printable(&cause.to_string())))
}
