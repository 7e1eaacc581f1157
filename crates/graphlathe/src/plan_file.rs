//! Precision plans in JSON files.

use std::io::{BufWriter, Write};
use std::path::Path;

use graphlathe_files::StagedFile;
use graphlathe_passes::precision::Plan;

use crate::Error;
use crate::files::Cause;

pub fn load_plan(path: impl AsRef<Path>) -> Result<Plan, Error> {
    #[derive(serde::Deserialize)]
    struct Header {
        plan_version: u32,
    }
    let read = || -> Result<Plan, Cause> {
        let text = std::fs::read_to_string(&path)?;
        let text = text.trim_start_matches('\u{feff}');
        match serde_json::from_str::<Header>(text)?.plan_version {
            1..=Plan::VERSION => Ok(serde_json::from_str(text)?),
            version => Err(format!(
                "it is a plan of version {version}, and the newest known is {}",
                Plan::VERSION
            )
            .into()),
        }
    };
    read().map_err(|cause| Error::Read { path: path.as_ref().into(), cause })
}

/// A plan that has been written, but that only appears under its name on [`StagedPlan::commit`].
pub struct StagedPlan<'a>(StagedFile, &'a Path);

pub fn stage_plan<'a>(plan: &Plan, path: &'a Path) -> Result<StagedPlan<'a>, Error> {
    let write = || -> Result<StagedFile, Cause> {
        let mut staged = StagedFile::new(path, false)?;
        let mut writer = BufWriter::new(staged.file());
        serde_json::to_writer_pretty(&mut writer, plan)?;
        writeln!(writer).and_then(|()| writer.flush())?;
        drop(writer);
        Ok(staged)
    };
    write()
        .map(|staged| StagedPlan(staged, path))
        .map_err(|cause| Error::Write { path: path.into(), cause })
}

impl StagedPlan<'_> {
    pub fn commit(self) -> Result<(), Error> {
        self.0.commit().map_err(|error| Error::Write { path: self.1.into(), cause: error.into() })
    }
}
