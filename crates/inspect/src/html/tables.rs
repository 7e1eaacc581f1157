//! A table as HTML.

use std::fmt::{self, Write};

use itertools::Itertools;

use crate::table::{Table, shown};
use crate::text::markup;

/// What keeps the page of a huge model small enough for a browser.
const MOST_ROWS: usize = 5000;

pub(super) fn table(
    out: &mut String,
    table: &Table,
    is_marked: &dyn Fn(usize) -> bool,
) -> fmt::Result {
    let classes = (0..table.columns().len())
        .map(|column| if table.is_numeric(column) { " class=\"number\"" } else { "" })
        .collect_vec();
    let headings = table
        .columns()
        .iter()
        .zip(&classes)
        .map(|(column, class)| format!("<th{class}>{}</th>", markup(column)));
    writeln!(out, "<div class=\"scroll\"><table><tr>{}</tr>", headings.format(""))?;
    for (index, row) in table.rows().enumerate().take(MOST_ROWS) {
        let cells = row
            .zip(&classes)
            .map(|(cell, class)| format!("<td{class}>{}</td>", markup(&shown(cell))));
        writeln!(
            out,
            "<tr{}>{}</tr>",
            if is_marked(index) { " class=\"marked\"" } else { "" },
            cells.format("")
        )?;
    }
    writeln!(out, "</table></div>")?;
    match table.rows().len() {
        ..=MOST_ROWS => Ok(()),
        all => writeln!(
            out,
            "<p>These are the first {MOST_ROWS} of {all} rows. A report as CSV has all.</p>"
        ),
    }
}
