//! A whole run, from a model that has been read to the files that are written.

use std::fmt;
use std::path::{Path, PathBuf};

use graphlathe_inspect::html::Page;
use graphlathe_inspect::sbs::Criterion;
use graphlathe_ir::Model;
use graphlathe_passes::manager::{Pipeline, announce};
use graphlathe_passes::precision::{Plan, PrecisionOptions};

use crate::inspect::{SbsOptions, side_by_side};
use crate::{Compiler, Destination, Error, Report, ReportFile, Saved, Source};

/// What to do with a model. Each is the [`Compiler`] method of its name.
#[derive(Clone, Debug, Default)]
pub enum Task {
    /// Only what the settings ask for.
    #[default]
    Convert,
    /// Clean and fuse, and perhaps change the precision.
    Optimize(Option<PrecisionOptions>),
    /// Repeat the run that saved a plan.
    ApplyPlan(Plan),
    /// Run these passes.
    Transform(Pipeline),
}

/// A task, and the files that it is to write. They appear together, or none does.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// What to do.
    pub task: Task,
    /// For the model.
    pub output: Option<PathBuf>,
    /// Puts the weights in a file of their own even if the model is under 2 GiB.
    pub external_data: bool,
    /// For the precision plan.
    pub plan: Option<PathBuf>,
    /// For a self-contained HTML page on the run.
    pub page: Option<PathBuf>,
}

/// What a [`Job`] made.
#[derive(Debug, serde::Serialize)]
pub struct Outcome {
    /// The result.
    #[serde(skip)]
    pub model: Model,
    /// What was done to get it.
    #[serde(flatten)]
    pub report: Report,
    /// Its file, if it was to have one.
    pub output: Option<Saved>,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.report)?;
        self.output.iter().try_for_each(|saved| write!(f, "{saved}"))
    }
}

impl Compiler<'_> {
    /// Does a job. No file of `source` is overwritten, except by a model that is to take its place.
    pub fn perform(
        &mut self,
        job: Job,
        model: Model,
        source: Option<&Source>,
    ) -> Result<Outcome, Error> {
        let destination = job.output.as_ref().map(|path| {
            let destination = Destination::new(path)?.external_data(job.external_data);
            source.into_iter().try_fold(destination, Destination::sparing)
        });
        let destination = destination.transpose()?;
        let written: Vec<_> = destination.iter().flat_map(Destination::files).collect();
        let taken = || {
            source.into_iter().flat_map(Source::files).chain(written.iter().map(PathBuf::as_path))
        };
        let plan = job.plan.as_ref().map(|path| ReportFile::new(path, &[], taken())).transpose()?;
        let page = job
            .page
            .as_ref()
            .map(|path| {
                ReportFile::new(path, ReportFile::PAGES, taken().chain(job.plan.as_deref()))
            })
            .transpose()?;

        let original = (plan.is_some() || page.is_some()).then(|| model.clone());
        let (model, report) = match job.task {
            Task::Convert => self.convert(model),
            Task::Optimize(precision) => self.optimize(model, precision.as_ref()),
            Task::ApplyPlan(plan) => self.apply_plan(model, &plan),
            Task::Transform(pipeline) => self.transform(model, pipeline),
        }?;
        let mut staged = Vec::new();
        if let Some((file, plan)) = plan
            .zip(original.as_ref())
            .and_then(|(file, original)| Some((file, self.plan(original, &report)?)))
        {
            staged.push((file.stage(&file.json(&plan)?)?, file));
        }
        if let Some((file, original)) = page.zip(original.as_ref()) {
            announce(&mut self.hooks, "report", &model)?;
            let names = [source.map(Source::path), job.output.as_deref()]
                .into_iter()
                .flatten()
                .filter_map(Path::file_name);
            let title = names.map(|name| name.to_string_lossy()).collect::<Vec<_>>().join(" → ");
            staged.push((
                file.stage(self.page(title, (original, &model), &report).as_bytes())?,
                file,
            ));
        }
        announce(&mut self.hooks, "write", &model)?;
        let output = destination.map(|destination| destination.save(&model)).transpose()?;
        staged.into_iter().try_for_each(|(staged, file)| file.commit(staged))?;
        Ok(Outcome { model, report, output })
    }

    fn page(&self, title: String, models: (&Model, &Model), report: &Report) -> String {
        let tolerance = report.check.as_ref().and_then(|check| Some(check.worst()?.tolerance));
        let options =
            SbsOptions { criterion: tolerance.map(Criterion::Tolerance), ..SbsOptions::default() };
        let mut comparison = side_by_side(self.evaluator, models, self.samples, &options);
        let mut summary = report.lines();
        let culprit = comparison
            .as_ref()
            .ok()
            .filter(|run| !run.report.outputs_agree)
            .and_then(|run| run.report.culprit.as_ref());
        let verdict = match (&report.check, culprit) {
            (Some(check), _) => {
                (format!("The result passed its check: {}.", check.summary()), true)
            }
            (None, Some(culprit)) => {
                (format!("In the run for this page, the two part at {culprit}."), false)
            }
            (None, None) => ("The result passed the verifier.".into(), true),
        };
        match &mut comparison {
            Ok(comparison) if verdict.1 => comparison.report.culprit = None,
            Ok(_) => {}
            Err(error) => summary.push((
                "note".into(),
                format!(
                    "there are no plots, since the models could not be run side by side: {error}"
                ),
            )),
        }
        let page = Page {
            title: if title.is_empty() { "graphlathe report".into() } else { title },
            verdict,
            summary,
            models: [("before", models.0), ("after", models.1)],
            comparison: comparison.as_ref().ok(),
            precision: report.findings.precision.as_ref(),
        };
        page.to_string()
    }
}
