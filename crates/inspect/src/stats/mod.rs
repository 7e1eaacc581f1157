//! What a model is made of.

mod moments;
mod work;

use std::collections::BTreeMap;
use std::fmt;

use graphlathe_ir::{Dim, Graph, Model, Name, Operator, Tensor, ValueId, Weight};
use graphlathe_rewrite::manager::Size;
use itertools::Itertools;
use rayon::prelude::*;

use crate::table::{Table, figure};
use crate::text::ByteCount;
pub use moments::Fp16Effect;
pub(crate) use moments::Moments;

/// The operators, weights and work of a model.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Stats {
    /// Those in subgraphs and functions too.
    pub nodes: usize,
    /// The elements of all weights.
    pub parameters: usize,
    /// The bytes of all weights.
    pub bytes: usize,
    /// Of matrix products, convolutions and attention, with each named axis taken as 1.
    /// `None` if the model could not run at that size.
    pub multiply_adds: Option<i64>,
    /// The same in terms of the inputs' axes.
    pub multiply_adds_formula: String,
    /// How many such nodes are left out, since their shapes are not known.
    pub uncounted: usize,
    /// The most frequent first.
    pub operators: Vec<OperatorStats>,
    /// Initializers and the tensors of Constant nodes.
    pub weights: Vec<WeightStats>,
}

/// All nodes of one operator.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct OperatorStats {
    /// With its domain.
    pub op: String,
    /// How many there are.
    pub nodes: usize,
    /// The elements of the weights that they read.
    pub parameters: usize,
    /// As for the whole model.
    pub multiply_adds: Option<i64>,
}

/// One weight. The range and the moments are of its finite elements.
#[derive(Clone, Debug, serde::Serialize)]
pub struct WeightStats {
    /// Its name.
    pub name: Name,
    /// Its type in the text form.
    #[serde(rename = "type")]
    pub ty: String,
    /// How many elements it stores.
    pub elements: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The least.
    pub min: Option<f64>,
    /// The greatest.
    pub max: Option<f64>,
    /// The mean.
    pub mean: Option<f64>,
    /// The standard deviation.
    pub std: Option<f64>,
    /// How many are NaN or infinite.
    pub non_finite: usize,
    /// For f32 and bf16.
    pub fp16: Option<Fp16Effect>,
}

/// The elements that a weight or a Constant node stores.
pub(crate) fn stored(graph: &Graph, value: ValueId) -> Option<Tensor> {
    match &graph[value].weight {
        Some(Weight::Dense(tensor)) => Some(tensor.clone()),
        Some(Weight::Sparse(sparse)) => Some(sparse.values.clone()),
        None => graph.constant(value),
    }
}

/// The tensors in the attributes of custom operators and of calls, and those that functions have as defaults.
pub(crate) fn in_calls(model: &Model) -> impl Iterator<Item = (&Name, Tensor)> {
    let nodes = model.graphs().flat_map(|graph| graph.walk().into_iter().map(|node| &graph[node]));
    let attributes =
        nodes.filter(|node| node.op.schema().is_none()).flat_map(|node| node.attributes());
    let attributes =
        attributes.chain(model.functions.iter().flat_map(|function| &function.defaults));
    attributes.flat_map(|attribute| {
        attribute.value.tensors().into_iter().map(|tensor| (&attribute.name, tensor.clone()))
    })
}

impl Stats {
    /// `typed` is the same model with its functions inlined and its types inferred, for the multiply-adds.
    pub fn of(model: &Model, typed: &Graph) -> Stats {
        let mut operators = BTreeMap::<String, OperatorStats>::new();
        for graph in model.graphs() {
            for (op, nodes) in
                graph.walk().into_iter().into_group_map_by(|&node| graph[node].op.to_string())
            {
                let read = nodes.iter().flat_map(|&node| graph[node].operands()).unique();
                let operator = operators.entry(op).or_default();
                operator.nodes += nodes.len();
                operator.parameters +=
                    read.filter_map(|value| Some(stored(graph, value)?.len())).sum::<usize>();
            }
        }
        let work = work::work(typed, Graph::MAIN);
        let total = |wanted: &dyn Fn(&Operator) -> bool| {
            let counts =
                work.iter().filter(|(node, _)| wanted(&typed[*node].op)).flat_map(|part| &part.1);
            counts.map(work::at_unit_sizes).try_fold(0i64, |sum, count| sum.checked_add(count?))
        };
        for (name, operator) in &mut operators {
            operator.multiply_adds =
                total(&|op| name.ends_with(op.name()) && op.to_string() == *name);
        }
        let tensors = model.graphs().flat_map(|graph| {
            graph.values().filter_map(|value| Some((&graph[value].name, stored(graph, value)?)))
        });
        let tensors = tensors.chain(in_calls(model));
        let weights: Vec<_> = tensors
            .collect_vec()
            .par_iter()
            .map(|(name, tensor)| WeightStats::of(name, tensor))
            .collect();
        let operators =
            operators.into_iter().map(|(op, operator)| OperatorStats { op, ..operator });
        let operators =
            operators.sorted_by_key(|operator| std::cmp::Reverse(operator.nodes)).collect_vec();
        Stats {
            nodes: Size::of(model).nodes,
            parameters: weights.iter().map(|weight| weight.elements).sum(),
            bytes: weights.iter().map(|weight| weight.bytes).sum(),
            multiply_adds: total(&|_| true),
            multiply_adds_formula: Dim::sum(work.iter().flat_map(|part| &part.1)).to_string(),
            uncounted: work.iter().filter(|part| part.1.is_none()).count(),
            operators,
            weights,
        }
    }

