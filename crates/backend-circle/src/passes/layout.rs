//! Moves the graph to the layout of Circle's operators.
//!
//! A region is a connected set of nodes that work in any order of axes. Each of Circle's operators
//! on images stands between two transposes, so a region of a CNN has transposes all around it. A
//! region takes on the order of one of those if that leaves less data to be moved. Deciding for
//! whole regions is what carries a layout across residual connections, in either direction.

use graphlathe_ir::{Graph, Model, NodeId, Op, Tensor, ValueId, attrs, op};
use graphlathe_rewrite::matchers::reshapes::{regrouped_from, with_rank};
use graphlathe_rewrite::matchers::slices::cuts;
use graphlathe_rewrite::matchers::transposes::{compose, permutation, transposed};
use graphlathe_rewrite::{Context, Error, Legality, Matching, OrDecline, Patch, Rewrite, engine};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::emit::{count, inverse, is_weight, sizes, transpose};
use super::kernels::kernel;
use super::regroup::{around_reshape, cancel, runs};

pub const REWRITE: &str = "change-layout";

/// How many orders are tried for one region, which keeps the pass linear.
const MAX_ORDERS: usize = 4;
/// What starting a transpose costs, in elements moved. A mere reshape costs 1.
const OVERHEAD: i64 = 64;

pub fn run(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    let graph = &mut model.graph;
    for nodes in regions(graph) {
        let Some(order) = Region::new(graph, &nodes).best_order() else { continue };
        if context.permit(REWRITE, || graph.describe(nodes[0])) {
            nodes.into_iter().for_each(|node| move_node(graph, &context.legality, node, &order));
        }
    }
    Ok(())
}

/// The rank of a node's results, if it can be restated for any order of their axes.
fn free_rank(graph: &Graph, id: NodeId) -> Option<usize> {
    let node = &graph[id];
    let rank = |value: ValueId| sizes(graph, value).ok().map(|sizes| sizes.len());
    let own = rank(node.output(0)?).filter(|&rank| rank > 1)?;
    let is_known = |input: usize| graph.constant_ints(id, input).is_ok_and(|ints| ints.is_some());
    let is_free = match node.kind() {
        Op::Concat | Op::Expand => true,
        Op::Split => node.outputs().iter().all(|part| part.and_then(rank).is_some()),
        Op::ArgMax | Op::ArgMin => node.flag("keepdims"),
        Op::Gather => rank(node.input(1)?) == Some(1),
        Op::Pad => is_known(1) && node.input(3).is_none(),
        Op::Tile => is_known(1),
        Op::Slice => runs(graph, id).is_ok(),
        Op::DequantizeLinear | Op::QuantizeLinear => {
            graph.item(node.input(1)?).is_some() && !is_weight(graph, node.input(0)?)
        }
        kind if kind.is_reduction() => node.flag("keepdims") && is_known(1),
        kind => is_pointwise(kind),
    };
    is_free.then_some(own)
}

/// Whether a kernel computes each element from those at the same place.
pub fn is_pointwise(kind: Op) -> bool {
    let others = [Op::GreaterOrEqual, Op::LessOrEqual, Op::Mod];
    kind == Op::Clip || (kernel(kind).is_some() && kind.is_elementwise()) || others.contains(&kind)
}

/// The operands that have a layout, with their positions.
fn laid_out(graph: &Graph, node: NodeId) -> Vec<(usize, ValueId)> {
    let pointwise = is_pointwise(graph[node].kind());
    let data = if pointwise || graph[node].kind() == Op::Concat { usize::MAX } else { 1 };
    let operands = graph[node].inputs().iter().enumerate().take(data);
    let operands = operands.filter_map(|(index, value)| Some((index, (*value)?)));
    let is_number = |value: ValueId| sizes(graph, value).is_ok_and(|sizes| count(&sizes) == 1);
    operands.filter(|&(_, value)| !(pointwise && is_number(value))).collect()
}

/// The nodes of each region, in the order of the graph.
fn regions(graph: &Graph) -> Vec<Vec<NodeId>> {
    let nodes = graph.nodes(Graph::MAIN).collect_vec();
    let mut ranks = vec![None; graph.node_capacity()];
    nodes.iter().for_each(|&node| ranks[node.index()] = free_rank(graph, node));
    let mut neighbours = vec![Vec::new(); graph.node_capacity()];
    // The readers of one transpose belong together too, since it goes only if all of them move.
    let mut first_readers = FxHashMap::default();
    for &node in nodes.iter().filter(|node| ranks[node.index()].is_some()) {
        let neighbour = |(_, x): (usize, ValueId)| match transposed(graph, x) {
            Some(_) => Some(*first_readers.entry(x).or_insert(node)),
            None => graph.producer(x),
        };
        let others = laid_out(graph, node).into_iter().filter_map(neighbour);
        for other in others.filter(|other| ranks[other.index()] == ranks[node.index()]) {
            neighbours[node.index()].push(other);
            neighbours[other.index()].push(node);
        }
    }
    let mut region_of = vec![None; graph.node_capacity()];
    let mut regions: Vec<Vec<NodeId>> = Vec::new();
    for &node in nodes.iter().filter(|node| ranks[node.index()].is_some()) {
        let region = region_of[node.index()].unwrap_or(regions.len());
        regions.resize(regions.len().max(region + 1), Vec::new());
        regions[region].push(node);
        let mut pending = vec![node];
        while let Some(member) = pending.pop() {
            region_of[member.index()] = Some(region);
            pending.append(&mut neighbours[member.index()]);
        }
    }
    regions
}

