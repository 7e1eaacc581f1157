//! A model, or the neighbourhood of some of its nodes, as a diagram.

use std::collections::BTreeSet;

use graphlathe_ir::{DType, Dim, Graph, NodeId, Source, User, ValueId};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::find::scope;
use crate::picture::{Diagram, Outline, Shape};
use crate::stats::stored;
use crate::table::figure;
use crate::text::shortened;
use crate::{Category, Error, Pattern};

/// The most characters of a line in a box, and the most weights that a box lists.
const WIDTH: usize = 32;
const WEIGHTS: usize = 4;
/// The most readers of one value that a neighbourhood takes in.
const READERS: usize = 6;
const PORT: &str = "#ffffff";

/// What the colour of a node says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Colouring {
    /// The [`Category`] of its operator.
    #[default]
    Category,
    /// The element type of its result.
    Precision,
}

/// The nodes that `pattern` names, and those that compute or first read the values that it names.
pub fn centres(graph: &Graph, pattern: &Pattern) -> Result<Vec<NodeId>, Error> {
    let nodes_at = |value: ValueId| {
        graph.producer(value).map_or_else(|| graph.consumers(value).collect(), |node| vec![node])
    };
    let centres = pattern.results(graph).into_iter().flat_map(nodes_at).unique().collect_vec();
    if centres.is_empty() {
        return Err(Error::NothingToDraw { pattern: pattern.clone() });
    }
    Ok(centres)
}

/// Every node, with its weights inside its box.
pub fn whole(graph: &Graph, colouring: Colouring) -> Diagram {
    Drawing::draw(graph, colouring, &graph.walk(), &[], true)
}

/// The nodes up to `depth` steps before and after `centres`, which are marked.
pub fn around(graph: &Graph, colouring: Colouring, centres: &[NodeId], depth: usize) -> Diagram {
    let before = |node: NodeId| {
        graph[node].operands().filter_map(|value| graph.producer(value)).collect_vec()
    };
    let after = |node: NodeId| {
        graph[node]
            .results()
            .flat_map(|value| graph.consumers(value).sorted().dedup().take(READERS))
            .collect_vec()
    };
    let mut near: FxHashSet<NodeId> = centres.iter().copied().collect();
    for step in [&before as &dyn Fn(NodeId) -> Vec<NodeId>, &after] {
        let mut front = centres.to_vec();
        let mut seen = FxHashSet::default();
        for _ in 0..depth.min(graph.node_capacity()) {
            front = front.into_iter().flat_map(step).filter(|&node| seen.insert(node)).collect();
        }
        near.extend(seen);
    }
    let goals = near.iter().sorted().flat_map(|&node| graph[node].results());
    let nodes = graph
        .needed_for(goals, |value| graph.producer(value).is_none_or(|node| !near.contains(&node)));
    Drawing::draw(graph, colouring, &nodes, centres, false)
}

struct Drawing<'a> {
    graph: &'a Graph,
    colouring: Colouring,
    diagram: Diagram,
    /// The box that each value comes out of.
    sources: FxHashMap<ValueId, usize>,
    legend: BTreeSet<(&'static str, &'static str)>,
}

impl<'a> Drawing<'a> {
    fn draw(
        graph: &'a Graph,
        colouring: Colouring,
        nodes: &[NodeId],
        marked: &[NodeId],
        is_whole: bool,
    ) -> Diagram {
        let mut drawing = Drawing {
            graph,
            colouring,
            diagram: Diagram::default(),
            sources: FxHashMap::default(),
            legend: BTreeSet::new(),
        };
        if is_whole {
            let inputs = graph.inputs().iter().map(|port| port.value());
            for input in inputs.filter(|&input| graph[input].weight.is_none()) {
                drawing.source(input);
            }
        }
        let marked: FxHashSet<_> = marked.iter().collect();
        for &node in nodes.iter().filter(|&&node| graph[node].constant().is_none()) {
            drawing.node(node, marked.contains(&node), is_whole);
        }
        let is_output = |value: &ValueId| {
            graph[*value].uses().iter().any(|used| used.user == User::Block(Graph::MAIN))
        };
        let outputs = if is_whole {
            graph.outputs().iter().map(|port| port.value()).collect_vec()
        } else {
            drawing.sources.keys().copied().filter(is_output).sorted().collect()
        };
        for output in outputs {
            let source = drawing.source(output);
            let port = drawing.port(output, Outline::Round);
            drawing.diagram.connect(source, port, "");
        }
        drawing.diagram.legend = drawing
            .legend
            .iter()
            .map(|(word, colour)| (colour.to_string(), word.to_string()))
            .collect();
        drawing.diagram
    }

