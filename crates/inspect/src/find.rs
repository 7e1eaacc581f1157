//! Where a value comes from, and where it goes.

use std::fmt;

use graphlathe_ir::{BlockId, Graph, Model, Name, NodeId, Source, User, ValueId};
use itertools::Itertools;

use crate::Pattern;

/// One value.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Hit {
    /// Its name.
    pub name: Name,
    /// Its type in the text form.
    #[serde(rename = "type")]
    pub ty: String,
    /// The function and the subgraphs that it is in; empty for the main graph.
    pub scope: String,
    /// `input`, `weight`, `nothing`, or the node that computes it.
    pub producer: String,
    /// What that node reads.
    pub operands: Vec<Name>,
    /// The nodes that read it, and `output` if a graph gives it.
    pub consumers: Vec<String>,
    /// Whether a graph around its own has another value of this name.
    pub shadows: bool,
}

/// The values that `patterns` name and the results of the nodes that they name; with no pattern, all.
pub fn find(model: &Model, patterns: &[Pattern], only_shadows: bool) -> Vec<Hit> {
    let bodies = model
        .functions
        .iter()
        .map(|function| (Some(format!("function {}", function.op)), &function.body));
    let in_graph = |(function, graph): (Option<String>, &Graph)| {
        let by_name = graph.values().into_group_map_by(|&value| &graph[value].name);
        let shadows = |value: ValueId| {
            let outer = || graph.ancestors(graph[value].block()).skip(1);
            let is_hidden = |other: &ValueId| outer().contains(&graph[*other].block());
            outer().next().is_some()
                && !graph[value].name.is_empty()
                && by_name[&graph[value].name].iter().any(is_hidden)
        };
        let values = match patterns {
            [] => graph.values().collect_vec(),
            _ => patterns.iter().flat_map(|pattern| pattern.results(graph)).unique().collect(),
        };
        let values = values.into_iter().filter(|&value| !only_shadows || shadows(value));
        values.map(|value| hit(graph, function.as_deref(), value, shadows(value))).collect_vec()
    };
    std::iter::once((None, &model.graph)).chain(bodies).flat_map(in_graph).collect()
}

/// Such as `then_branch of If "choice"`, from the outside in.
pub(crate) fn scope(graph: &Graph, block: BlockId) -> Vec<String> {
    let step = |block: BlockId| {
        let owner = graph[block].owner()?;
        let attribute = graph[owner]
            .attributes()
            .iter()
            .find(|attribute| attribute.value.blocks().contains(&block))?;
        Some(format!("{} of {}", attribute.name.escape_debug(), graph.describe(owner)))
    };
    let mut steps = graph.ancestors(block).filter_map(step).collect_vec();
    steps.reverse();
    steps
}

fn hit(graph: &Graph, function: Option<&str>, value: ValueId, shadows: bool) -> Hit {
    let own = &graph[value];
    let consumer = |user: User| match user {
        User::Node(node) => graph.describe(node),
        User::Block(_) => "output".into(),
    };
    let operands = |node: NodeId| graph[node].operands().map(|value| graph[value].name.clone());
    let users = own.uses().iter().map(|used| used.user).unique();
    let users = users
        .sorted_by_key(|user| if let User::Node(node) = user { node.index() } else { usize::MAX });
    Hit {
        name: own.name.clone(),
        ty: own.ty.to_string(),
        scope: function.map(String::from).into_iter().chain(scope(graph, own.block())).join(" > "),
        producer: match own.source() {
            Source::Input => "input".into(),
            Source::Constant => "weight".into(),
            Source::Node(node) => graph.describe(node),
            Source::Missing | Source::Removed => "nothing".into(),
        },
        operands: graph.producer(value).into_iter().flat_map(operands).collect(),
        consumers: users.map(consumer).collect(),
        shadows,
    }
}

impl fmt::Display for Hit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:?} {}", self.name, self.ty)?;
        if !self.scope.is_empty() {
            let hides = if self.shadows { ", where it shadows an outer value" } else { "" };
            writeln!(f, "  in    {}{hides}", self.scope)?;
        }
        match self.operands.as_slice() {
            [] => writeln!(f, "  from  {}", self.producer)?,
            operands => {
                writeln!(f, "  from  {} of {:?}", self.producer, operands.iter().format(", "))?
            }
        }
        self.consumers.iter().try_for_each(|consumer| writeln!(f, "  to    {consumer}"))
    }
}
