//! The files in a ZIP archive, whichever program packed it.

use std::io::{Read, Seek};

use zip::{CompressionMethod, ZipArchive};

use crate::Problem;

/// How many times its own size an archive may unpack to, beyond the reader's allowance.
const MAX_EXPANSION: u64 = 100;

/// A file in a ZIP archive.
pub struct Member {
    /// Its path, with forward slashes.
    pub name: String,
    /// Its position in the archive's directory.
    pub index: usize,
}

/// Lists the files, without the folders and what macOS adds. Fails if one cannot be unpacked, or if
/// all would unpack to more than `allowance` plus 100 times `file_size`, both in bytes.
pub fn members(
    zip: &mut ZipArchive<impl Read + Seek>,
    file_size: usize,
    allowance: u64,
) -> Result<Vec<Member>, Problem> {
    let mut members = Vec::new();
    let mut unpacked = 0u64;
    for index in 0..zip.len() {
        let entry = zip.by_index_raw(index)?;
        let name = entry.name()?.replace('\\', "/");
        let file = name.rsplit('/').next().unwrap_or_default();
        if name.ends_with('/') || file.starts_with("._") || file == ".DS_Store" {
            continue;
        }
        let method = entry.compression();
        if entry.encrypted()
            || !matches!(method, CompressionMethod::Stored | CompressionMethod::Deflated)
        {
            return Err(format!(
                "its entry {name:?} is encrypted, or compressed by another method than deflate"
            )
            .into());
        }
        unpacked = unpacked.saturating_add(entry.size());
        members.push(Member { name, index });
    }
    let limit = allowance + MAX_EXPANSION * file_size as u64;
    if unpacked > limit {
        return Err(format!(
            "it would unpack to {unpacked} bytes, and the limit for its size is {limit}; \
            save it without compression"
        )
        .into());
    }
    Ok(members)
}