    fn port(&mut self, value: ValueId, outline: Outline) -> usize {
        let own = &self.graph[value];
        let lines = vec![shortened(&own.name, WIDTH), self.type_line(value)];
        self.diagram.add_shape(Shape {
            lines,
            fill: PORT.into(),
            tooltip: format!("{} {}", own.name, own.ty),
            outline,
        })
    }

    fn type_line(&self, value: ValueId) -> String {
        let line = self.graph[value].ty.to_string().replace(", ", ",");
        if line.chars().count() > WIDTH {
            line.chars().take(WIDTH - 1).chain(['…']).collect()
        } else {
            line
        }
    }

    /// A value whose node is not in the picture gets a box with a broken line.
    fn source(&mut self, value: ValueId) -> usize {
        if !self.sources.contains_key(&value) {
            let port = self.port(
                value,
                if self.graph[value].source() == Source::Input {
                    Outline::Round
                } else {
                    Outline::Dashed
                },
            );
            self.sources.insert(value, port);
        }
        self.sources[&value]
    }

    fn node(&mut self, id: NodeId, is_marked: bool, is_whole: bool) {
        let graph = self.graph;
        let node = &graph[id];
        let (weights, mut read): (Vec<_>, Vec<_>) =
            node.operands().partition(|&value| stored(graph, value).is_some());
        if is_whole {
            let yielded = node.blocks().flat_map(|block| graph[block].outputs());
            read.extend(yielded.map(|port| port.value()));
        }
        let sources = read.into_iter().unique().map(|value| self.source(value)).collect_vec();

        let mut lines = vec![shortened(&node.op.to_string(), WIDTH)];
        // An exporter's arithmetic on shapes is half of a graph, and all that matters of it is the result.
        if !is_marked
            && let Some(result) = node.output(0)
            && let Some(sizes) = &graph[result].contents
            && sizes.iter().all(Dim::is_known)
        {
            lines.push(shortened(&format!("= {}", sizes.iter().format(",")), WIDTH));
        } else {
            lines.push(shortened(graph.label(id), WIDTH));
            for &weight in weights.iter().take(WEIGHTS) {
                lines.push(format!("with {}", self.weight_line(weight)));
            }
            for result in node.results().take(WEIGHTS) {
                lines.push(format!("→ {}", self.type_line(result)));
            }
        }
        if let Some(innermost) = scope(graph, node.block()).last() {
            let attribute = innermost.split(' ').next().unwrap_or_default();
            lines.push(shortened(&format!("in {attribute}"), WIDTH));
        }
        let (word, fill) = self.colour(id);
        self.legend.insert((word, fill));
        let results = node
            .results()
            .map(|value| format!("{:?} {}", graph[value].name, graph[value].ty))
            .join(", ");
        let tooltip = format!("{} gives {results}", graph.describe(id));
        let outline = if is_marked { Outline::Marked } else { Outline::Plain };
        let own = self.diagram.add_shape(Shape { lines, fill: fill.into(), tooltip, outline });
        for source in sources {
            self.diagram.connect(source, own, "");
        }
        self.sources.extend(node.results().map(|value| (value, own)));
    }

    /// The elements of a tiny weight, and the type of another.
    fn weight_line(&self, value: ValueId) -> String {
        let Some(tensor) = stored(self.graph, value) else { return String::new() };
        let number =
            |x: f64| if x.fract() == 0.0 && x.abs() < 1e6 { x.to_string() } else { figure(x) };
        if tensor.len() <= WEIGHTS
            && let Some(elements) = tensor.to_f64s()
        {
            let elements = elements.into_iter().map(number).join(",");
            return if tensor.shape().is_empty() { elements } else { format!("[{elements}]") };
        }
        tensor.ty().to_string().replace(", ", ",")
    }

    fn colour(&self, node: NodeId) -> (&'static str, &'static str) {
        let category = Category::of(&self.graph[node].op);
        let dtype = self.graph[node].results().find_map(|value| self.graph[value].ty.leaf_dtype());
        match (self.colouring, dtype) {
            (Colouring::Category, _) => (category.name(), category.colour()),
            (_, Some(DType::F32)) => ("fp32", "#fac690"),
            (_, Some(DType::F16)) => ("fp16", "#a9cbf0"),
            (_, Some(DType::BF16)) => ("bf16", "#b4e0b8"),
            (_, Some(DType::F64)) => ("fp64", "#f6b9ae"),
            (_, Some(dtype)) if (1..=8).contains(&dtype.bits()) && dtype != DType::Bool => {
                ("8 bits or fewer", "#cdb8f0")
            }
            _ => ("not float", "#e6e8eb"),
        }
    }
}
