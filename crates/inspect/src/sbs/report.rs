//! What a comparison found, as data and as text.

use std::fmt;

use graphlathe_ir::{DType, Graph, Name, NodeId, ValueId};
use itertools::Itertools;
use rustc_hash::FxHashSet;

use super::culprit::{blame, lasting};
use super::deviation::{Criterion, Deviation, FP16_MAX};
use super::lockstep::{Measured, Measurement};
use crate::Error;
use crate::matching::{Evidence, Matching};
use crate::table::{Table, figure};
use crate::text::printable;

/// The outcome of a side-by-side run.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Report {
    /// What ran the models.
    pub evaluator: String,
    /// When two values count as equal.
    #[serde(flatten)]
    pub criterion: Criterion,
    /// Whether every output of B was compared, and is as good as A's.
    pub outputs_agree: bool,
    /// The first node at fault.
    pub culprit: Option<Culprit>,
    /// How many of B's values have no counterpart. Their errors count towards the next that has one.
    pub unmatched: usize,
    /// Things that the user should know, as sentences.
    pub notes: Vec<String>,
    /// Each value of B that has a counterpart, in the order of their computation.
    pub values: Vec<Row>,
}

/// A node of B, and what is wrong with it.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Culprit {
    /// Its name, or that of its result.
    pub node: Name,
    /// Its operator.
    pub op: String,
    /// The kind of fault.
    pub fault: Fault,
    /// The fault as a phrase, with its figures.
    pub why: String,
    /// The line of the exported program, if the model has it.
    pub line: Option<Name>,
    /// Its row among the values.
    pub row: Option<usize>,
}

/// Why a node is blamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// It makes NaN or infinity.
    Overflow,
    /// Its result has another shape.
    Shape,
    /// It misses even on A's operands.
    Error,
    /// No node misses by itself, and this one makes the largest error.
    Accumulation,
    /// The runtime cannot run it.
    Failure,
}

/// The verdict on one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    /// It is as good as A's.
    Ok,
    /// It misses, but not if its node is given A's operands.
    Inherited,
    /// It misses even then.
    Own,
    /// Its node is where NaN or infinity comes from.
    Overflow,
    /// Its node is where another shape comes from.
    Shape,
}

/// One value of B against A's. Errors and ranges are of the finite elements.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Row {
    /// The node of B that computes it.
    pub node: Name,
    /// That node's operator.
    pub op: String,
    /// The verdict.
    pub status: Status,
    /// The largest difference.
    pub abs_error: Option<f64>,
    /// The relative L2 error, or for integers the share that differs.
    pub rel_error: Option<f64>,
    /// The largest difference when the node is given A's operands.
    pub own_abs_error: Option<f64>,
    /// The relative error when the node is given A's operands.
    pub own_rel_error: Option<f64>,
    /// B's elements.
    pub b: Elements,
    /// A's elements.
    pub a: Elements,
    /// Why the two are taken to be one quantity.
    pub matched_by: Option<Evidence>,
    /// Whether its error reaches an output that misses.
    pub lasts: bool,
    /// Whether it is an output of B.
    pub is_output: bool,
    /// Whether its readers were given A's value.
    pub is_reset: bool,
}

/// One side of a [`Row`].
#[derive(Clone, Debug, serde::Serialize)]
pub struct Elements {
    /// The value's name.
    pub name: Name,
    /// Its element type and its shape on this run.
    #[serde(rename = "type")]
    pub ty: String,
    /// The least finite element.
    pub min: Option<f64>,
    /// The greatest finite element.
    pub max: Option<f64>,
    /// How many are NaN.
    pub nan: usize,
    /// How many are infinite.
    pub inf: usize,
}

impl Elements {
    /// The largest finite magnitude.
    pub fn peak(&self) -> Option<f64> {
        Some(self.min?.abs().max(self.max?.abs()))
    }
}

