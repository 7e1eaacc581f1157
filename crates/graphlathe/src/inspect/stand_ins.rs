//! Made-up weights, which lie in a temporary file so that they need not fit in memory.

use std::io::{BufWriter, Write};

use graphlathe_files::Mapping;
use graphlathe_inspect::lighten::{StandIn, stand_ins};
use graphlathe_ir::{Model, Tensor};

use crate::Error;
use crate::error::Cause;

/// Gives a [lightened](super::lighten) model weights with the statistics of its old ones, and returns how many.
pub fn unlighten(model: &mut Model, seed: u64) -> Result<usize, Error> {
    let stand_ins = stand_ins(model, seed)?;
    let make = || -> Result<Vec<Tensor>, Cause> {
        let mut out = BufWriter::with_capacity(1 << 20, tempfile::tempfile()?);
        stand_ins.iter().try_for_each(|stand_in| stand_in.write(seed, &mut out))?;
        out.flush()?;
        let mapping = Mapping::of(out.get_ref())?;
        let mut end = 0;
        let view = |StandIn { dtype, shape, byte_len, .. }: &StandIn| {
            end += byte_len;
            Ok(Tensor::view(*dtype, shape, mapping.clone(), end - byte_len..end)?)
        };
        stand_ins.iter().map(view).collect()
    };
    let tensors = make().map_err(|cause| Error::write(&std::env::temp_dir(), cause))?;
    StandIn::place(model, &stand_ins, tensors);
    Ok(stand_ins.len())
}
