//! Precision plans in JSON files.

use std::path::Path;

use graphlathe_files::Mapping;
use graphlathe_precision::Plan;

use crate::Error;
use crate::error::Cause;

/// Reads a plan of any version up to the current one.
pub fn load_plan(path: impl AsRef<Path>) -> Result<Plan, Error> {
    #[derive(serde::Deserialize)]
    struct Header {
        plan_version: u32,
    }
    let read = || -> Result<Plan, Cause> {
        let mapping = Mapping::open(path.as_ref())?;
        let text = mapping.text()?;
        match serde_json::from_str::<Header>(text)?.plan_version {
            1..=Plan::VERSION => Ok(serde_json::from_str(text)?),
            version => Err(format!(
                "it is a plan of version {version}, and the newest known is {}",
                Plan::VERSION
            )
            .into()),
        }
    };
    read().map_err(|cause| Error::read(path.as_ref(), cause))
}