fn row(
    matching: &Matching<'_>,
    measured: &Measurement,
    criterion: Criterion,
    is_first: [bool; 2],
    unfit: &FxHashSet<ValueId>,
) -> Option<Row> {
    let Measurement { value, counterpart, shapes, whole, own, is_reset } = measured;
    let (b, node) = (matching.b, matching.b.producer(*value)?);
    let side = |index: usize, graph: &Graph, value: ValueId| {
        let extent = whole.unwrap_or_default().extents[index];
        Elements {
            name: graph[value].name.clone(),
            ty: format!(
                "{}{:?}",
                graph[value].ty.dtype().map_or("", |dtype| dtype.name()),
                shapes[index]
            ),
            min: Some(extent.min).filter(|x| x.is_finite()),
            max: Some(extent.max).filter(|x| x.is_finite()),
            nan: extent.nan,
            inf: extent.inf,
        }
    };
    let [first_shape, first_overflow] = is_first;
    let status = match (whole, own) {
        (None, None) if first_shape => Status::Shape,
        (None, _) => Status::Inherited,
        (Some(whole), _) if !whole.misses(criterion) => Status::Ok,
        _ if b[node].operands().any(|operand| unfit.contains(&operand)) => Status::Inherited,
        (Some(whole), Some(own)) if whole.non_finite > 0 && own.non_finite > 0 => Status::Overflow,
        (_, Some(own)) if own.misses(criterion) => Status::Own,
        (Some(whole), None) if whole.non_finite > 0 && first_overflow => Status::Overflow,
        _ => Status::Inherited,
    };
    let [whole_error, own_error] =
        [whole, own].map(|deviation| deviation.filter(Deviation::has_finite_pairs));
    Some(Row {
        node: b.label(node).clone(),
        op: b[node].op.to_string(),
        status,
        abs_error: whole_error.map(|whole| whole.largest),
        rel_error: whole_error.as_ref().map(Deviation::relative),
        own_abs_error: own_error.map(|own| own.largest),
        own_rel_error: own_error.as_ref().map(Deviation::relative),
        b: side(1, b, *value),
        a: side(0, matching.a, *counterpart),
        matched_by: matching.evidence(*value),
        lasts: false,
        is_output: b.is_interface(*value),
        is_reset: *is_reset,
    })
}

/// The report, and the culprit's node.
pub(super) fn conclude(
    matching: &Matching<'_>,
    measured: Measured,
    criterion: Criterion,
    evaluator: String,
) -> Result<(Report, Option<NodeId>), Error> {
    let (a, b, Measured { values, failures: [of_a, of_b] }) = (matching.a, matching.b, measured);
    let failure = |side: &str, graph: &Graph, (node, error): &(NodeId, _)| {
        format!("in {side}, {}: {error}", graph.describe(*node))
    };
    let mut notes = of_a.iter().map(|failed| failure("A", a, failed)).collect_vec();
    if values.is_empty() && (of_b.is_empty() || !of_a.is_empty()) {
        let cause = notes.first().map_or("the two have no value in common", String::as_str);
        return Err(Error::Refused(format!("nothing could be compared: {cause}")));
    }
    notes.extend(of_b.iter().map(|failed| failure("B", b, failed)));
    let firsts = [
        values.iter().position(|value| value.whole.is_none()),
        values.iter().position(|value| value.whole.is_some_and(|whole| whole.non_finite > 0)),
    ];
    // Values that cannot hold A's elements, so that their readers have no fair trial.
    let is_unfit = |value: &&Measurement| {
        let reference = value.whole.unwrap_or_default().extents[0];
        b[value.value].ty.dtype() == Some(DType::F16)
            && value.own.is_some_and(|own| own.non_finite > 0)
            && reference.max.max(-reference.min) > FP16_MAX
    };
    let unfit = values.iter().filter(is_unfit).map(|value| value.value).collect();
    let rows = values.iter().enumerate().filter_map(|(index, value)| {
        row(matching, value, criterion, firsts.map(|first| first == Some(index)), &unfit)
    });
    let (mut rows, values) =
        (rows.collect_vec(), values.iter().map(|value| value.value).collect_vec());
    for (index, lasts) in lasting(b, &values, &rows).into_iter().enumerate() {
        rows[index].lasts = lasts;
    }
    let computed =
        b.outputs().iter().map(|port| port.value()).filter(|&value| b.producer(value).is_some());
    let compared: FxHashSet<_> = values.iter().collect();
    let unseen = computed
        .filter(|value| !compared.contains(value))
        .map(|value| &b[value].name)
        .collect_vec();
    notes.extend(
        (!unseen.is_empty()).then(|| format!("these outputs of B were not compared: {unseen:?}")),
    );

    let masked = rows.iter().find(|row| row.status == Status::Ok && row.b.inf > row.a.inf);
    notes.extend(masked.map(|row| {
        format!(
            "{} {:?} is the first with -inf where A has a mask value, which means the same",
            row.op, row.node
        )
    }));

    let blamed = blame(&rows).and_then(|(row, fault)| {
        Some((b.producer(values[row])?, fault, explain(&rows[row], fault), Some(row)))
    });
    // A failure that A shares, such as a custom operator, is no difference between them.
    let failed = of_b
        .first()
        .filter(|_| of_a.is_empty())
        .map(|(node, error)| (*node, Fault::Failure, error.to_string(), None));
    let culprit = failed.or(blamed);
    let report = Report {
        evaluator,
        criterion,
        outputs_agree: unseen.is_empty()
            && of_b.is_empty()
            && rows.iter().all(|row| !row.is_output || row.status == Status::Ok),
        culprit: culprit.clone().map(|(node, fault, why, row)| Culprit {
            node: b.label(node).clone(),
            op: b[node].op.to_string(),
            fault,
            why,
            line: b.origin(node).line,
            row,
        }),
        unmatched: matching.unmatched().count(),
        notes,
        values: rows,
    };
    Ok((report, culprit.map(|culprit| culprit.0)))
}

