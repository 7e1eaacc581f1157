//! Cuts long batches into parts, since activations take far more memory than inputs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use graphlathe_ir::evaluate::Feeds;
use graphlathe_ir::{Dim, Graph, Name, Tensor};

use super::fit::part;
use super::rows::{Rows, analyse};
use crate::Problem;

const PART_ROWS: usize = 16;

/// What becomes of a long batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Batching {
    /// It is cut into parts of 16 rows, if the model treats each row by itself.
    Short,
    /// It stays as it is.
    Whole,
}

type Shapes = Vec<(Name, Vec<usize>)>;

/// Remembers its decisions, so that a file can be read again without the graph and its weights.
#[derive(Default)]
pub(super) struct Cutter {
    /// For the shapes of a batch, the inputs that are cut.
    decisions: HashMap<Shapes, Vec<Name>>,
}

impl Cutter {
    /// Works out how batches with the shapes of `feeds` are cut for `graph`.
    pub fn decide(&mut self, graph: &Graph, feeds: &Feeds) -> Result<(), Problem> {
        if let Entry::Vacant(undecided) = self.decisions.entry(shapes(feeds)) {
            undecided.insert(inputs_to_cut(graph, feeds, |_| PART_ROWS)?);
        }
        Ok(())
    }

    /// Without a decision, the batch stays whole.
    pub fn cut(&self, feeds: Feeds) -> Result<Vec<Feeds>, Problem> {
        let names = self.decisions.get(&shapes(&feeds)).map_or(&[][..], Vec::as_slice);
        let Some((_, first)) = feeds.iter().find(|(name, _)| names.contains(name)) else {
            return Ok(vec![feeds]);
        };
        // The last part overlaps the one before it. Over a few rows, a relative error is mostly chance.
        let count = first.shape()[0];
        let starts = (0..count).step_by(PART_ROWS).map(|row| row.min(count - PART_ROWS));
        starts.map(|row| from_row(&feeds, names, row, PART_ROWS)).collect()
    }
}

/// A batch in up to `count` parts that share no row, if the model treats each row by itself.
pub fn in_parts(graph: &Graph, feeds: Feeds, count: usize) -> Vec<Feeds> {
    let cut = || {
        let names = inputs_to_cut(graph, &feeds, |rows| rows.div_ceil(count)).ok()?;
        let rows = feeds.iter().find(|(name, _)| names.contains(name))?.1.shape()[0];
        let parts = count.min(rows);
        let part = |index: usize| {
            let (first, end) = (index * rows / parts, (index + 1) * rows / parts);
            from_row(&feeds, &names, first, end - first).ok()
        };
        (0..parts).map(part).collect::<Option<_>>()
    };
    cut().unwrap_or_else(|| vec![feeds])
}

fn shapes(feeds: &Feeds) -> Shapes {
    feeds.iter().map(|(name, tensor)| (name.clone(), tensor.shape().to_vec())).collect()
}

/// The inputs whose first axis is dynamic and the longest such, if they may be cut along it.
/// `part_rows` gives the rows of a part from those of the whole.
fn inputs_to_cut(
    graph: &Graph,
    feeds: &Feeds,
    part_rows: impl Fn(usize) -> usize,
) -> Result<Vec<Name>, Problem> {
    let mut dynamic: Vec<(&Name, &Dim, usize)> = Vec::new();
    for (name, tensor) in feeds {
        let port = graph.inputs().iter().find(|port| graph[port.value()].name == *name);
        let axis = port.and_then(|port| port.declared.shape()?.first());
        if let Some(axis) = axis
            && !matches!(axis, Dim::Fixed(0..))
        {
            dynamic.push((name, axis, tensor.shape()[0]));
        }
    }
    let count = dynamic.iter().map(|(.., rows)| *rows).max().unwrap_or(0);
    let rows = part_rows(count);
    if count <= rows {
        return Ok(Vec::new());
    }
    dynamic.retain(|(.., rows)| *rows == count);
    let names: Vec<Name> = dynamic.iter().map(|(name, ..)| Name::clone(name)).collect();
    let is_called_batch =
        |axis: &Dim| axis.as_symbol().is_some_and(|name| name.to_lowercase().contains("batch"));
    let may_cut = match analyse(graph, feeds, &from_row(feeds, &names, 0, rows)?, [count, rows]) {
        Rows::Independent => true,
        // Where the graph does not say, its author does.
        Rows::Unknown => {
            names.len() == feeds.len() && dynamic.iter().all(|(_, axis, _)| is_called_batch(axis))
        }
        Rows::Mixed => false,
    };
    Ok(if may_cut { names } else { Vec::new() })
}

/// The part of `rows` rows that starts at `row`. Inputs other than `names` serve for every part.
fn from_row(feeds: &Feeds, names: &[Name], row: usize, rows: usize) -> Result<Feeds, Problem> {
    let rows_of = |tensor: &Tensor| {
        let mut shape = tensor.shape().to_vec();
        let first = row * (tensor.len() / shape[0]);
        shape[0] = rows;
        part(tensor, first, &shape)
    };
    let mut cut = feeds.clone();
    for (_, tensor) in cut.iter_mut().filter(|(name, _)| names.contains(name)) {
        *tensor = rows_of(tensor)?;
    }
    Ok(cut)
}