struct Region<'a> {
    graph: &'a Graph,
    members: FxHashSet<NodeId>,
    /// What it reads from outside, but for weights, which are transposed once and for all.
    inputs: Vec<ValueId>,
    results: Vec<ValueId>,
}

impl<'a> Region<'a> {
    fn new(graph: &'a Graph, nodes: &[NodeId]) -> Region<'a> {
        let members: FxHashSet<_> = nodes.iter().copied().collect();
        let is_input = |&value: &ValueId| {
            !is_weight(graph, value) && graph.producer(value).is_none_or(|x| !members.contains(&x))
        };
        let operands = nodes.iter().flat_map(|&node| laid_out(graph, node));
        let inputs = operands.map(|(_, value)| value).filter(is_input).unique().collect();
        let results = nodes.iter().flat_map(|&node| graph[node].results()).collect();
        Region { graph, members, inputs, results }
    }

    /// The order of axes in which the region is cheaper than it is now.
    fn best_order(&self) -> Option<Vec<i64>> {
        let graph = self.graph;
        let rank = graph.rank(*self.results.first()?).ok()?;
        let before = self.inputs.iter().filter_map(|&x| Some(inverse(&transposed(graph, x)?.1)));
        let users = self.results.iter().flat_map(|&result| graph.consumers(result));
        let after = users.filter_map(|user| permutation(graph, user));
        let orders = before.chain(after).filter(|order| order.len() as i64 == rank);
        // The first of equally cheap orders wins, and so nothing changes without a gain.
        let orders = std::iter::once((0..rank).collect()).chain(orders.unique().take(MAX_ORDERS));
        orders.min_by_key(|order| self.cost(order)).filter(|order| !order.is_sorted())
    }

    /// What the transposes around the region cost if it has its axes in `order`.
    fn cost(&self, order: &[i64]) -> i64 {
        let inputs = self.inputs.iter().map(|&input| self.entering(input, order));
        inputs.chain(self.results.iter().map(|&result| self.leaving(result, order))).sum()
    }

    /// The users of `value` outside the region, with `None` for an output of the model.
    fn outsiders(&self, value: ValueId) -> impl Iterator<Item = Option<NodeId>> {
        let users = self.graph[value].uses().iter().map(|used| used.node());
        users.filter(|user| user.is_none_or(|user| !self.members.contains(&user)))
    }

    fn entering(&self, input: ValueId, order: &[i64]) -> i64 {
        let graph = self.graph;
        let Some((source, first)) = transposed(graph, input).filter(|t| t.1.len() == order.len())
        else {
            let far = regrouped_from(graph, input)
                .and_then(|x| Some((x, inverse(&transposed(graph, x)?.1))));
            return if self.cancels(input, order, far) { 0 } else { moving(graph, input, order) };
        };
        if graph.producer(source).is_some_and(|node| self.members.contains(&node)) {
            // It leads from the region back into it, and both of its ends move.
            let stored = compose(&sizes(graph, source).unwrap_or_default(), order);
            return cost(&stored, &compose(&compose(&inverse(order), &first), order));
        }
        let stays = self.outsiders(input).next().is_some();
        match stays && order.is_sorted() {
            true => 0,
            false => moving(graph, source, &compose(&first, order)),
        }
    }

    fn leaving(&self, result: ValueId, order: &[i64]) -> i64 {
        let graph = self.graph;
        let unchanged = || (0..order.len() as i64).collect();
        let wanted = |user: Option<NodeId>| {
            user.and_then(|user| permutation(graph, user)).unwrap_or_else(unchanged)
        };
        let shape = sizes(graph, result).unwrap_or_default();
        let stored = compose(&shape, order);
        let from_stored = |wanted: Vec<i64>| cost(&stored, &compose(&inverse(order), &wanted));
        let is_paid = |user: &Option<NodeId>| {
            let moved = user.filter(|&user| graph[user].kind() == Op::Transpose);
            let moved = moved.and_then(|user| graph[user].output(0));
            if moved.is_some_and(|moved| self.outsiders(moved).next().is_none()) {
                return false;
            }
            let far = user.and_then(|user| transposed_next(graph, user));
            !self.cancels(
                result,
                order,
                far.and_then(|(x, next)| Some((x, permutation(graph, next)?))),
            )
        };
        self.outsiders(result).filter(is_paid).map(wanted).unique().map(from_stored).sum()
    }

    /// Whether the transpose that `order` needs at `value` would cancel one that lies across a
    /// reshape. `far` is the value on that side, and the order that leads on from it.
    fn cancels(&self, value: ValueId, order: &[i64], far: Option<(ValueId, Vec<i64>)>) -> bool {
        let own = sizes(self.graph, value).ok().filter(|own| own.len() == order.len());
        let far = far.and_then(|(far, onward)| Some((sizes(self.graph, far).ok()?, onward)));
        own.zip(far).filter(|_| !order.is_sorted()).is_some_and(|(own, (far, onward))| {
            cancel(&compose(&own, order), &inverse(order), &far, &onward)
        })
    }
}

/// The result of `node`, if that is a reshape which only a Transpose reads, and that Transpose.
fn transposed_next(graph: &Graph, node: NodeId) -> Option<(ValueId, NodeId)> {
    let reshaped = graph[node].output(0).filter(|_| graph[node].kind() == Op::Reshape)?;
    Some((reshaped, graph.only_used_by(reshaped, Op::Transpose)?))
}

/// The cost of putting the axes of `value` in `order`, which may have more axes than it.
fn moving(graph: &Graph, value: ValueId, order: &[i64]) -> i64 {
    let own = sizes(graph, value).unwrap_or_default();
    cost(&[vec![1; order.len().saturating_sub(own.len())], own].concat(), order)
}

fn cost(shape: &[i64], order: &[i64]) -> i64 {
    let long_axes = order.iter().filter(|&&axis| shape.get(axis as usize) != Some(&1));
    match (order.is_sorted(), long_axes.is_sorted()) {
        (true, _) => 0,
        (_, true) => 1,
        _ => count(shape) + OVERHEAD,
    }
}

/// Restates a node between transposes, and merges those with any that they meet.
fn move_node(graph: &mut Graph, legality: &Legality, node: NodeId, order: &[i64]) {
    let (operands, results) = (laid_out(graph, node), graph[node].results().collect_vec());
    engine::once(graph, legality, node, REWRITE, |patch, node| restate(patch, node, order));
    let readers = operands.iter().flat_map(|&(_, x)| graph.only_used_by(x, Op::Transpose));
    for reader in readers.unique().collect_vec() {
        engine::once(graph, legality, reader, REWRITE, around_reshape);
    }
    let merge = |patch: &mut Patch<'_>, user: NodeId| {
        let ([x], order) = (patch.operands(user)?, permutation(patch, user).or_no_match()?);
        let merged = transpose(patch, x, &order);
        patch.finish(merged)
    };
    for user in results.iter().flat_map(|&result| graph.consumers(result)).collect_vec() {
        if let Some((_, next)) = transposed_next(graph, user) {
            engine::once(graph, legality, next, REWRITE, around_reshape);
        } else if !graph[user].is_removed() {
            engine::once(graph, legality, user, REWRITE, merge);
        }
    }
}

