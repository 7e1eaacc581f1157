//! A reference, a model to compare with it, and inputs for both.

use std::path::Path;

use graphlathe_files::samples::{self, Batching};
use graphlathe_inspect::html::Page;
use graphlathe_inspect::sbs::SideBySide;
use graphlathe_ir::evaluate::Samples;
use graphlathe_ir::{Graph, Model};

use super::compare::{is_recording, load_reference, stricter};
use crate::{Error, Source};

/// What [`validate`](super::validate) and [`side_by_side`](super::side_by_side) take.
pub struct Pair {
    a: Model,
    b: Model,
    sources: [Option<Source>; 2],
    samples: Option<Box<dyn Samples>>,
}

impl Pair {
    /// Reads two models, of which `a` may be recorded values, and perhaps sample inputs.
    pub fn load(a: &Path, b: &Path, inputs: Option<&Path>) -> Result<Pair, Error> {
        let [a, b] =
            [load_reference(a)?, crate::load(b)?].map(|(model, source)| (model, Some(source)));
        Pair::new(
            a,
            b,
            inputs.map(|path| move |graph: &Graph, batching| read(path, graph, batching)),
        )
    }

    /// `inputs` is given the graph that samples must fit. Without it, a recording's own inputs serve.
    pub fn new(
        (a, of_a): (Model, Option<Source>),
        (b, of_b): (Model, Option<Source>),
        inputs: Option<impl FnOnce(&Graph, Batching) -> Result<Box<dyn Samples>, Error>>,
    ) -> Result<Pair, Error> {
        let graph = &stricter(&a, &b).graph;
        let is_recorded = is_recording(&a) && !graph.inputs().is_empty();
        let samples = match (inputs, &of_a) {
            (Some(inputs), _) => {
                Some(inputs(graph, if is_recorded { Batching::Whole } else { Batching::Short })?)
            }
            (None, Some(source)) if is_recorded => {
                Some(read(source.path(), graph, Batching::Whole)?)
            }
            _ => None,
        };
        Ok(Pair { a, b, sources: [of_a, of_b], samples })
    }

    /// The reference, and the other.
    pub fn models(&self) -> (&Model, &Model) {
        (&self.a, &self.b)
    }

    /// `None` if inputs are to be generated.
    pub fn samples(&self) -> Option<&dyn Samples> {
        self.samples.as_deref()
    }

    /// The files of both models.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.sources.iter().flatten().flat_map(Source::files)
    }

    /// One self-contained HTML page on a comparison of the two.
    pub fn page(&self, comparison: &SideBySide) -> String {
        let report = &comparison.report;
        let verdict = match (&report.culprit, report.outputs_agree) {
            (_, true) => "The outputs agree.".into(),
            (Some(culprit), _) => format!("The models part at {culprit}."),
            (None, _) => "Not every output could be compared.".into(),
        };
        let name = |index: usize, otherwise: &'static str| {
            let name = self.sources[index].as_ref().and_then(|source| source.path().file_name());
            name.map_or(otherwise.into(), |name| name.to_string_lossy())
        };
        let summary = report.summary().into_iter().filter(|(label, _)| *label != "culprit");
        let page = Page {
            title: format!("{} beside {}", name(0, "A"), name(1, "B")),
            verdict: (verdict, report.outputs_agree),
            summary: summary.map(|(label, text)| (label.into(), text)).collect(),
            models: [("A", &self.a), ("B", &self.b)],
            comparison: Some(comparison),
            precision: None,
            quantization: None,
        };
        page.to_string()
    }
}

fn read(path: &Path, graph: &Graph, batching: Batching) -> Result<Box<dyn Samples>, Error> {
    Ok(Box::new(samples::read(path, graph, batching)?))
}
