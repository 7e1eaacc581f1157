//! Looking into models: errors, statistics, pictures, and where two of them diverge.

mod check;
mod compare;
mod pair;
mod quantized;
mod replay;
mod stand_ins;

pub use check::{CheckReport, check, check_for, stats, with_types};
pub use compare::{SbsOptions, load_reference, side_by_side, stricter, validate};
pub use graphlathe_inspect::lighten::{Lightened, lighten};
pub use graphlathe_inspect::{
    ByteCount, Category, CutError, Error, Evidence, LightenError, Pattern, SideBySideError,
    TableError, diff, drawing, extract, find, interface, picture, printable, sbs, stats, table,
};
pub use pair::Pair;
pub use replay::{CaseFiles, CaseFolder, NoCases};
pub use stand_ins::unlighten;
