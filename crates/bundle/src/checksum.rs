//! The two digests that LEAPP records.

use std::io;
use std::path::Path;

use graphlathe_files::Mapping;
use md5::Md5;
use sha2::{Digest, Sha256};

/// In lower-case hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksums {
    /// Recorded for models only.
    pub md5: String,
    /// What LEAPP enforces.
    pub sha256: String,
}

impl Checksums {
    /// Reads the file once.
    pub fn of(path: &Path) -> io::Result<Checksums> {
        let file = Mapping::open(path)?;
        let mut md5 = Md5::new();
        let mut sha256 = Sha256::new();
        file.read_in_pieces(|piece| {
            rayon::join(|| md5.update(piece), || sha256.update(piece));
        });
        Ok(Checksums { md5: hex(&md5.finalize()), sha256: hex(&sha256.finalize()) })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
