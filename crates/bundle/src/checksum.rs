//! The two digests that LEAPP records.

use std::io;
use std::path::Path;

use graphlathe_files::Mapping;
use graphlathe_ir::Storage;
use md5::Md5;
use sha2::{Digest, Sha256};

/// How much of a file is resident at once.
const PIECE: usize = 16 << 20;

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
        let (mut md5, mut sha256) = (Md5::new(), Sha256::new());
        for (index, piece) in file.bytes().chunks(PIECE).enumerate() {
            rayon::join(|| md5.update(piece), || sha256.update(piece));
            file.release(index * PIECE..index * PIECE + piece.len());
        }
        Ok(Checksums { md5: hex(&md5.finalize()), sha256: hex(&sha256.finalize()) })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
