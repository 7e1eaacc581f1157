//! Legalizes a model for ModECI MDF, and writes it.

use std::path::Path;

use graphlathe_backend_mdf::{Annotation, Document, OPSET, Syntax};
use graphlathe_inspect::Category;
use graphlathe_ir::{Graph, Model, NodeId};
use graphlathe_passes::manager::{PassManager, Registry};
use graphlathe_passes::{Context, mdf};
use itertools::Itertools;

use super::{Written, fill};
use crate::Destination;
use crate::files::Cause;
use crate::pipelines::CLEAN;

/// How many items a note lists.
const MAX_LISTED: usize = 5;

pub(crate) fn save(model: &Model, destination: &Destination) -> Result<Written, Cause> {
    let (model, mut notes) = legalized(model.clone())?;
    let graph = &model.graph;
    let annotate = |node: NodeId| {
        let category = Category::of(&graph[node].op);
        Annotation {
            category: category.name(),
            colour: category.colour(),
            unrunnable: mdf::obstacle(graph, node),
        }
    };
    let (path, weights_path) = (destination.path(), destination.path().with_extension("npz"));
    let weights_name = weights_path.file_name().unwrap_or_default().to_string_lossy();
    let document = Document::new(&model, &weights_name, &annotate)?;

    let is_json = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"));
    let syntax = if is_json { Syntax::Json } else { Syntax::Yaml };
    let mut text = destination.stage(path)?;
    let mut bytes = fill(&mut text, |out| document.write(syntax, out))?;
    if document.has_weights() {
        let mut weights = destination.stage(&weights_path)?;
        bytes += fill(&mut weights, |out| document.write_weights(out))?;
        weights.commit()?;
        notes.push(format!("give the engine the arrays of {weights_name} in its initializer"));
    }
    text.commit()?;

    if !document.renamed.is_empty() {
        let pairs = document.renamed.iter().map(|(name, id)| format!("{name:?} is {id}"));
        notes.push(format!("ids must be Python identifiers, so {}", listed(pairs.collect())));
    }
    notes.extend(engine_limits(graph));
    Ok(Written { bytes, external_data: document.has_weights(), notes })
}

pub(crate) fn is_named(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".mdf.json", ".mdf.yaml", ".mdf.yml"].iter().any(|ending| name.ends_with(ending))
}

fn legalized(mut model: Model) -> Result<(Model, Vec<String>), Cause> {
    let mut context = Context::new(mdf::target(&model, OPSET));
    // The opset is not the user's to choose.
    context.skip.push("suggest-opset".into());
    let pipeline = format!("{CLEAN},{}", mdf::PIPELINE).parse()?;
    PassManager::new(&Registry::default()).run(&pipeline, &mut model, &mut context)?;
    Ok((model, context.findings.notes))
}

/// A sentence for each reason why the engine cannot run nodes, and for each caveat.
fn engine_limits(graph: &Graph) -> Vec<String> {
    let blocked = |node| Some((mdf::obstacle(graph, node)?, graph.describe(node)));
    let by_reason = graph.walk().into_iter().filter_map(blocked).into_group_map();
    let sentence = |(reason, nodes)| format!("MDF's engine cannot run {}: {reason}", listed(nodes));
    let caveats = mdf::caveats(graph).into_iter().map(|phrase| format!("MDF's engine {phrase}"));
    by_reason.into_iter().map(sentence).sorted().chain(caveats).collect()
}

fn listed(items: Vec<String>) -> String {
    match items.split_at_checked(MAX_LISTED) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}
