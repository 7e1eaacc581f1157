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

use crate::Error;
use crate::program::{Program, SchemaVersion};

/// Minor versions only add to the schema.
const SCHEMA_MAJOR: i64 = 8;
/// The most bytes of an entry that is not mapped: JSON, or a weight that was compressed.
const MAX_UNPACKED: u64 = 1 << 31;
/// This many bytes are unpacked from an archive of any size.
const ALLOWANCE: u64 = 256 << 20;
const TOO_OLD: &str =
    "a PyTorch before 2.9 saved it, with pickled weights; save it with a newer one";

pub struct InMemory(pub Bytes);

impl Storage for InMemory {
    fn bytes(&self) -> &[u8] {
        &self.0
    }
}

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

impl<'a> Archive<'a> {
    pub fn open(storage: &'a Arc<dyn Storage>) -> Result<Archive<'a>, Error> {
        let foreign = |cause: &str| Error::NotAnArchive(cause.into());
        // In a file that is cut short, the reader may find the directory of an inner ZIP file.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let zip = ZipArchive::with_config(config, Cursor::new(storage.bytes()));
        let zip = zip.ok().filter(|zip| zip.offset() == 0);
        let mut zip = zip.ok_or_else(|| foreign("it is cut short, or is no ZIP file"))?;
        let members = members(&mut zip, storage.bytes().len(), ALLOWANCE);
        let members = members.map_err(|cause| Error::Refused(cause.to_string()))?;
        let indices: BTreeMap<_, _> =
            members.into_iter().map(|Member { name, index }| (name, index)).collect();
        let names = indices.keys().collect_vec();
        let holds = |file: &str| names.iter().any(|name| name.ends_with(file));
        let is_folder = |root: &&str| root.is_empty() || root.ends_with('/');
        let root =
            names.iter().find_map(|name| name.strip_suffix("archive_format").filter(is_folder));
        let root = match root {
            Some(root) => root.to_string(),
            None if holds("serialized_exported_program.json") => {
                return Err(Error::Refused(TOO_OLD.into()));
            }
            None if holds("/data.pkl") => {
                return Err(foreign(
                    "torch.save or torch.jit.save wrote it; use torch.export.save",
                ));
            }
            None if holds(".pt2") => return Err(foreign("it is a ZIP file around one; unpack it")),
            None => return Err(foreign("it is a ZIP file with no archive_format entry")),
        };
        let models = names.iter().filter_map(|name| {
            name.strip_prefix(&root)?.strip_prefix("models/")?.strip_suffix(".json")
        });
        let model = match models.collect_vec()[..] {
            [only] => only.to_string(),
            [] => return Err(foreign("it holds no exported program; compiled ones are not read")),
            ref several => {
                let cause = format!("it holds the programs {several:?}; save each by itself");
                return Err(Error::Refused(cause));
            }
        };
        let mut archive = Archive { storage, zip, indices, root, model };
        archive.expect("archive_format", "pt2")?;
        archive.expect("archive_version", "0")?;
        archive.expect("byteorder", "little")?;
        if archive.has(&format!("data/weights/{}.pt", archive.model)) {
            return Err(Error::Refused(TOO_OLD.into()));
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
            let cause =
                format!("its schema is version {major}.{minor}; only {SCHEMA_MAJOR}.x is read");
            return Err(Error::Refused(cause));
        }
        program
    }

    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Error> {
        let text = self.unpack(name)?;
        serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
            .map_err(|error| damaged(name, error))
    }

    /// Where an entry's bytes are. Only one that was compressed is copied.
    pub fn locate(&mut self, name: &str) -> Result<(Arc<dyn Storage>, Range<usize>), Error> {
        let index = self.index(name)?;
        let entry = self.zip.by_index_raw(index).map_err(|error| damaged(name, error))?;
        let is_plain = entry.compression() == CompressionMethod::Stored;
        let (start, length) = (entry.data_start(), entry.compressed_size());
        drop(entry);
        if !is_plain {
            let bytes = Bytes::from(self.unpack(name)?);
            return Ok((Arc::new(InMemory(bytes.clone())), 0..bytes.len()));
        }
        let range = start.and_then(|start| {
            let end = usize::try_from(start.checked_add(length)?).ok()?;
            (end <= self.storage.bytes().len()).then_some(start as usize..end)
        });
        let range = range.ok_or_else(|| damaged(name, "it reaches past the end of the file"))?;
        Ok((Arc::clone(self.storage), range))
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
            return Err(Error::Refused(format!("the entry {name:?} unpacks to more than 2 GiB")));
        }
        let mut bytes = Vec::new();
        // Reading up to the end makes the reader compare the checksum.
        entry.take(size + 1).read_to_end(&mut bytes).map_err(|error| damaged(name, error))?;
        Ok(bytes)
    }

    fn expect(&mut self, name: &str, wanted: &str) -> Result<(), Error> {
        let bytes = self.unpack(name)?;
        match String::from_utf8_lossy(&bytes[..bytes.len().min(32)]).trim() {
            found if found == wanted => Ok(()),
            found => {
                Err(Error::Refused(format!("its {name} is {found:?}; only {wanted:?} is read")))
            }
        }
    }
}

fn damaged(entry: &str, cause: impl ToString) -> Error {
    Error::Damaged(format!("{entry:?}: {}", printable(&cause.to_string())))
}
