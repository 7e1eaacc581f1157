//! Reports as tables: for a terminal, as CSV or as a workbook.

mod aggregate;
mod files;

use std::fmt;

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde_json::{Map, Value};

use crate::text::printable;
pub use aggregate::Aggregate;
pub use files::write_workbook;

/// Rows under named columns. A cell is null, a bool, a number or a string; a row may be short.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    /// What a sheet of it is called.
    pub name: String,
    columns: Vec<String>,
    positions: FxHashMap<String, usize>,
    rows: Vec<Vec<Value>>,
}

/// A number in about four digits.
pub(crate) fn figure(x: f64) -> String {
    match x.abs() {
        0.0 => "0".into(),
        size if (0.1..1e5).contains(&size) => {
            format!("{x:.*}", (3.0 - size.log10().floor()).clamp(0.0, 3.0) as usize)
        }
        _ => format!("{x:.2e}"),
    }
}

/// A cell as people read it.
pub(crate) fn shown(cell: &Value) -> String {
    match cell {
        Value::Null => String::new(),
        Value::String(text) => printable(text).into_owned(),
        Value::Number(number) if number.is_f64() => figure(number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// Nested keys are joined by dots. Lists of objects are handed to `nested`.
fn flatten(
    key: String,
    value: Value,
    cells: &mut Vec<(String, Value)>,
    nested: &mut dyn FnMut(String, Vec<Value>),
) {
    match value {
        Value::Object(fields) => {
            for (name, value) in fields {
                flatten(
                    if key.is_empty() { name } else { format!("{key}.{name}") },
                    value,
                    cells,
                    nested,
                );
            }
        }
        Value::Array(items) if items.iter().any(Value::is_object) => nested(key, items),
        Value::Array(items) => {
            let item = |item: &Value| item.as_str().map_or_else(|| item.to_string(), String::from);
            cells.push((
                key,
                if items.is_empty() {
                    Value::Null
                } else {
                    items.iter().map(item).join("; ").into()
                },
            ));
        }
        scalar => cells.push((if key.is_empty() { "value".into() } else { key }, scalar)),
    }
}

impl Table {
    pub(crate) fn named(name: &str) -> Table {
        Table { name: name.into(), ..Table::default() }
    }

    /// One row for each item, with a column for each field.
    pub fn of<T: serde::Serialize>(name: &str, items: &[T]) -> Table {
        let mut table = Table::named(name);
        for item in items {
            let mut cells = Vec::new();
            flatten(
                String::new(),
                serde_json::to_value(item).unwrap_or_default(),
                &mut cells,
                &mut |_, _| {},
            );
            table.push(cells);
        }
        table
    }

    pub(crate) fn push(&mut self, cells: impl IntoIterator<Item = (String, Value)>) {
        let mut row = Vec::new();
        for (column, cell) in cells {
            let position = *self.positions.entry(column).or_insert_with_key(|column| {
                self.columns.push(column.clone());
                self.columns.len() - 1
            });
            row.resize(row.len().max(position + 1), Value::Null);
            row[position] = cell;
        }
        self.rows.push(row);
    }

    /// The names of the columns.
    pub fn columns(&self) -> &[String] {
        &self.columns
    }

    /// Each row, with a cell for every column.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = impl Iterator<Item = &Value>> {
        self.rows
            .iter()
            .map(|row| row.iter().chain(std::iter::repeat(&Value::Null)).take(self.columns.len()))
    }

    fn cell(&self, row: usize, column: &str) -> &Value {
        self.positions
            .get(column)
            .and_then(|&position| self.rows[row].get(position))
            .unwrap_or(&Value::Null)
    }

    /// Some of the columns, each under a new name.
    pub(crate) fn select(&self, columns: &[(&str, &str)]) -> Table {
        let mut table = Table::named(&self.name);
        for row in 0..self.rows.len() {
            table.push(
                columns.iter().map(|(old, new)| (new.to_string(), self.cell(row, old).clone())),
            );
        }
        table
    }

    /// Whether a column holds numbers and nothing else.
    pub(crate) fn is_numeric(&self, position: usize) -> bool {
        let cells =
            self.rows.iter().filter_map(|row| row.get(position)).filter(|cell| !cell.is_null());
        cells.map(Value::is_number).all_equal_value().is_ok_and(|is_number| is_number)
    }
}

/// As a list of objects.
impl serde::Serialize for Table {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            self.rows()
                .map(|row| self.columns.iter().cloned().zip(row.cloned()).collect::<Map<_, _>>()),
        )
    }
}

/// Aligned for a terminal.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// One long name must not push every other row's columns off the screen.
        const WIDEST: usize = 72;
        if self.rows.is_empty() {
            return Ok(());
        }
        let header = self.columns.iter().map(|column| printable(column).into_owned()).collect_vec();
        let lines = std::iter::once(header)
            .chain(self.rows().map(|row| row.map(shown).collect()))
            .collect_vec();
        let format = |position: usize| {
            let width = lines.iter().map(|line| line[position].chars().count()).max().unwrap_or(0);
            (width.min(WIDEST), self.is_numeric(position))
        };
        let formats = (0..self.columns.len()).map(format).collect_vec();
        lines.iter().try_for_each(|line| {
            let padded = |(text, &(width, is_numeric)): (&String, _)| {
                if is_numeric { format!("{text:>width$}") } else { format!("{text:width$}") }
            };
            writeln!(f, "{}", line.iter().zip(&formats).map(padded).join("  ").trim_end())
        })
    }
}
