//! Many reports as a few tables.

use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;
use serde_json::Value;

use super::{Table, flatten};
use crate::error::{Error, TableError};

/// The table with one row for each report.
const REPORTS: &str = "reports";

/// A table with a row for each report, and one more for each list that the reports hold.
#[derive(Debug, Default)]
pub struct Aggregate {
    tables: Vec<Table>,
}

impl Aggregate {
    /// The tables of one report.
    pub fn of(report: &impl serde::Serialize) -> Aggregate {
        let mut aggregate = Aggregate::default();
        aggregate.add(REPORTS, &[], serde_json::to_value(report).unwrap_or_default());
        aggregate
    }

    /// Adds JSON text: an object, a list of objects, or one object after another.
    pub fn add_json(&mut self, file: &str, text: &str) -> Result<(), Error> {
        let values =
            serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
        let values: Vec<Value> = values.try_collect().map_err(TableError::Json)?;
        if values.is_empty() {
            return Err(TableError::Empty.into());
        }
        for value in values {
            self.add(REPORTS, &[("file".into(), file.into())], value);
        }
        Ok(())
    }

    /// Adds each row of CSV text as a report.
    pub fn add_csv(&mut self, file: &str, text: &str) -> Result<(), Error> {
        let table = Table::read_csv(REPORTS, text)?;
        self.add(
            REPORTS,
            &[("file".into(), file.into())],
            serde_json::to_value(table).unwrap_or_default(),
        );
        Ok(())
    }

    /// Each row starts with the cells `lead`.
    fn add(&mut self, table: &str, lead: &[(String, Value)], value: Value) {
        if let Value::Array(items) = value {
            for item in items {
                self.add(table, lead, item);
            }
            return;
        }
        let mut cells = lead.to_vec();
        let mut lists = Vec::new();
        flatten(String::new(), value, &mut cells, &mut |key, items| lists.push((key, items)));
        for (key, _) in
            cells[lead.len()..].iter_mut().filter(|(key, _)| lead.iter().any(|own| own.0 == *key))
        {
            key.insert_str(0, "report.");
        }
        let position =
            self.tables.iter().position(|other| other.name == table).unwrap_or_else(|| {
                self.tables.push(Table::named(table));
                self.tables.len() - 1
            });
        self.tables[position].push(cells);
        for (key, items) in lists {
            let name = if table == REPORTS { key } else { format!("{table}.{key}") };
            self.add(&name, lead, Value::Array(items));
        }
    }

    /// All tables. A column that only stands for an absent part of some report is left out.
    pub fn tables(&self) -> Vec<Table> {
        let tidy = |table: &Table| {
            let is_used = |column: &&String| {
                let prefix = format!("{column}.");
                let is_parent = table.columns.iter().any(|other| other.starts_with(&prefix))
                    || self.tables.iter().any(|other| other.name == **column);
                !is_parent || (0..table.rows.len()).any(|row| !table.cell(row, column).is_null())
            };
            table.select(
                &table
                    .columns
                    .iter()
                    .filter(is_used)
                    .map(|column| (column.as_str(), column.as_str()))
                    .collect_vec(),
            )
        };
        self.tables.iter().map(tidy).collect()
    }

    /// The table of that name; without a name, the one with a row for each report.
    pub fn table(&self, name: Option<&str>) -> Result<Table, Error> {
        let name = name.unwrap_or(REPORTS);
        self.tables().into_iter().find(|table| table.name == name).ok_or_else(|| {
            let tables = self.tables.iter().map(|table| table.name.clone()).collect();
            TableError::NoSuchTable { name: name.into(), tables }.into()
        })
    }
}

/// Whether text is a number as people and spreadsheets write it: `1,200`, `1,5`, `(3)`, `12 ms`.
fn is_formatted_number(text: &str) -> bool {
    const PATTERN: &str = r"(?x) ^ \(? [-+−]? ([$€£¥]\s?)? [-−]?
        ( (\d{1,3} ([,.'’_\s]\d{2,3})* [,.'’_\s]\d{3} | \d+) ([.,]\d*)? | [.,]\d+ ) ([eE][-+]?\d+)?
        \s? ([$€£¥] | [%×x] | [nuµμm]?s | [kKMGT]i?B)? [-)]? $";
    static NUMBER: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(PATTERN).ok());
    // Plain digits that a report has as text are a name or a version.
    let is_plain =
        text.split('.').all(|part| !part.is_empty() && part.bytes().all(|x| x.is_ascii_digit()));
    !is_plain && NUMBER.as_ref().is_some_and(|number| number.is_match(text))
}

