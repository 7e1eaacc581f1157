//! A table that an exporter also wrote transposed, for the product that gives the logits.

use graphlathe_ir::{Graph, Op, Origin, Place, Tensor, ValueId, attrs, name};
use graphlathe_rewrite::Context;
use graphlathe_rewrite::matchers::tables::{is_large_matrix, is_table};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

pub const RULE: &str = "tied-weight";
/// How many rows of a table are compared at once.
const ROWS_AT_ONCE: usize = 2048;

/// A large constant of rank 2.
struct Matrix {
    value: ValueId,
    tensor: Tensor,
    rows: usize,
    columns: usize,
}

/// What is cheap to read of a table, and equal for all that may be its transposed copies.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    table_shape: [usize; 2],
    /// The start of the table's middle row.
    sample: Option<Vec<u8>>,
}

/// Replaces the transposed copy by a Transpose of the table, which a runtime computes as it loads.
pub fn store_once(graph: &mut Graph, context: &mut Context<'_>) {
    let matrices = graph.weights(Graph::MAIN).filter_map(|(value, _)| Matrix::of(graph, value));
    let (tables, others): (Vec<_>, Vec<_>) =
        matrices.partition(|matrix| is_table(graph, matrix.value));
    let shapes: FxHashSet<_> = tables.iter().map(|table| [table.rows, table.columns]).collect();
    let mut possible_copies = FxHashMap::<Key, Vec<Matrix>>::default();
    for matrix in others {
        if !graph.is_output(matrix.value) && shapes.contains(&[matrix.columns, matrix.rows]) {
            possible_copies.entry(matrix.key_of_transpose()).or_default().push(matrix);
        }
    }
    if possible_copies.is_empty() {
        return;
    }
    for table in &tables {
        if let Some(candidates) = possible_copies.get_mut(&table.key())
            && let Some(position) = candidates.iter().position(|copy| table.is_transpose_of(copy))
            && context.permit(RULE, || format!("{:?}", graph[candidates[position].value].name))
        {
            replace_by_transpose(graph, candidates.swap_remove(position).value, table.value);
        }
    }
}

impl Matrix {
    fn of(graph: &Graph, value: ValueId) -> Option<Matrix> {
        let tensor = graph.constant(value).filter(is_large_matrix)?;
        let &[rows, columns] = tensor.shape() else { return None };
        Some(Matrix { value, tensor, rows, columns })
    }

    fn key(&self) -> Key {
        let sample = self.sample(self.rows / 2 * self.columns, 1, self.columns);
        Key { table_shape: [self.rows, self.columns], sample }
    }

    fn key_of_transpose(&self) -> Key {
        let sample = self.sample(self.columns / 2, self.columns, self.rows);
        Key { table_shape: [self.columns, self.rows], sample }
    }

    /// The first few of `length` elements that start at `first` and lie `stride` apart.
    fn sample(&self, first: usize, stride: usize, length: usize) -> Option<Vec<u8>> {
        Some(self.tensor.strided(&[length.min(4)], first, &[stride as isize])?.bytes().to_vec())
    }

    fn is_transpose_of(&self, other: &Matrix) -> bool {
        let Matrix { ref tensor, rows, columns, .. } = *self;
        let are_equal_from = |row: usize| {
            let shape = [ROWS_AT_ONCE.min(rows - row), columns];
            let own = tensor.strided(&shape, row * columns, &[columns as isize, 1]);
            own.is_some() && own == other.tensor.strided(&shape, row, &[1, rows as isize])
        };
        tensor.dtype() == other.tensor.dtype()
            && (0..rows).step_by(ROWS_AT_ONCE).all(are_equal_from)
    }
}

fn replace_by_transpose(graph: &mut Graph, copy: ValueId, table: ValueId) {
    let result = (graph[copy].name.clone(), graph[copy].ty.clone());
    let place = Place::Start(Graph::MAIN);
    let transposed =
        graph.add_op(place, Op::Transpose, &[table], attrs![perm = vec![1, 0]], result);
    if let Some(node) = graph.producer(transposed) {
        let readers = graph.consumers(copy).map(|reader| graph.origin(reader)).collect_vec();
        graph[node].origin = Some(Origin::merge(RULE, readers).into());
        graph[node].name = name!("{}/Transpose", graph[copy].name);
    }
    graph.replace_uses(copy, transposed);
    graph.remove_value(copy);
}
