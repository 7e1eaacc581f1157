//! Why an archive cannot be read.

use std::fmt;

use graphlathe_ir::printable;
use itertools::Itertools;

/// The major version of the program's schema that is read. Minor versions only add to it.
pub(crate) const SCHEMA_MAJOR: i64 = 8;
/// The most source lines that a message shows for one operator.
const MAX_LINES: usize = 3;

/// Why an archive cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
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
    /// The ZIP file's entries are unsafe to unpack.
    #[error(transparent)]
    UnsafeZip(graphlathe_files::Problem),
    /// An entry is too large to unpack into memory.
    #[error("the entry {entry:?} unpacks to more than 2 GiB")]
    EntryTooLarge {
        /// Its name in the archive.
        entry: String,
    },
    /// The archive has the layout of PyTorch 2.8 or earlier.
    #[error("a PyTorch before 2.9 saved it, with pickled weights; save it with a newer one")]
    TooOld,
    /// The archive states another format, version or byte order than the one that is read.
    #[error("its {entry} is {found:?}; only {expected:?} is read")]
    Format {
        /// The entry that states it, such as `byteorder`.
        entry: &'static str,
        /// What the entry holds.
        found: String,
        /// What it must hold.
        expected: &'static str,
    },
    /// The program's schema has another major version.
    #[error("its schema is version {major}.{minor}; only {SCHEMA_MAJOR}.x is read")]
    SchemaVersion {
        /// The archive's major version.
        major: i64,
        /// Its minor version.
        minor: i64,
    },
    /// The archive holds more than one program.
    #[error("it holds the programs {names:?}; save each by itself")]
    SeveralPrograms {
        /// The name of each.
        names: Vec<String>,
    },
    /// A weight is of a kind that is not read.
    #[error("the weight {name:?} is not read: {reason}")]
    Weight {
        /// Its name in the module.
        name: String,
        /// What is unsupported about it.
        reason: String,
    },
    /// An input of the program is of a kind that is not read.
    #[error("the input {name:?} is not read: {reason}")]
    Input {
        /// Its name in the program.
        name: String,
        /// What is unsupported about it.
        reason: String,
    },
    /// An output of the program is of a kind that is not read.
    #[error("output {index} is not read: {reason}")]
    Output {
        /// Its position.
        index: usize,
        /// What is unsupported about it.
        reason: String,
    },
    /// The program's signature updates an input or a weight that may not be written.
    #[error("{reason}")]
    Mutation {
        /// Why it may not be.
        reason: String,
    },
    /// Every node that cannot be translated, in the program's order.
    #[error("{}", List(.0))]
    Unsupported(Vec<Unsupported>),
}

impl Error {
    /// `problem` may quote the archive, so its control characters are escaped.
    pub(crate) fn damaged(problem: impl AsRef<str>) -> Error {
        Error::Damaged(printable(problem.as_ref()).into_owned())
    }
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

impl Unsupported {
    /// The source line, or else the node's name.
    fn place(&self) -> String {
        match &self.line {
            Some(line) => printable(line).into_owned(),
            None => format!("node {:?}", self.node),
        }
    }

    /// Nodes with the same key are listed together.
    fn group_key(&self) -> (&str, Option<&str>) {
        (&self.operator, self.reason.as_deref())
    }
}

/// Displays nodes grouped by operator and reason, in the order of their first occurrence.
struct List<'a>(&'a [Unsupported]);

impl fmt::Display for List<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("these operators are not supported:")?;
        let groups = self.0.iter().into_group_map_by(|node| node.group_key());
        for first in self.0.iter().unique_by(|node| node.group_key()) {
            write!(f, "\n  {}", printable(&first.operator))?;
            if let Some(reason) = &first.reason {
                write!(f, ": {}", printable(reason))?;
            }
            let group = &groups[&first.group_key()];
            let places = group.iter().map(|node| node.place()).unique().collect_vec();
            for place in places.iter().take(MAX_LINES) {
                write!(f, "\n    at {place}")?;
            }
            if places.len() > MAX_LINES {
                write!(f, "\n    and at {} more", places.len() - MAX_LINES)?;
            }
        }
        Ok(())
    }
}
