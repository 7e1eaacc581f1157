//! Writes a lowered model as ModECI MDF.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use graphlathe_backend_mdf::{Annotation, Document, Syntax, passes as mdf};
use graphlathe_files::{StagedFile, extension};
use graphlathe_inspect::Category;
use graphlathe_ir::{Graph, Model, NodeId};
use itertools::Itertools;

use super::{Staged, Staging};
use crate::error::Cause;

/// How many items a note lists.
const MAX_LISTED: usize = 5;

pub(crate) fn stage(model: &Model, staging: &mut Staging<'_>) -> Result<Staged, Cause> {
    let mut notes = Vec::new();
    let graph = &model.graph;
    let annotate = |node: NodeId| {
        let category = Category::of(&graph[node].op);
        Annotation {
            category: category.name(),
            colour: category.colour(),
            unrunnable: mdf::obstacle(graph, node),
        }
    };
    let usual_path = npz_path(staging.path());
    let mut document = Document::new(model, &file_name(&usual_path), &annotate)?;

    let mut weights = None;
    if document.has_weights() {
        let write = |file: &mut StagedFile| file.fill(|out| document.write_weights(out));
        let file = staging.weights_file(&usual_path, write)?;
        let name = file_name(file.target());
        document.set_weights_file(&name);
        notes.push(format!("give the engine the arrays of {name} in its initializer"));
        weights = Some(file);
    }
    let syntax = if extension(staging.path()) == "json" { Syntax::Json } else { Syntax::Yaml };
    let text = staging.model_file(|file| file.fill(|out| document.write(syntax, out)))?;
    let staged = match weights {
        Some(weights) => {
            let bytes = weights.byte_len()? + text.byte_len()?;
            Staged::pair(bytes, || StagedFile::commit_together(vec![weights, text]))
        }
        None => Staged::single(text)?,
    };

    if !document.renamed.is_empty() {
        let pairs = document.renamed.iter().map(|(name, id)| format!("{name:?} is {id}"));
        notes.push(format!("ids must be Python identifiers, so {}", listed(pairs.collect())));
    }
    notes.extend(engine_limits(graph));
    Ok(Staged { notes, ..staged })
}

pub(crate) fn npz_path(model: &Path) -> PathBuf {
    model.with_extension("npz")
}

fn file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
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
