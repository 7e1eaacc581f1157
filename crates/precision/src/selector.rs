//! The ways in which a user picks nodes and decides their precision.

use std::fmt;
use std::str::FromStr;

use graphlathe_ir::infer::infer_node;
use graphlathe_ir::{DType, Graph, NodeId, Operator, Type, ValueId};
use graphlathe_rewrite::{Context, Error};
use regex::Regex;

use super::options::PrecisionOptions;
use super::ranges::Ranges;

/// Picks nodes by operator type, or by a regular expression for the start of their names. A fused
/// node answers to the names and types of the nodes that it was made from.
#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
    /// `None` for the type of a standard operator.
    pattern: Option<Regex>,
}

/// The precisions that a custom operator takes: `Operator:fp16`, or `Operator:[fp16,fp32]:[fp16]` for each input and output.
#[derive(Clone, Debug)]
pub struct CustomPrecision {
    text: String,
    op: String,
    /// Whether each input and each output is low. One entry stands for all.
    sides: [Vec<bool>; 2],
}

/// A caller's own say in which nodes are converted.
pub trait PrecisionRule: Send + Sync {
    /// `None` leaves the node to the other rules.
    fn decide(&self, node: &NodeFacts<'_>) -> Option<Verdict>;
}

/// A decision, with the reason that the report shows.
pub enum Verdict {
    /// The node stays fp32.
    KeepFp32(String),
    /// The node is converted, if its operator has the low type.
    Convert(String),
}

/// A node in canonical form, and what calibration found.
pub struct NodeFacts<'a> {
    /// The graph that is about to be converted.
    pub graph: &'a Graph,
    /// The node to decide on.
    pub node: NodeId,
    pub(super) ranges: &'a Ranges,
}

impl NodeFacts<'_> {
    /// The largest magnitude of an f32 value on the samples, or a bound on it; infinite if unknown.
    pub fn peak(&self, value: ValueId) -> f32 {
        self.ranges.peak(value)
    }
}

impl<F: Fn(&NodeFacts<'_>) -> Option<Verdict> + Send + Sync> PrecisionRule for F {
    fn decide(&self, node: &NodeFacts<'_>) -> Option<Verdict> {
        self(node)
    }
}

/// A misspelt name must not pass for a node that was kept.
pub(super) fn check_all_match(
    graph: &Graph,
    options: &PrecisionOptions,
    context: &mut Context<'_>,
) -> Result<(), Error> {
    let idle = |selector: &&Selector| {
        selector.pattern.is_some()
            && !graph.walk().iter().any(|&node| selector.matches(graph, node))
    };
    let selectors = options.keep.iter().chain(&options.force).filter(idle).map(|selector| {
        format!("{:?} is no operator type, and no node's name starts with it", selector.text)
    });
    let absent =
        |given: &&CustomPrecision| !graph.walk().iter().any(|&node| given.is_for(&graph[node].op));
    let operators = options
        .custom
        .iter()
        .filter(absent)
        .map(|given| format!("the model has no custom operator {:?}", given.op));
    for message in selectors.chain(operators) {
        if !options.lenient {
            return Err(Error::Refused(message));
        }
        context.note(message);
    }
    Ok(())
}

/// A custom result that is said to be low needs a type, or no Cast would follow it.
pub(super) fn type_custom_results(graph: &mut Graph, options: &PrecisionOptions) {
    if options.custom.is_empty() {
        return;
    }
    for node in graph.walk() {
        let untyped = |value: &ValueId| graph[*value].ty.leaf_dtype().is_none();
        let results = graph[node].outputs().iter().enumerate();
        let results: Vec<_> =
            results.filter_map(|(index, value)| Some((index, value.filter(untyped)?))).collect();
        match options.custom.iter().find(|given| given.is_for(&graph[node].op)) {
            Some(given) => {
                for (_, value) in
                    results.into_iter().filter(|&(index, _)| given.is_low(true, index))
                {
                    graph[value].ty = Type::of(Some(DType::F32), None);
                }
            }
            // An error shows when the result is verified.
            None if !results.is_empty() => drop(infer_node(graph, node)),
            None => {}
        }
    }
}

impl Selector {
    pub(super) fn matches(&self, graph: &Graph, node: NodeId) -> bool {
        let sources = graph[node].origin.iter().flat_map(|origin| &origin.sources);
        let mut names = std::iter::once(graph.label(node)).chain(sources);
        let mut ops = graph[node].origin.iter().flat_map(|origin| &origin.ops);
        graph[node].op.name() == self.text
            || ops.any(|op| *op == self.text)
            || (self.pattern.is_some() && names.any(|name| self.matches_name(name)))
    }

    pub(super) fn matches_name(&self, name: &str) -> bool {
        name == self.text || self.pattern.as_ref().is_some_and(|pattern| pattern.is_match(name))
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Selector, String> {
        let pattern = Operator::resolve("", text, i64::MAX)
            .schema()
            .is_none()
            .then(|| Regex::new(&format!("^(?:{text})")));
        let invalid = |error: regex::Error| {
            let cause = error.to_string();
            format!(
                "{text:?} is no regular expression: {}",
                cause.rsplit("error: ").next().unwrap_or_default()
            )
        };
        Ok(Selector { text: text.into(), pattern: pattern.transpose().map_err(invalid)? })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl CustomPrecision {
    pub(super) fn is_for(&self, op: &Operator) -> bool {
        op.schema().is_none() && op.name() == self.op
    }

    pub(super) fn is_low(&self, is_output: bool, index: usize) -> bool {
        match self.sides[usize::from(is_output)].as_slice() {
            [all] => *all,
            each => each.get(index) == Some(&true),
        }
    }
}

impl FromStr for CustomPrecision {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<CustomPrecision, &'static str> {
        let side = |list: &str| {
            let low = |word: &str| {
                ["fp32", "int8", "fp16", "bf16"]
                    .iter()
                    .position(|known| *known == word.trim())
                    .map(|index| index >= 2)
            };
            list.trim_matches(['[', ']']).split(',').map(low).collect::<Option<Vec<bool>>>()
        };
        let parsed = match *text.split(':').collect::<Vec<_>>() {
            [op, all] => side(all).map(|all| (op, [all.clone(), all])),
            [op, inputs, outputs] => {
                side(inputs).zip(side(outputs)).map(|sides| (op, sides.into()))
            }
            _ => None,
        };
        let (op, sides) =
            parsed.ok_or("expected OP:fp16, or OP:[fp16,fp32]:[fp16] for each input and output")?;
        Ok(CustomPrecision { text: text.into(), op: op.into(), sides })
    }
}

impl fmt::Display for CustomPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
