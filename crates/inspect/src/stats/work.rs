//! How many multiply-adds a node's products take.

use std::collections::BTreeMap;

use graphlathe_ir::infer::is_fresh;
use graphlathe_ir::{BlockId, Dim, Graph, NodeId, Op};
use itertools::Itertools;

/// The products of some nodes; `None` for a node whose shapes are not known well enough.
pub(super) type Work = Vec<(NodeId, Option<Dim>)>;

/// A count with every named axis taken as 1, unless that is too short for the node, as for an unpadded convolution.
pub(super) fn at_unit_sizes(count: &Dim) -> Option<i64> {
    if let Some(count) = count.fixed() {
        return Some(count);
    }
    let count = count.substitute(&|_| Some(Dim::Fixed(1))).fixed()?;
    if count > 0 { Some(count) } else { None }
}

/// An If counts as its more expensive branch, and the body of a loop counts once.
pub(super) fn work(graph: &Graph, block: BlockId) -> Work {
    let mut all = Work::new();
    for node in graph.nodes(block) {
        let total = |work: &Work| {
            work.iter()
                .flat_map(|part| &part.1)
                .map(|count| at_unit_sizes(count).unwrap_or(0) as f64)
                .sum::<f64>()
        };
        let bodies = graph[node].blocks().map(|body| work(graph, body));
        all.extend(bodies.max_by(|a, b| total(a).total_cmp(&total(b))).into_iter().flatten());
        let op = graph[node].op.id();
        if op.is_any_product() || op.is_any_attention() {
            all.push((node, multiply_adds(graph, node).filter(is_in_terms_of_inputs)));
        }
    }
    all
}

fn is_in_terms_of_inputs(count: &Dim) -> bool {
    let mut known = count.is_known();
    count.for_each_symbol(&mut |symbol| known &= !is_fresh(symbol));
    known
}

fn multiply_adds(graph: &Graph, id: NodeId) -> Option<Dim> {
    let node = &graph[id];
    let shape = |input: usize| graph[node.input(input)?].ty.shape();
    let elements = |input: usize| Some(Dim::product(shape(input)?));
    let from_back = |input: usize, back: usize| shape(input)?.iter().rev().nth(back);
    let per_filter = |input: usize| Some(Dim::product(shape(input)?.get(1..)?));
    let results = || Some(Dim::product(graph[node.output(0)?].ty.shape()?));
    let past = |input: usize| from_back(input, 1).cloned().unwrap_or(Dim::Fixed(0));
    // Scores cost the queries' elements for each key, and the weighted sum the result's.
    let attention = |queries: Dim, keys: Dim| Some((queries + &results()?) * &keys);
    match node.op.id() {
        Op::Gemm | Op::MsFusedGemm | Op::MsFusedMatMul => {
            Some(results()? * from_back(0, usize::from(node.flag("transA")))?)
        }
        op if op.is_matmul() => Some(results()? * from_back(0, 0)?),
        Op::Conv | Op::ConvInteger | Op::DeformConv | Op::MsFusedConv => {
            Some(results()? * &per_filter(1)?)
        }
        Op::QLinearConv | Op::MsQLinearConv => Some(results()? * &per_filter(3)?),
        Op::ConvTranspose => Some(elements(0)? * &per_filter(1)?),
        op if op.is_recurrent() => {
            Some(Dim::product(shape(0)?.get(..2)?) * &(elements(1)? + &elements(2)?))
        }
        Op::Attention => attention(elements(0)?, past(4) + from_back(1, 1)?),
        Op::MsMultiHeadAttention => attention(elements(0)?, past(6) + from_back(1, 1)?),
        Op::MsAttention => {
            let projections = Dim::product(shape(0)?.get(..2)?) * &elements(1)?;
            Some(projections + &attention(results()?, past(4) + from_back(0, 1)?)?)
        }
        Op::Einsum => of_einsum(graph, id),
        _ => None,
    }
}

/// The product of the sizes of all letters, and of the axes that dots stand for. With more than two
/// operands the count depends on the order of the products, and is not known.
fn of_einsum(graph: &Graph, node: NodeId) -> Option<Dim> {
    let equation = graph[node].string("equation")?.replace(' ', "");
    let terms = equation.split("->").next()?.split(',').collect_vec();
    let mut sizes = BTreeMap::<(char, usize), Dim>::new();
    for (input, term) in terms.iter().enumerate() {
        let (before, after) = term.split_once("...").unwrap_or((term, ""));
        let dims = graph[graph[node].input(input)?].ty.shape()?;
        let dotted = dims.len().checked_sub(before.len() + after.len())?;
        let dots = (0..dotted).rev().map(|from_back| ('.', from_back));
        let letter = |letter: char| (letter, 0);
        let axes = before.chars().map(letter).chain(dots).chain(after.chars().map(letter));
        for (axis, dim) in axes.zip(dims) {
            let size = sizes.entry(axis).or_insert(Dim::Fixed(1));
            *size = size.broadcast(dim)?;
        }
    }
    match terms.len() {
        1 => Some(Dim::Fixed(0)),
        2 => Some(Dim::product(sizes.values())),
        _ => None,
    }
}
