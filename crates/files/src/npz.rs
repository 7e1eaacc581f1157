//! Named tensors in NumPy's npz archives.

use std::io::{self, Cursor, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use graphlathe_ir::{Name, Storage, Tensor};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::residence::WINDOW;
use crate::{Mapping, Member, Problem, members, npy};

/// Arrays of zeros compress a thousandfold, so this many bytes are unpacked from any archive.
const ALLOWANCE: u64 = 4 << 30;

/// An open archive.
pub struct Archive {
    mapping: Arc<Mapping>,
    zip: ZipArchive<Cursor<Bytes>>,
    names: Vec<Name>,
    /// For each name, its position in `zip`.
    indices: Vec<usize>,
}

impl Archive {
    /// Reads the list of arrays, and none of their data.
    pub fn open(path: &Path) -> Result<Archive, Problem> {
        let mapping = Mapping::open(path)?;
        let mut zip = ZipArchive::new(Cursor::new(Mapping::shared_bytes(&mapping)))
            .map_err(|error| format!("it is cut short, or is no npz archive: {error}"))?;
        let entry =
            |Member { name, index }| (Name::new(name.strip_suffix(".npy").unwrap_or(&name)), index);
        let members = members(&mut zip, mapping.bytes().len(), ALLOWANCE)?;
        let (names, indices) = members.into_iter().map(entry).unzip();
        Ok(Archive { mapping, zip, names, indices })
    }

    /// The names of the arrays, in order.
    pub fn names(&self) -> &[Name] {
        &self.names
    }

    /// A copy of the array at `index`, whose checksum is verified.
    pub fn read(&mut self, index: usize) -> Result<Tensor, Problem> {
        let entry = self.zip.by_index(self.indices[index])?;
        let size = entry.size();
        let mut entry = entry.take(size + 1);
        let tensor = npy::read(&mut entry)?;
        // The checksum is only looked at on reaching the end.
        io::copy(&mut entry, &mut io::sink())?;
        drop(entry);
        self.mapping.release_all();
        Ok(tensor)
    }

    /// Like [`Archive::view`], once the array's checksum has been verified.
    pub fn checked_view(&mut self, index: usize) -> Result<Tensor, Problem> {
        let entry = self.zip.by_index(self.indices[index])?;
        if entry.compression() != CompressionMethod::Stored {
            drop(entry);
            return self.read(index);
        }
        let mut entry = entry.take(0);
        while entry.limit() == 0 {
            entry.set_limit(WINDOW as u64);
            io::copy(&mut entry, &mut io::sink())?;
            self.mapping.release_all();
        }
        drop(entry);
        self.view(index)
    }

    /// The array at `index`, as a view of the file unless it is compressed.
    pub fn view(&mut self, index: usize) -> Result<Tensor, Problem> {
        let entry = self.zip.by_index_raw(self.indices[index])?;
        if entry.compression() == CompressionMethod::Stored
            && let Some(start) = entry.data_start()
        {
            let end = start.saturating_add(entry.size());
            return npy::view(self.mapping.clone(), start as usize..end as usize);
        }
        drop(entry);
        self.read(index)
    }
}

/// Writes an archive that `numpy.load` reads, one array at a time.
pub fn write<'a>(
    out: impl Write + Seek,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> io::Result<()> {
    let mut zip = ZipWriter::new(out);
    for (name, tensor) in arrays {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(tensor.len() >= 1 << 27);
        zip.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut zip, tensor)?;
    }
    Ok(zip.finish().map(drop)?)
}
