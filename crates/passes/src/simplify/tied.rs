//! A table that an exporter also wrote transposed, for the product that gives the logits.

use graphlathe_ir::{Graph, Op, Origin, Place, Tensor, ValueId, attrs, name};
use graphlathe_rewrite::matchers::tables::{is_large_matrix, is_table};
use graphlathe_rewrite::{Context, Matching};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

const RULE: &str = "tied-weight";
/// How many rows of a table are compared at once.
const ROWS: usize = 2048;

/// Replaces the transposed copy by a Transpose of the table, which a runtime computes as it loads.
pub fn store_once(graph: &mut Graph, context: &mut Context<'_>) {
    let matrices = graph
        .weights(Graph::MAIN)
        .filter_map(|(value, _)| Some((value, graph.constant(value).filter(is_large_matrix)?)));
    let (tables, others): (Vec<_>, Vec<_>) =
        matrices.partition(|(value, _)| is_table(graph, *value));
    let shapes: FxHashSet<_> = tables.iter().map(|(_, table)| table.shape()).collect();
    let mut copies = FxHashMap::<_, Vec<_>>::default();
    for (value, tensor) in others {
        let [width, rows] = [tensor.shape()[0], tensor.shape()[1]];
        if !graph.is_output(value) && shapes.contains([rows, width].as_slice()) {
            let key = ([rows, width], sample(&tensor, rows / 2, rows, width));
            copies.entry(key).or_default().push((value, tensor));
        }
    }
    if copies.is_empty() {
        return;
    }
    for (table, tensor) in &tables {
        let [rows, width] = [tensor.shape()[0], tensor.shape()[1]];
        let key = ([rows, width], sample(tensor, rows / 2 * width, 1, width));
        let Some(candidates) = copies.get_mut(&key) else { continue };
        if let Some(position) = candidates.iter().position(|(_, copy)| is_transpose(tensor, copy))
            && context.permit(RULE, || format!("{:?}", graph[candidates[position].0].name))
        {
            replace_by_transpose(graph, candidates.swap_remove(position).0, *table);
        }
    }
}

/// The first few of `length` elements that start at `first` and lie `stride` apart.
fn sample(tensor: &Tensor, first: usize, stride: usize, length: usize) -> Option<Vec<u8>> {
    Some(tensor.strided(&[length.min(4)], first, &[stride as isize])?.bytes().to_vec())
}

fn is_transpose(table: &Tensor, other: &Tensor) -> bool {
    let (rows, width) = (table.shape()[0], table.shape()[1]);
    let are_equal = |first: usize| {
        let shape = [ROWS.min(rows - first), width];
        let own = table.strided(&shape, first * width, &[width as isize, 1]);
        own.is_some() && own == other.strided(&shape, first, &[1, rows as isize])
    };
    table.dtype() == other.dtype() && (0..rows).step_by(ROWS).all(are_equal)
}

fn replace_by_transpose(graph: &mut Graph, copy: ValueId, table: ValueId) {
    let result = (graph[copy].name.clone(), graph[copy].ty.clone());
    let (place, op) = (Place::Start(Graph::MAIN), Op::Transpose);
    let transposed = graph.add_op(place, op, &[table], attrs![perm = vec![1, 0]], result);
    if let Some(node) = graph.producer(transposed) {
        let readers = graph.consumers(copy).map(|reader| graph.origin(reader)).collect_vec();
        graph[node].origin = Some(Origin::merge(RULE, readers).into());
        graph[node].name = name!("{}/Transpose", graph[copy].name);
    }
    graph.replace_uses(copy, transposed);
    graph.remove_value(copy);
}
