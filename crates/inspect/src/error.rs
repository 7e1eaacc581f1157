//! Why a question about a model or a table has no answer.

use graphlathe_ir::Name;

use crate::pattern::Pattern;

/// Why a question about a model or a table has no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The centre of a picture was not found.
    #[error("{pattern} names no node or value")]
    NothingToDraw {
        /// What was looked for.
        pattern: Pattern,
    },
    /// Two models cannot be compared side by side as asked.
    #[error(transparent)]
    SideBySide(#[from] SideBySideError),
    /// A model cannot be cut as asked.
    #[error(transparent)]
    Cut(#[from] CutError),
    /// A model's weights cannot be taken out, or made up again.
    #[error(transparent)]
    Lighten(#[from] LightenError),
    /// A table cannot be read, summarised or written.
    #[error(transparent)]
    Table(#[from] TableError),
    /// The model is invalid, or cannot be run.
    #[error(transparent)]
    Model(#[from] graphlathe_rewrite::Error),
    /// The models could not be run.
    #[error(transparent)]
    Check(#[from] graphlathe_check::Error),
}

/// Why two models cannot be compared side by side as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SideBySideError {
    /// No value of B has a counterpart in A.
    #[error("nothing could be compared: the two have no value in common")]
    NothingInCommon,
    /// A fails before it gives any value that B has too.
    #[error("nothing could be compared: in A, {node}: {error}")]
    ReferenceFails {
        /// The first node that failed, with its operator.
        node: String,
        /// What the evaluator said.
        error: String,
    },
    /// A value to reset was not found.
    #[error("{pattern} names no value or node that both models have, so nothing can be reset")]
    NothingToReset {
        /// What was looked for.
        pattern: Pattern,
    },
    /// A node to replay was not found.
    #[error("{pattern} names no node that was compared, so nothing can be replayed")]
    NothingToReplay {
        /// What was looked for.
        pattern: Pattern,
    },
    /// The second run of A, for a replay, lacks a value that the first gave.
    #[error("A gave no value for {value:?} this time")]
    NotRepeated {
        /// Its name in B.
        value: Name,
    },
}

/// Why a model cannot be cut as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CutError {
    /// No value, and no node with one result, has the name.
    #[error("there is no value {name:?}")]
    NoSuchValue {
        /// The name that was given.
        name: Name,
    },
    /// Only a subgraph has a value of the name.
    #[error("{name:?} is inside a subgraph, where a model cannot be cut")]
    InSubgraph {
        /// The name that was given.
        name: Name,
    },
    /// Inference found no element type for a value.
    #[error("the type of {name:?} is not known, so it cannot be an input or an output")]
    UnknownType {
        /// The value.
        name: Name,
    },
    /// A new input would not be read.
    #[error("no output depends on {name:?}")]
    UnusedInput {
        /// The input.
        name: Name,
    },
    /// An output to drop was not found.
    #[error("there is no output {name:?}; there are {outputs:?}")]
    NoSuchOutput {
        /// The name that was given.
        name: Name,
        /// The names that there are.
        outputs: Vec<Name>,
    },
    /// All outputs are to be dropped.
    #[error("no output would be left")]
    NoOutputLeft,
    /// An input or output to rename was not found.
    #[error("there is no input or output {name:?}; there are {ports:?}")]
    NoSuchPort {
        /// The name that was given.
        name: Name,
        /// The names that there are.
        ports: Vec<Name>,
    },
    /// A new name is taken.
    #[error("two inputs or outputs would be called {name:?}")]
    DuplicateName {
        /// That name.
        name: Name,
    },
}

/// Why a model's weights cannot be taken out, or made up again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LightenError {
    /// The model has a list of the weights that were taken out.
    #[error("it has been lightened already")]
    AlreadyLight,
    /// The model has no such list.
    #[error("it has not been lightened")]
    NotLight,
    /// The list is not the JSON that it should be.
    #[error("its metadata {key:?} is damaged: {cause}")]
    Damaged {
        /// The key of the list in the model's metadata.
        key: &'static str,
        /// What is wrong with the JSON.
        cause: serde_json::Error,
    },
    /// A later release wrote the list.
    #[error("its list of weights has version {version}, and the newest known is {newest}")]
    TooNew {
        /// The list's version.
        version: u64,
        /// The newest that can be read.
        newest: u32,
    },
    /// The entry of a weight does not fit the model.
    #[error(
        "its listed weight {name:?} is no input of a fixed shape, or has impossible statistics"
    )]
    BadWeight {
        /// The weight.
        name: Name,
    },
    /// The entry of an attribute does not fit the model.
    #[error("its listed attribute {name:?} of {result:?} is missing, or has impossible statistics")]
    BadAttribute {
        /// The attribute.
        name: Name,
        /// The first result of its node.
        result: Name,
    },
    /// The list asks for more than is written to a disk.
    #[error("its weights would take more than the limit of 1 TiB")]
    WeightsTooLarge,
    /// The list asks for more than is held in memory.
    #[error("its attributes would pass the limit of 2^28 elements")]
    AttributesTooLarge,
}

/// Why a table cannot be read, summarised or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TableError {
    /// A report cannot be parsed.
    #[error("it is not JSON: {0}")]
    Json(serde_json::Error),
    /// A file holds no report.
    #[error("it is empty")]
    Empty,
    /// A table cannot be parsed.
    #[error(transparent)]
    Csv(csv::Error),
    /// The header has semicolons, tabs or bars.
    #[error(
        "its fields are not separated by commas, so its numbers may have decimal commas; \
         save it with commas between fields"
    )]
    NotCommaSeparated,
    /// The header repeats a name.
    #[error("it has two columns called {column:?}")]
    DuplicateColumn {
        /// That name.
        column: String,
    },
    /// A row has a field where the header has none.
    #[error("{field:?} in line {line} is under no column's name")]
    FieldWithoutColumn {
        /// Its text.
        field: String,
        /// Counted from 1.
        line: u64,
    },
    /// A table was asked for that the reports do not have.
    #[error("the reports have no table {name:?}; they have {tables:?}")]
    NoSuchTable {
        /// The name that was given.
        name: String,
        /// The names that there are.
        tables: Vec<String>,
    },
    /// A column was asked for that the table does not have.
    #[error("there is no column {name:?}; there are {columns:?}")]
    NoSuchColumn {
        /// The name or pattern that was given.
        name: String,
        /// The names that there are.
        columns: Vec<String>,
    },
    /// A column of numbers has one such as `1,200` or `12 ms`.
    #[error(
        "the column {column:?} has {cell}, whose separators or unit could be misread; \
         write numbers as 1200 or 1.2, or leave it out"
    )]
    AmbiguousNumber {
        /// Its name.
        column: String,
        /// The first such cell, as JSON.
        cell: String,
    },
    /// A column of numbers has something else too.
    #[error("the column {column:?} has {cell} among its numbers; mend that, or leave it out")]
    NotANumber {
        /// Its name.
        column: String,
        /// The first such cell, as JSON.
        cell: String,
    },
    /// A table has more rows or columns than Excel takes.
    #[error("the table {name:?} is too large for a sheet; write it as CSV")]
    TooLargeForSheet {
        /// Its name.
        name: String,
    },
    /// The writer of workbooks failed.
    #[error(transparent)]
    Workbook(rust_xlsxwriter::XlsxError),
}
