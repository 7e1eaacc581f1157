//! One self-contained page about two models. It has no script, and loads nothing.

mod curve;

mod plot;
mod quantization;
mod tables;

use std::fmt::{self, Write};

use graphlathe_ir::{Graph, Model, Name, NodeId};
use graphlathe_precision::{Decision, PrecisionReport};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde_json::Value;

use crate::drawing::{self, Colouring};
use crate::interface::Interface;
use crate::sbs::{SideBySide, Status};
use crate::table::Table;
use crate::text::{ByteCount, markup};
pub use quantization::Quantization;
use tables::table;

/// What keeps the page of a huge model small enough for a browser.
const MOST_PICTURES: usize = 300;

/// What a page shows.
pub struct Page<'a> {
    /// The heading.
    pub title: String,
    /// The conclusion, and whether it is good.
    pub verdict: (String, bool),
    /// Labels and sentences for below it.
    pub summary: Vec<(String, String)>,
    /// The two models, each with a word for it.
    pub models: [(&'a str, &'a Model); 2],
    /// Their values, if they could be run.
    pub comparison: Option<&'a SideBySide>,
    /// Why each node of the second model has its precision.
    pub precision: Option<&'a PrecisionReport>,
    /// How the second model was quantized.
    pub quantization: Option<Quantization<'a>>,
}

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let title = markup(&self.title);
        let out = &mut String::new();
        writeln!(
            out,
            "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title><style>\n{}</style></head><body>\n<h1>{title}</h1>",
            include_str!("style.css")
        )?;
        let class = if self.verdict.1 { "verdict" } else { "verdict bad" };
        writeln!(out, "<p class=\"{class}\">{}</p>\n<dl>", markup(&self.verdict.0))?;
        for (label, text) in &self.summary {
            writeln!(out, "<dt>{}</dt><dd>{}</dd>", markup(label), markup(text))?;
        }
        writeln!(out, "</dl>")?;
        if let Some(quantization) = &self.quantization {
            quantization.write(out)?;
        }
        if let Some(comparison) = self.comparison {
            // That plot is about the limit of fp16.
            if self.quantization.is_none() || self.precision.is_some() {
                writeln!(out, "<h2>Largest magnitude of each value</h2>")?;
                plot::ranges(out, &comparison.report)?;
            }
            writeln!(out, "<h2>Relative error of each value</h2>")?;
            plot::errors(out, &comparison.report)?;
            if let Some(node) = comparison.culprit
                && let Some(culprit) = &comparison.report.culprit
            {
                writeln!(out, "<h2>Culprit</h2><p>{}</p>", markup(&culprit.to_string()))?;
                picture(out, &comparison.b.graph, node)?;
            }
        }
        self.kept_in_fp32(out)?;
        self.before_and_after(out)?;
        if let Some(SideBySide { report, .. }) = self.comparison {
            writeln!(out, "<h2>Values</h2>")?;
            table(out, &report.table(), &|row| {
                !matches!(report.values[row].status, Status::Ok | Status::Inherited)
            })?;
        }
        writeln!(f, "{out}</body></html>")
    }
}

