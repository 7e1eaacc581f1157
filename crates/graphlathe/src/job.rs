//! A whole run, from a model that has been read to the files that are written.

use std::fmt;
use std::path::{Path, PathBuf};

use graphlathe_files::StagedFile;
use graphlathe_files::cleanup::Uninterrupted;
use graphlathe_ir::Model;
use graphlathe_precision::{LowPrecision, Plan, PrecisionError, PrecisionOptions};
use graphlathe_rewrite::manager::{Pipeline, announce};

use crate::compiler::Lowered;
use crate::destination::Pending;
use crate::source::{check_unchanged, input_files};
use crate::{Compiler, Destination, Error, Format, Report, ReportFile, Saved, Source, page};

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

/// A task, and the files that it is to write. They appear together, or none does. Only if
/// the result misses its check are the plan and the page written without it.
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
    fn commit(&mut self, pending: Pending<'_>, reports: StagedReports) -> Result<(), Error> {
        let is_in_place = pending.is_in_place();
        if is_in_place {
            // Windows cannot replace a mapped file, and elsewhere its space would stay in use.
            self.model = Model::default();
        }
        let together = Uninterrupted::begin();
        let (saved, _lock) = pending.commit()?;
        commit_reports(reports)?;
        drop(together);
        if is_in_place {
            let (model, source) = crate::load(&saved.path)?;
            self.model = model;
            self.source = Some(source);
        }
        self.output = Some(saved);
        Ok(())
    }
}

/// The files on a run that are asked for, with what they need besides the result.
struct ReportFiles {
    original: Model,
    plan: Option<ReportFile>,
    page: Option<ReportFile>,
    title: String,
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

/// Fails before the search, which may take minutes, if the format could not hold its result.
fn check_precision_fits(task: &Task, destination: Option<&Destination>) -> Result<(), Error> {
    let Task::Optimize(Some(PrecisionOptions { precision, .. })) = *task else { return Ok(()) };
    let is_circle = destination.is_some_and(|file| file.format() == Format::Circle);
    if is_circle && matches!(precision, LowPrecision::Fp8 | LowPrecision::Int4) {
        return Err(PrecisionError::NotOnTarget { precision }.into());
    }
    Ok(())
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
        check_precision_fits(&job.task, destination.as_ref())?;
        let inputs = input_files(job.inputs.iter().map(PathBuf::as_path));
        let check_inputs = || {
            source.into_iter().try_for_each(Source::check_unchanged)?;
            check_unchanged(&inputs)
        };
        check_inputs()?;

        let needs_original = plan.is_some() || page.is_some();
        let original = if needs_original { Some(model.clone()) } else { None };
        let title = page::title(source.map(Source::path), job.output.as_deref());
        let files = original.map(|original| ReportFiles { original, plan, page, title });
        let (model, mut report) = match self.run_task(job.task, model) {
            Ok(result) => result,
            Err(error) => {
                // The plan and the page are what the user needs to find the cause.
                if let Error::Miss { rejected: Some(rejected), .. } = &error {
                    commit_reports(self.stage_reports(files, &rejected.0, &rejected.1)?)?;
                }
                return Err(error);
            }
        };
        let mut lowered = None;
        if let Some(destination) = &destination {
            lowered = Some(self.lower_result(&model, &report, destination)?);
        }
        let reports = self.stage_reports(files, &model, &report)?;
        announce(&mut self.hooks, "write", &model)?;
        check_inputs()?;

        let mut pending = None;
        if let (Some(destination), Some(lowered)) = (&destination, lowered) {
            pending = Some(destination.stage(&lowered)?);
            if let Some(lowering) = lowered.report {
                report.add_lowering(lowered.format, lowering);
            }
        }
        let mut outcome = Outcome { model, source: source.cloned(), report, output: None };
        match pending {
            Some(pending) => outcome.commit(pending, reports)?,
            None => commit_reports(reports)?,
        }
        Ok(outcome)
    }

    fn stage_reports(
        &mut self,
        files: Option<ReportFiles>,
        result: &Model,
        report: &Report,
    ) -> Result<StagedReports, Error> {
        let mut reports = StagedReports::new();
        let Some(ReportFiles { original, plan, page, title }) = files else { return Ok(reports) };
        if let Some(file) = plan
            && let Some(plan) = self.plan(&original, report)
        {
            reports.push((file.stage(&file.json(&plan)?)?, file));
        }
        if let Some(file) = page {
            announce(&mut self.hooks, "report", result)?;
            let html = page::of_run(self, title, [&original, result], report);
            reports.push((file.stage(html.as_bytes())?, file));
        }
        Ok(reports)
    }

    fn run_task(&mut self, task: Task, model: Model) -> Result<(Model, Report), Error> {
        match task {
            Task::Convert => self.convert(model),
            Task::Optimize(precision) => self.optimize(model, precision.as_ref()),
            Task::ApplyPlan(plan) => self.apply_plan(model, &plan),
            Task::Transform(pipeline) => self.transform(model, pipeline),
        }
    }

    /// The task and the back end count against one limit on rewrites.
    fn lower_result<'m>(
        &mut self,
        result: &'m Model,
        report: &Report,
        destination: &Destination,
    ) -> Result<Lowered<'m>, Error> {
        let limit = std::mem::replace(&mut self.settings.stop_after, report.rewrites_left);
        let lowered = destination.lower(self, result);
        self.settings.stop_after = limit;
        lowered
    }
}
