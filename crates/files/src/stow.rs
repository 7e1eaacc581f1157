//! Moves tensors out of memory, into temporary files that have no name.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use graphlathe_ir::{Storage, Tensor};

use crate::Mapping;

/// A smaller tensor is not worth a file and a mapping, of which a process may only have so many.
const MIN_BYTES: usize = 256 << 10;

/// Unlike an input, it leaves memory whatever its size, since there may be thousands.
struct Stowed(Arc<Mapping>);

impl Storage for Stowed {
    fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    fn release(&self, range: Range<usize>) {
        self.0.evict(range);
    }
}

/// The same numbers as a view of a file in the temporary folder, which goes when the view does.
pub fn stow(tensor: &Tensor) -> io::Result<Tensor> {
    if tensor.byte_len() < MIN_BYTES {
        return Ok(tensor.clone());
    }
    let mut file = tempfile::tempfile()?;
    for chunk in tensor.chunks() {
        file.write_all(&tensor.read(chunk))?;
    }
    let storage = Arc::new(Stowed(Mapping::of(&file)?));
    Tensor::view(tensor.dtype(), tensor.shape(), storage, 0..tensor.byte_len())
        .map_err(io::Error::other)
}
