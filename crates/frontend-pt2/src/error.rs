//! Why an archive cannot be read.

use std::fmt;

use graphlathe_ir::printable;

use itertools::Itertools;

/// The most source lines that a message shows for one operator.
const MAX_LINES: usize = 3;

/// Why an archive cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file cannot be opened or mapped.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The file is something else, or is cut short.
    #[error("it is not a torch.export archive: {0}")]
    NotAnArchive(String),
    /// The archive contradicts itself.
    #[error("the archive is damaged: {0}")]
    Damaged(String),
    /// The archive is sound, but holds something that is not read.
    #[error("{0}")]
    Refused(String),
    /// Every node that cannot be translated, in the program's order.
    #[error("{}", List(.0))]
    Unsupported(Vec<Unsupported>),
}

/// A node of the program that has no translation.
#[derive(Clone, Debug, PartialEq)]
pub struct Unsupported {
    /// The operator, such as `aten.linalg_inv.default`.
    pub operator: String,
    /// The node's name.
    pub node: String,
    /// What is wrong with this use of the operator; `None` if no use of it is supported.
    pub reason: Option<String>,
    /// The place and text of the Python line that called it, if the archive has them.
    pub line: Option<String>,
}

/// Nodes grouped by operator and reason.
struct List<'a>(&'a [Unsupported]);

impl fmt::Display for List<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("these operators are not supported:")?;
        let groups = self.0.iter().into_group_map_by(|node| (&node.operator, &node.reason));
        for key in self.0.iter().map(|node| (&node.operator, &node.reason)).unique() {
            write!(f, "\n  {}", printable(key.0))?;
            key.1.iter().try_for_each(|reason| write!(f, ": {}", printable(reason)))?;
            let place = |node: &&Unsupported| match &node.line {
                Some(line) => printable(line).into_owned(),
                None => format!("node {:?}", node.node),
            };
            let places = groups[&key].iter().map(place).unique().collect_vec();
            places.iter().take(MAX_LINES).try_for_each(|place| write!(f, "\n    at {place}"))?;
            if places.len() > MAX_LINES {
                write!(f, "\n    and at {} more", places.len() - MAX_LINES)?;
            }
        }
        Ok(())
    }
}