    /// Whether the multiply-adds are a formula, which fixing the inputs' axes would turn into a number.
    pub fn depends_on_axes(&self) -> bool {
        self.multiply_adds_formula.parse::<i64>().is_err()
    }

    /// A table of weights, in the columns that fit a terminal.
    pub fn weight_table(weights: &[&WeightStats]) -> Table {
        let same = ["type", "min", "max", "mean", "std"].map(|column| (column, column));
        let fp16 = [
            ("fp16.overflow", "overflow"),
            ("fp16.vanish", "vanish"),
            ("fp16.error", "fp16 error"),
            ("name", "name"),
        ];
        Table::of("weights", weights).select(&[&same[..], &fp16[..]].concat())
    }
}

impl WeightStats {
    fn of(name: &Name, tensor: &Tensor) -> WeightStats {
        let moments = Moments::of(tensor);
        let finite = moments.filter(|moments| moments.count > 0);
        WeightStats {
            name: name.clone(),
            ty: tensor.ty().to_string(),
            elements: tensor.len(),
            bytes: tensor.byte_len(),
            min: finite.map(|moments| moments.min),
            max: finite.map(|moments| moments.max),
            mean: finite.map(|moments| moments.mean),
            std: finite.map(|moments| moments.deviation()),
            non_finite: moments.map_or(0, |moments| moments.non_finite),
            fp16: Fp16Effect::on(tensor),
        }
    }

    /// Whether fp16 would change it by more than ordinary rounding does.
    pub fn is_harmed_by_fp16(&self) -> bool {
        self.fp16.is_some_and(|effect| effect.overflow > 0 || effect.error > 1e-3)
    }
}

/// Of the weights, it leaves out the scalars and the small integer ones, unless fp16 would harm them.
impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_notable = |weight: &&WeightStats| {
            let most_to_omit = if weight.fp16.is_some() { 1 } else { 64 };
            weight.is_harmed_by_fp16() || weight.elements > most_to_omit
        };
        writeln!(
            f,
            "{}",
            Stats::weight_table(&self.weights.iter().filter(is_notable).collect_vec())
        )?;
        writeln!(f, "{}", Table::of("operators", &self.operators))?;
        writeln!(f, "nodes          {}", self.nodes)?;
        writeln!(
            f,
            "parameters     {} in {} weights, {}",
            self.parameters,
            self.weights.len(),
            ByteCount(self.bytes as u64)
        )?;
        let formula = &self.multiply_adds_formula;
        match self.multiply_adds.map(|count| figure(count as f64)) {
            Some(count) if !self.depends_on_axes() => write!(f, "multiply-adds  {count}")?,
            Some(count) => write!(f, "multiply-adds  {formula}, or {count} with each axis at 1")?,
            None => write!(f, "multiply-adds  {formula}")?,
        }
        if self.uncounted > 0 {
            write!(f, "; without {} products whose shapes are not known", self.uncounted)?;
        }
        match self
            .weights
            .iter()
            .filter(|weight| weight.is_harmed_by_fp16())
            .collect_vec()
            .as_slice()
        {
            [] => writeln!(f, "\nfp16           no weight would overflow or lose more than 0.1%"),
            harmed => writeln!(
                f,
                "\nfp16           {} weights would overflow or lose more than 0.1%, such as {:?}",
                harmed.len(),
                harmed[0].name
            ),
        }
    }
}
