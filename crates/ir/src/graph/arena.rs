//! The graph itself, and the questions that it answers.

use std::ops::{Index, IndexMut};
use std::sync::LazyLock;

use super::block::{Block, Port};
use super::node::Node;
use super::value::{Source, User, Value, Weight};
use crate::{BlockId, Constraints, Dim, Name, NodeId, Origin, Tensor, ValueId};

/// Public fields of nodes, values and blocks are free to change. Structure changes only through
/// the graph's methods, which keep definitions, uses and order consistent.
#[derive(Clone, Debug)]
pub struct Graph {
    pub(super) nodes: Vec<Node>,
    pub(super) values: Vec<Value>,
    pub(super) blocks: Vec<Block>,
    pub(super) links: Vec<Link>,
    /// How many symbols inference has made up.
    pub(crate) fresh_symbols: u64,
}

/// A node's neighbours in the order of its block.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Link {
    pub(super) previous: Option<NodeId>,
    pub(super) next: Option<NodeId>,
}

macro_rules! index_arenas {
    ($($id:ident => $entity:ident in $arena:ident),*) => {$(
        impl Index<$id> for Graph {
            type Output = $entity;

            fn index(&self, id: $id) -> &$entity {
                &self.$arena[id.index()]
            }
        }

        impl IndexMut<$id> for Graph {
            fn index_mut(&mut self, id: $id) -> &mut $entity {
                &mut self.$arena[id.index()]
            }
        }
    )*};
}

index_arenas!(NodeId => Node in nodes, ValueId => Value in values, BlockId => Block in blocks);

impl Default for Graph {
    fn default() -> Graph {
        let blocks = vec![Block::default()];
        Graph { nodes: Vec::new(), values: Vec::new(), blocks, links: Vec::new(), fresh_symbols: 0 }
    }
}

impl Graph {
    /// The outermost block.
    pub const MAIN: BlockId = BlockId::new(0);

    /// One more than the largest index of any node, for sizing side tables.
    pub fn node_capacity(&self) -> usize {
        self.nodes.len()
    }

    /// One more than the largest index of any value.
    pub fn value_capacity(&self) -> usize {
        self.values.len()
    }

    /// Makes room for this many more nodes and values, and for some that rewrites will add.
    pub fn reserve(&mut self, nodes: usize, values: usize) {
        self.nodes.reserve(nodes + nodes / 2);
        self.links.reserve(nodes + nodes / 2);
        self.values.reserve(values + values / 2);
    }

    /// Every value that has not been removed, oldest first.
    pub fn values(&self) -> impl Iterator<Item = ValueId> {
        (0..self.values.len()).map(ValueId::new).filter(|&value| self.has_value(value))
    }

    /// Whether `value` exists here and has not been removed. It may come from a clone of this
    /// graph.
    pub fn has_value(&self, value: ValueId) -> bool {
        self.values.get(value.index()).is_some_and(|value| value.source != Source::Removed)
    }

    /// The inputs of the main block, those with a default too.
    pub fn inputs(&self) -> &[Port] {
        self[Graph::MAIN].inputs()
    }

    /// The outputs of the main block.
    pub fn outputs(&self) -> &[Port] {
        self[Graph::MAIN].outputs()
    }

    /// The constants and the inputs with defaults of one block.
    pub fn weights(&self, block: BlockId) -> impl Iterator<Item = (ValueId, &Weight)> {
        self[block].weights.iter().filter_map(|&value| Some((value, self[value].weight.as_ref()?)))
    }

    /// The node that defines `value`.
    pub fn producer(&self, value: ValueId) -> Option<NodeId> {
        match self[value].source {
            Source::Node(node) => Some(node),
            _ => None,
        }
    }

    /// The nodes that read `value`, once for each use.
    pub fn consumers(&self, value: ValueId) -> impl Iterator<Item = NodeId> {
        self[value].uses.iter().filter_map(|used| used.node())
    }

    /// The node that makes the only use of `value`.
    pub fn only_consumer(&self, value: ValueId) -> Option<NodeId> {
        match self[value].uses() {
            [only] => only.node(),
            _ => None,
        }
    }

    /// Whether some block gives `value` as an output.
    pub fn is_output(&self, value: ValueId) -> bool {
        self[value].uses.iter().any(|used| used.node().is_none())
    }

    /// Whether `value` is an input or output of the main block, so that its name matters.
    pub fn is_interface(&self, value: ValueId) -> bool {
        let value = &self[value];
        (value.source == Source::Input && value.block == Graph::MAIN)
            || value.uses.iter().any(|used| used.user == User::Block(Graph::MAIN))
    }

    /// The data of a dense constant or of a Constant node. An input's default is not constant.
    pub fn constant(&self, value: ValueId) -> Option<Tensor> {
        match (self[value].source, &self[value].weight) {
            (Source::Constant, Some(Weight::Dense(tensor))) => Some(tensor.clone()),
            (Source::Node(node), _) => self[node].constant(),
            _ => None,
        }
    }

    /// The elements of an integer or bool value, if they are the same on every run.
    pub fn ints(&self, value: ValueId) -> Option<Vec<i64>> {
        match &self[value].contents {
            Some(contents) => contents.iter().map(Dim::fixed).collect(),
            None => self.constant(value)?.to_i64s(),
        }
    }

    /// What inference has learnt about the sizes of the inputs, for the runs that reach `block`.
    pub fn constraints(&self, block: BlockId) -> &Constraints {
        static NONE: LazyLock<Constraints> = LazyLock::new(Constraints::default);
        self.ancestors(block).find_map(|block| self[block].constraints.as_deref()).unwrap_or(&NONE)
    }

    /// The block in which a use happens.
    pub(crate) fn block_of(&self, user: User) -> BlockId {
        match user {
            User::Node(node) => self[node].block(),
            User::Block(block) => block,
        }
    }

    /// `block`, then each block around it.
    pub fn ancestors(&self, block: BlockId) -> impl Iterator<Item = BlockId> {
        std::iter::successors(Some(block), |&block| Some(self[self[block].owner?].block()))
    }

    /// The branch that an If takes on every run that ends without an error, if that is known.
    pub fn taken_branch(&self, node: NodeId) -> Option<BlockId> {
        let then = self[node].body("then_branch")?;
        let otherwise = self[node].body("else_branch")?;
        match self.ints(self[node].input(0)?).as_deref() {
            Some([0]) => Some(otherwise),
            Some([_]) => Some(then),
            _ if self[then].always_fails == self[otherwise].always_fails => None,
            _ if self[then].always_fails => Some(otherwise),
            _ => Some(then),
        }
    }

    /// The node's name, or else that of its first result.
    pub fn label(&self, node: NodeId) -> &Name {
        let node = &self[node];
        let results = node.results().map(|value| &self[value].name);
        std::iter::once(&node.name)
            .chain(results)
            .find(|name| !name.is_empty())
            .unwrap_or(&node.name)
    }

    /// The node as messages name it: `Add "encoder/add"`.
    pub fn describe(&self, node: NodeId) -> String {
        let named = format!("{} {:?}", self[node].op, self.label(node));
        match &self[node].origin.as_ref().and_then(|origin| origin.line.as_ref()) {
            Some(line) => format!("{named} ({})", line.escape_debug()),
            None => named,
        }
    }

    /// Where the node came from. One that no rule has made is its own source.
    pub fn origin(&self, node: NodeId) -> Origin {
        let mut origin = self[node].origin.as_deref().cloned().unwrap_or_default();
        if origin.rule.is_none() {
            origin.sources = vec![self.label(node).clone()];
            origin.ops = vec![self[node].op.name().into()];
        }
        origin
    }
}
