//! Tables as CSV and xlsx.

use std::io::Write;

use itertools::Itertools;
use rust_xlsxwriter::{DocProperties, ExcelDateTime, Format, Workbook, XlsxError};
use serde_json::Value;

use super::Table;
use crate::error::{Error, TableError};
use crate::text::printable;

/// What a sheet of Excel holds.
const MOST_ROWS: usize = 1 << 20;
const MOST_COLUMNS: usize = 1 << 14;
const LONGEST_TEXT: usize = 32_767;

/// Whether a spreadsheet would take the text for a formula or a number. An apostrophe prevents that.
fn needs_guard(text: &str) -> bool {
    let bare = text.trim_start_matches('\'').trim_start();
    bare.starts_with(['=', '+', '-', '@'])
        || scalar(bare).is_some()
        || matches!(bare, "NaN" | "nan")
}

fn scalar(text: &str) -> Option<Value> {
    // Excel writes TRUE and 1E-05.
    let parsed = serde_json::from_str::<Value>(&text.to_ascii_lowercase()).ok();
    parsed.filter(|value| value.is_number() || value.is_boolean())
}

fn guarded(text: &str) -> String {
    format!("{}{}", if needs_guard(text) { "'" } else { "" }, printable(text))
}

fn unguarded(text: &str) -> &str {
    text.strip_prefix('\'').filter(|rest| needs_guard(rest)).unwrap_or(text)
}

impl Table {
    /// Text that a spreadsheet would evaluate gets an apostrophe in front.
    pub fn write_csv(&self, out: impl Write) -> std::io::Result<()> {
        let mut writer = csv::Writer::from_writer(out);
        let field = |cell: &Value| match cell {
            Value::Null => String::new(),
            Value::String(text) => guarded(text),
            other => other.to_string(),
        };
        if !self.columns.is_empty() {
            writer.write_record(self.columns.iter().map(|column| guarded(column)))?;
        }
        self.rows().try_for_each(|row| writer.write_record(row.map(field)))?;
        writer.flush()
    }

    /// Reads text with a header, and commas between its fields.
    pub fn read_csv(name: &str, text: &str) -> Result<Table, Error> {
        let mut reader = csv::ReaderBuilder::new()
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let header = reader.headers().map_err(TableError::Csv)?.clone();
        if header.iter().any(|column| column.contains([';', '\t', '|']))
            || header.as_slice().starts_with("sep=")
        {
            return Err(TableError::NotCommaSeparated.into());
        }
        if let Some(twice) = header.iter().filter(|column| !column.is_empty()).duplicates().next() {
            return Err(TableError::DuplicateColumn { column: twice.into() }.into());
        }
        let mut table = Table::named(name);
        for record in reader.records() {
            let record = record.map_err(TableError::Csv)?;
            let fields = record.iter().enumerate().filter(|(_, field)| !field.is_empty());
            if let Some((_, field)) =
                fields.clone().find(|&(position, _)| header.get(position).is_none_or(str::is_empty))
            {
                let line = record.position().map_or(0, |position| position.line());
                return Err(TableError::FieldWithoutColumn { field: field.into(), line }.into());
            }
            let cell = |field: &str| match field {
                "" | "NaN" | "nan" => Value::Null,
                _ => scalar(field).unwrap_or_else(|| unguarded(field).into()),
            };
            if fields.count() > 0 {
                let named = header.iter().zip(&record).filter(|(column, _)| !column.is_empty());
                table.push(
                    named.map(|(column, field)| (unguarded(column).to_string(), cell(field))),
                );
            }
        }
        Ok(table)
    }
}

/// An xlsx file with a sheet for each table. Text is always written as text.
pub fn write_workbook(tables: &[Table]) -> Result<Vec<u8>, Error> {
    if let Some(table) = tables
        .iter()
        .find(|table| table.rows.len() >= MOST_ROWS || table.columns.len() > MOST_COLUMNS)
    {
        return Err(TableError::TooLargeForSheet { name: table.name.clone() }.into());
    }
    let write = || -> Result<Vec<u8>, XlsxError> {
        let mut workbook = Workbook::new();
        let bold = Format::new().set_bold();
        // A fixed date, so that the same tables give the same bytes.
        workbook.set_properties(
            &DocProperties::new().set_creation_datetime(&ExcelDateTime::from_ymd(2000, 1, 1)?),
        );
        let text = |text: &str| printable(text).chars().take(LONGEST_TEXT / 2).collect::<String>();
        for (table, name) in tables.iter().zip(sheet_names(tables)) {
            let sheet = workbook.add_worksheet().set_name(name)?.set_freeze_panes(1, 0)?;
            sheet.write_row_with_format(
                0,
                0,
                table.columns.iter().map(|column| text(column)),
                &bold,
            )?;
            for (row, cells) in (1..).zip(table.rows()) {
                for (column, cell) in (0..).zip(cells) {
                    match cell {
                        Value::String(string) => sheet.write_string(row, column, text(string))?,
                        Value::Number(number) => sheet.write(row, column, number.as_f64())?,
                        _ => sheet.write(row, column, cell.as_bool())?,
                    };
                }
            }
            sheet
                .autofilter(
                    0,
                    0,
                    table.rows.len() as u32,
                    table.columns.len().saturating_sub(1) as u16,
                )?
                .autofit();
        }
        workbook.save_to_buffer()
    };
    write().map_err(|error| TableError::Workbook(error).into())
}

/// Short, distinct and of the characters that Excel allows.
fn sheet_names(tables: &[Table]) -> Vec<String> {
    let mut pool = graphlathe_ir::NamePool::default();
    let name = |table: &Table| {
        let allowed = table.name.chars().map(|c| {
            if c.is_ascii_alphanumeric() || c == '.' { c.to_ascii_lowercase() } else { '_' }
        });
        pool.fresh(&allowed.take(24).collect::<String>()).to_string()
    };
    tables.iter().map(name).collect()
}
