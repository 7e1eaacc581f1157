//! How a user names nodes and values.

use std::fmt;
use std::str::FromStr;

use graphlathe_ir::{Graph, NodeId, ValueId};
use itertools::Itertools;
use regex::Regex;

/// The exact name of a value or a node; failing that, an operator; failing that, a regular
/// expression that is found anywhere in a name.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    /// A name need not be a valid expression.
    regex: Option<Regex>,
}

/// What a [`Pattern`] names.
#[derive(Default)]
pub(crate) struct Found {
    pub nodes: Vec<NodeId>,
    pub values: Vec<ValueId>,
}

impl Pattern {
    /// Any text is a pattern.
    pub fn new(text: &str) -> Pattern {
        Pattern { text: text.into(), regex: Regex::new(text).ok() }
    }

    pub(crate) fn find(&self, graph: &Graph) -> Found {
        let nodes = graph.walk();
        let named = |is_wanted: &dyn Fn(&str) -> bool| Found {
            nodes: nodes
                .iter()
                .copied()
                .filter(|&node| !graph[node].name.is_empty() && is_wanted(&graph[node].name))
                .collect(),
            values: graph.values().filter(|&value| is_wanted(&graph[value].name)).collect(),
        };
        let exact = || named(&|name| name == self.text);
        let by_operator = || {
            let is_wanted = |node: &NodeId| {
                graph[*node].op.name() == self.text || graph[*node].op.to_string() == self.text
            };
            Found { nodes: nodes.iter().copied().filter(is_wanted).collect(), values: Vec::new() }
        };
        let by_regex = || {
            self.regex.as_ref().map(|regex| named(&|name| regex.is_match(name))).unwrap_or_default()
        };
        let readings: [&dyn Fn() -> Found; 3] = [&exact, &by_operator, &by_regex];
        let mut readings = readings.into_iter().map(|reading| reading());
        readings
            .find(|found| !found.nodes.is_empty() || !found.values.is_empty())
            .unwrap_or_default()
    }

    /// The values that it names, and the results of the nodes that it names.
    pub(crate) fn results(&self, graph: &Graph) -> Vec<ValueId> {
        let Found { nodes, values } = self.find(graph);
        values
            .into_iter()
            .chain(nodes.into_iter().flat_map(|node| graph[node].results()))
            .unique()
            .collect()
    }
}

impl FromStr for Pattern {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Pattern, Self::Err> {
        Ok(Pattern::new(text))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let caveat =
            if self.regex.is_some() { "" } else { " (which is not a valid regular expression)" };
        write!(f, "{:?}{caveat}", self.text)
    }
}