impl Table {
    /// Fails if a column holds numbers that cannot all be read, and so would be left out as text.
    fn check_numbers(&self, column: &str) -> Result<(), TableError> {
        let cells = (0..self.rows.len()).map(|row| self.cell(row, column));
        let (numbers, others): (Vec<_>, Vec<_>) =
            cells.filter(|cell| !cell.is_null()).partition(|cell| cell.is_number());
        let formatted = others
            .iter()
            .filter(|cell| cell.as_str().is_some_and(is_formatted_number))
            .collect_vec();
        // A name or a hash can look like a number, so the majority decides.
        let is_of_numbers = 2 * (numbers.len() + formatted.len()) >= numbers.len() + others.len();
        if !is_of_numbers {
            return Ok(());
        }
        if let Some(cell) = formatted.first() {
            return Err(TableError::AmbiguousNumber {
                column: column.into(),
                cell: cell.to_string(),
            });
        }
        if let Some(cell) = others.first() {
            return Err(TableError::NotANumber { column: column.into(), cell: cell.to_string() });
        }
        Ok(())
    }

    /// The columns that [`Table::grouped`] leaves out, since they hold no numbers.
    pub fn text_columns(&self, keys: &[String]) -> Vec<&String> {
        let has_text = |column: &&String| {
            (0..self.rows.len())
                .map(|row| self.cell(row, column))
                .any(|x| !x.is_null() && !x.is_number())
        };
        self.columns.iter().filter(|column| !keys.contains(column)).filter(has_text).collect()
    }

    fn unknown(&self, column: &str) -> Error {
        TableError::NoSuchColumn { name: column.into(), columns: self.columns.clone() }.into()
    }

    /// Only the columns that these name, exactly or as regular expressions, and in that order.
    pub fn with_columns(&self, patterns: &[String]) -> Result<Table, Error> {
        let mut columns = Vec::new();
        for pattern in patterns {
            let is_exact = self.positions.contains_key(pattern);
            let regex = if is_exact { None } else { Regex::new(pattern).ok() };
            let named = self.columns.iter().filter(|&column| {
                column == pattern || regex.as_ref().is_some_and(|regex| regex.is_match(column))
            });
            if named.clone().next().is_none() {
                return Err(self.unknown(pattern));
            }
            columns.extend(named.map(|column| (column.as_str(), column.as_str())));
        }
        Ok(self.select(&columns))
    }

    /// One row for each combination of `keys`, with its count and each other number's mean, least and greatest.
    pub fn grouped(&self, keys: &[String]) -> Result<Table, Error> {
        if let Some(unknown) = keys.iter().find(|key| !self.positions.contains_key(*key)) {
            return Err(self.unknown(unknown));
        }
        let mut others = self.columns.iter().filter(|column| !keys.contains(column));
        others.try_for_each(|column| self.check_numbers(column))?;
        // 1 and 1.0 are one key.
        let plain = |cell: &Value| match cell.as_f64() {
            Some(x) if x.fract() == 0.0 && x.abs() < 1e15 => Value::from(x as i64),
            _ => cell.clone(),
        };
        let key_of = |row: usize| keys.iter().map(|key| plain(self.cell(row, key))).collect_vec();
        let groups = (0..self.rows.len()).into_group_map_by(|&row| key_of(row));
        let numeric = self
            .columns
            .iter()
            .enumerate()
            .filter(|(position, column)| self.is_numeric(*position) && !keys.contains(column));
        let numeric = numeric.map(|(_, column)| column).collect_vec();
        let mut table = Table::named(&self.name);
        for (key, rows) in groups.into_iter().sorted_by_key(|(_, rows)| rows[0]) {
            let mut cells = keys.iter().cloned().zip(key).collect_vec();
            cells.push(("rows".into(), rows.len().into()));
            for column in &numeric {
                let numbers =
                    rows.iter().filter_map(|&row| self.cell(row, column).as_f64()).collect_vec();
                let mean = Some(numbers.iter().sum::<f64>() / numbers.len() as f64);
                let [min, max] =
                    [f64::min, f64::max].map(|pick| numbers.iter().copied().reduce(pick));
                cells.extend(
                    [("mean", mean), ("min", min), ("max", max)]
                        .map(|(name, x)| (format!("{column}.{name}"), x.into())),
                );
            }
            table.push(cells);
        }
        Ok(table)
    }
}
