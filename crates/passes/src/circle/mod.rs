//! The target and the passes for Circle.

use crate::manager::PassInfo;

pub(crate) fn passes() -> Vec<PassInfo> {
    Vec::new()
}
