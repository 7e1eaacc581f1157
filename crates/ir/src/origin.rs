//! Where a node came from.

use std::fmt;

use itertools::Itertools;

use crate::Name;

/// The most source nodes that one origin lists, so that long chains of rewrites stay linear.
const MAX_SOURCES: usize = 32;

/// What a node was made from, for messages and for patterns that pick nodes by name.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
pub struct Origin {
    /// Labels of the nodes in the model as it was read.
    pub sources: Vec<Name>,
    /// The names of their operators.
    pub ops: Vec<Name>,
    /// The rule that made the node; `None` if it was read as it is.
    pub rule: Option<Name>,
    /// A line of the program that was exported, such as `model.py:41`.
    pub line: Option<Name>,
}

impl Origin {
    /// The origin of what `rule` made from nodes with the origins `parts`.
    pub fn merge(rule: &str, parts: impl IntoIterator<Item = Origin>) -> Origin {
        let mut merged = Origin { rule: Some(rule.into()), ..Origin::default() };
        for part in parts {
            for source in part.sources {
                if merged.sources.len() < MAX_SOURCES && !merged.sources.contains(&source) {
                    merged.sources.push(source);
                }
            }
            merged.ops = merged.ops.into_iter().chain(part.ops).unique().collect();
            merged.line = merged.line.or(part.line);
        }
        merged
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sources = self.sources.iter().map(|source| source.escape_debug()).join(", ");
        let rule = self.rule.iter().map(|rule| format!("made by {rule} from {sources}"));
        let line = self.line.iter().map(|line| format!("at {}", line.escape_debug()));
        write!(f, "{}", rule.chain(line).format(", "))
    }
}
