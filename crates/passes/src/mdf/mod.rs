//! The target and the passes for ModECI MDF.

use crate::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    Vec::new()
}