fn explain(row: &Row, fault: Fault) -> String {
    let [own, peak] = [row.own_rel_error, row.a.peak()].map(|x| x.map(figure).unwrap_or_default());
    let what = match fault {
        Fault::Overflow => format!(
            "it overflows: {} elements are infinite and {} NaN, where A's result reaches {peak}",
            row.b.inf, row.b.nan
        ),
        Fault::Shape => format!("its result is {}, and A's is {}", row.b.ty, row.a.ty),
        Fault::Accumulation => {
            return format!(
                "no node misses by itself, but small errors add up; this one makes the largest, {own}"
            );
        }
        Fault::Error | Fault::Failure => format!("it makes an error of {own} even on A's operands"),
    };
    if row.lasts { what } else { format!("{what}, which fades before the outputs") }
}

impl fmt::Display for Criterion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Criterion::Tolerance(tolerance) => write!(f, "a relative L2 error of {tolerance}"),
            Criterion::Elementwise { atol, rtol } => write!(f, "atol {atol} and rtol {rtol}"),
        }
    }
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.op, self.node)?;
        self.line.iter().try_for_each(|line| write!(f, " ({})", printable(line)))?;
        write!(f, ": {}", printable(&self.why))
    }
}

impl Report {
    /// The values, in the columns that fit a terminal.
    pub fn table(&self) -> Table {
        let shown = [
            ("status", "status"),
            ("abs_error", "abs"),
            ("rel_error", "rel"),
            ("own_rel_error", "own rel"),
            ("b.nan", "nan"),
            ("b.inf", "inf"),
            ("b.min", "min"),
            ("b.max", "max"),
            ("b.type", "type"),
            ("op", "op"),
            ("node", "node"),
        ];
        Table::of("values", &self.values).select(&shown)
    }

    /// The conclusion, as labels and sentences.
    pub fn summary(&self) -> Vec<(&'static str, String)> {
        let (compared, unmatched) = (self.values.len(), self.unmatched);
        let outputs = self.values.iter().filter(|row| row.is_output);
        let worst = outputs.max_by(|a, b| {
            let badness = |row: &Row| (row.status != Status::Ok, row.b.nan + row.b.inf);
            badness(a)
                .cmp(&badness(b))
                .then(a.rel_error.unwrap_or(f64::MAX).total_cmp(&b.rel_error.unwrap_or(f64::MAX)))
        });
        let verdict = if self.outputs_agree { "agree" } else { "DIFFER" };
        let how = |row: &Row| match (row.b.nan + row.b.inf, row.rel_error) {
            (count, error) if count != row.a.nan + row.a.inf || (count > 0 && error.is_none()) => {
                format!("; {:?} has {count} NaN or infinite elements", row.b.name)
            }
            (_, None) => format!("; {:?} is {}, and A's is {}", row.b.name, row.b.ty, row.a.ty),
            (_, Some(error)) => format!("; the worst is {:?}, with {}", row.b.name, figure(error)),
        };
        let mut lines = vec![
            (
                "compared",
                format!(
                    "{compared} values in {}, to {}; {unmatched} have no counterpart",
                    self.evaluator, self.criterion
                ),
            ),
            ("outputs", format!("{verdict}{}", worst.map(how).unwrap_or_default())),
        ];
        lines.extend(self.notes.iter().map(|note| ("note", printable(note).into_owned())));
        lines.push(("culprit", self.culprit.as_ref().map_or("none".into(), Culprit::to_string)));
        lines
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.table())?;
        self.summary().iter().try_for_each(|(label, text)| writeln!(f, "{label:<10} {text}"))
    }
}