fn restate(patch: &mut Patch<'_>, id: NodeId, order: &[i64]) -> Rewrite {
    let (node, result, back) = (patch[id].clone(), patch.result(id)?, inverse(order));
    let mut inputs = Vec::new();
    for (index, operand) in laid_out(patch, id) {
        let aligned = with_rank(patch, operand, order.len() as i64)?;
        inputs.push((index, transpose(patch, aligned, order)));
    }
    let rank = order.len() as i64;
    let moved = |axis: i64| back[axis.rem_euclid(rank) as usize];
    let argument = patch.constant_ints(id, 1).ok().flatten().unwrap_or_default();
    let mut arguments = Vec::new();
    let mut attributes = Vec::new();
    match node.kind() {
        Op::ArgMax | Op::ArgMin | Op::Concat | Op::Gather | Op::Split => {
            attributes = attrs![axis = moved(node.int("axis").unwrap_or(0))];
        }
        Op::Expand => arguments.push((1, compose(&sizes(patch, result)?, order))),
        Op::Pad | Op::Tile => {
            let each_side = argument.chunks(order.len()).flat_map(|side| compose(side, order));
            arguments.push((1, each_side.collect()));
        }
        Op::Slice => {
            let (_, cuts) = cuts(patch, id).or_no_match()?;
            arguments.push((3, cuts.iter().map(|cut| moved(cut.axis)).collect()));
        }
        kind if kind.is_reduction() => {
            arguments.push((1, argument.into_iter().map(moved).collect()));
        }
        _ => {}
    }
    for (index, list) in arguments {
        // A Slice's axes have the type of its starts, and the other lists that of the old one.
        let dtype = patch.dtype(node.input(1).or_no_match()?)?;
        let list = Tensor::from_i64s(dtype, &[list.len()], list).or_no_match()?;
        inputs.push((index, patch.add_constant(list)));
    }
    let results = patch.emit_like_all(id, &inputs, attributes).into_iter();
    let restored = results.map(|result| {
        let aligned = with_rank(patch, result, rank).ok()?;
        Some(op!(patch, Transpose(aligned; perm = back.clone())))
    });
    let restored = restored.collect_vec();
    patch.finish_all(&restored)
}