impl Page<'_> {
    fn before_and_after(&self, out: &mut String) -> fmt::Result {
        let words = self.models.map(|(word, _)| word);
        let sides = |heading: &str, rows: Vec<(String, [Value; 2])>| {
            let mut table = Table::named(heading);
            for (label, cells) in rows {
                table.push(
                    std::iter::once((heading.into(), label.into()))
                        .chain(words.map(String::from).into_iter().zip(cells)),
                );
            }
            table
        };
        let interfaces = self.models.map(|(_, model)| Interface::of(model));
        let fact = |label: &str, of: &dyn Fn(&Interface) -> String| {
            (label.to_string(), interfaces.each_ref().map(|side| of(side).into()))
        };
        let mut facts = vec![
            fact("nodes", &|side| side.size.nodes.to_string()),
            fact("weights", &|side| ByteCount(side.size.constant_bytes as u64).to_string()),
            fact("opsets", &Interface::opset_list),
        ];
        for entry in interfaces[1].inputs.iter().chain(&interfaces[1].outputs) {
            let same = |side: &Interface| {
                side.inputs
                    .iter()
                    .chain(&side.outputs)
                    .find(|own| own.name == entry.name)
                    .map(|own| own.ty.clone())
            };
            facts.push(fact(&entry.name, &|side| same(side).unwrap_or_default()));
        }
        let counts = self.models.map(|(_, model)| {
            model.graph.walk().into_iter().counts_by(|node| model.graph[node].op.to_string())
        });
        let of = |op: &String| counts.each_ref().map(|side| side.get(op).copied().unwrap_or(0));
        let operators = counts
            .iter()
            .flat_map(|side| side.keys())
            .sorted()
            .dedup()
            .sorted_by_key(|op| std::cmp::Reverse(of(op).into_iter().max()));
        writeln!(
            out,
            "<h2>{} and {}</h2><div class=\"columns\">",
            markup(&capitalized(words[0])),
            markup(words[1])
        )?;
        table(out, &sides("model", facts), &|_| false)?;
        table(
            out,
            &sides("operator", operators.map(|op| (op.clone(), of(op).map(Value::from))).collect()),
            &|_| false,
        )?;
        writeln!(out, "</div>")
    }

    fn kept_in_fp32(&self, out: &mut String) -> fmt::Result {
        let Some(report) = self.precision else { return Ok(()) };
        let graph = &self.models[1].1.graph;
        // Later passes may have decomposed or fused a node, and then its origin leads to it.
        let mut nodes = FxHashMap::<Name, NodeId>::default();
        let all = graph.walk();
        for &node in &all {
            nodes.extend(graph.origin(node).sources.into_iter().map(|source| (source, node)));
        }
        nodes.extend(all.iter().map(|&node| (graph.label(node).clone(), node)));
        let wide = report
            .decisions
            .iter()
            .filter(|decision| !decision.low)
            .into_group_map_by(|decision| decision.reason);
        let count: usize = wide.values().map(Vec::len).sum();
        writeln!(
            out,
            "<h2>Kept in fp32</h2><p>{count} of {} float nodes.</p>",
            report.decisions.len()
        )?;
        let pictures_per_reason =
            if count <= MOST_PICTURES { count } else { MOST_PICTURES.div_ceil(wide.len()) };
        for (group, (reason, decisions)) in wide
            .iter()
            .sorted_by_key(|(reason, decisions)| (std::cmp::Reverse(decisions.len()), **reason))
            .enumerate()
        {
            writeln!(
                out,
                "<h3>{} ({})</h3>",
                markup(&capitalized(reason.phrase())),
                decisions.len()
            )?;
            for (index, Decision { node, op, why, .. }) in decisions.iter().enumerate() {
                let open = if (group, index) == (0, 0) { " open" } else { "" };
                writeln!(
                    out,
                    "<details{open}><summary><b>{}</b> <code>{}</code>: {}</summary>",
                    markup(op),
                    markup(node),
                    markup(why)
                )?;
                let own = nodes.get(node).or_else(|| nodes.get(node.rsplit_once('#')?.0));
                match own {
                    Some(&node) if index < pictures_per_reason => picture(out, graph, node)?,
                    Some(_) => writeln!(out, "<p>It is not drawn, to keep the page small.</p>")?,
                    None => writeln!(out, "<p>A later pass removed it.</p>")?,
                }
                writeln!(out, "</details>")?;
            }
        }
        Ok(())
    }
}

fn capitalized(text: &str) -> String {
    text.chars().take(1).flat_map(char::to_uppercase).chain(text.chars().skip(1)).collect()
}

fn picture(out: &mut String, graph: &Graph, node: NodeId) -> fmt::Result {
    writeln!(
        out,
        "<div class=\"picture\">{}</div>",
        drawing::around(graph, Colouring::Precision, &[node], 2).svg()
    )
}
