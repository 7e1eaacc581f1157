//! A whole run, from a model that has been read to the files that are written.

use std::fmt;
use std::path::{Path, PathBuf};

use graphlathe_files::StagedFile;
use graphlathe_files::cleanup::Uninterrupted;
use graphlathe_inspect::html::Page;
use graphlathe_inspect::sbs::Criterion;
use graphlathe_ir::Model;
use graphlathe_precision::{Plan, PrecisionOptions};
use graphlathe_rewrite::manager::{Pipeline, announce};

use crate::inspect::{SbsOptions, side_by_side};
use crate::source::{check_unchanged, input_files};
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
    /// What else the run reads, such as samples or a plan. No output may overwrite one of these.
    pub inputs: Vec<PathBuf>,
}

/// What a [`Job`] made.
#[derive(Debug, serde::Serialize)]
pub struct Outcome {
    /// The result.
    #[serde(skip)]
    pub model: Model,
    /// The files that the result's weights are views of: the input's, or its own after a job in place.
    #[serde(skip)]
    pub source: Option<Source>,
    /// What was done to get it.
    #[serde(flatten)]
    pub report: Report,
    /// Its file, if it was to have one.
    pub output: Option<Saved>,
}

impl Outcome {
    fn save(&mut self, destination: &Destination, reports: StagedReports) -> Result<(), Error> {
        let pending = destination.stage(&self.model)?;
        if destination.is_in_place() {
            // Windows cannot replace a mapped file, and elsewhere its space would stay in use.
            self.model = Model::default();
        }
        let together = Uninterrupted::begin();
        let (saved, _lock) = pending.commit()?;
        commit_reports(reports)?;
        drop(together);
        if destination.is_in_place() {
            let (model, source) = crate::load(&saved.path)?;
            self.model = model;
            self.source = Some(source);
        }
        self.output = Some(saved);
        Ok(())
    }
}

type StagedReports = Vec<(StagedFile, ReportFile)>;

fn commit_reports(reports: StagedReports) -> Result<(), Error> {
    let _together = Uninterrupted::begin();
    reports.into_iter().try_for_each(|(staged, file)| file.commit(staged))
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.report)?;
        self.output.iter().try_for_each(|saved| write!(f, "{saved}"))
    }
}

/// The checked paths of a job's files.
struct Outputs {
    model: Option<Destination>,
    plan: Option<ReportFile>,
    page: Option<ReportFile>,
}

impl Outputs {
    /// Fails if one of them is an input, or if two are the same file.
    fn of(job: &Job, source: Option<&Source>) -> Result<Outputs, Error> {
        let inputs = job.inputs.iter().map(PathBuf::as_path);
        let mut model = None;
        if let Some(path) = &job.output {
            let destination = Destination::new(path)?.external_data(job.external_data);
            let destination = source.into_iter().try_fold(destination, Destination::sparing)?;
            let reports = job.plan.iter().chain(&job.page).map(PathBuf::as_path);
            model = Some(destination.sparing_files(inputs.clone().chain(reports))?);
        }
        let written: Vec<_> = model.iter().flat_map(Destination::files).collect();
        let mut taken: Vec<&Path> = source.into_iter().flat_map(Source::files).collect();
        taken.extend(inputs.chain(written.iter().map(PathBuf::as_path)));
        let plan = job.plan.as_ref().map(|path| ReportFile::new(path, &[], taken.clone()));
        taken.extend(job.plan.as_deref());
        let page = job.page.as_ref().map(|path| ReportFile::new(path, ReportFile::PAGES, taken));
        Ok(Outputs { model, plan: plan.transpose()?, page: page.transpose()? })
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
        let Outputs { model: destination, plan, page } = Outputs::of(&job, source)?;
        let inputs = input_files(job.inputs.iter().map(PathBuf::as_path));
        let check_inputs = || {
            source.into_iter().try_for_each(Source::check_unchanged)?;
            check_unchanged(&inputs)
        };
        check_inputs()?;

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
        drop(original);
        check_inputs()?;

        let mut outcome = Outcome { model, source: source.cloned(), report, output: None };
        match &destination {
            Some(destination) => outcome.save(destination, staged)?,
            None => commit_reports(staged)?,
        }
        Ok(outcome)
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
            precision: report.precision.as_ref(),
        };
        page.to_string()
    }
}
