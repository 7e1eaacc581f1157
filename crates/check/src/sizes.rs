//! Sizes for the dynamic axes of made-up inputs.

use graphlathe_ir::infer::{infer, label_of};
use graphlathe_ir::{Dim, Graph, Model, ModelInfo, Name, Port, ValueId};
use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// How often the sizes that should agree are gone through, since mending one pair can break another.
const ROUNDS: usize = 4;

/// The sizes that one batch aims for.
#[derive(Clone, Copy)]
pub struct Aim {
    /// For an axis that counts samples.
    pub rows: i64,
    /// For any other.
    pub length: i64,
    /// Whether axes get different sizes where the graph does not need them to be equal.
    pub varies: bool,
}

/// One dynamic or fixed axis of an input.
struct Axis {
    declared: Dim,
    inferred: Dim,
    counts_rows: bool,
}

/// The axes of a graph's inputs, and what the graph needs of them.
pub struct Axes {
    by_input: IndexMap<ValueId, Vec<Axis>>,
    /// Sizes that some node broadcasts together or joins side by side.
    alike: Vec<(Dim, Dim)>,
}

/// A size for each symbol that inference has left free.
type Sizes = IndexMap<Name, i64>;

fn evaluate(size: &Dim, sizes: &Sizes) -> Option<i64> {
    size.substitute(&|name| sizes.get(name).map(|&size| Dim::Fixed(size))).fixed()
}

impl Axes {
    pub fn of(graph: &Graph) -> Axes {
        let info = ModelInfo { ir_version: 4, ..ModelInfo::default() };
        let mut typed = Model { graph: graph.clone(), info, ..Model::default() };
        // A model with errors still gets inputs, so that the runtime can say what is wrong.
        let _ = typed.graph.sort();
        let _ = infer(&mut typed);
        let graph = &typed.graph;
        let fed = graph.inputs().iter().filter(|port| graph[port.value()].weight.is_none());
        let mut first_axes = fed.clone().flat_map(|port| port.declared.leaf_dims().first());
        let batch = first_axes.find_map(label_of);
        let axes = |port: &Port| {
            let sizes = port.declared.leaf_dims().iter().zip(graph[port.value()].ty.leaf_dims());
            let axis = |(position, (declared, inferred)): (usize, (&Dim, &Dim))| Axis {
                declared: declared.clone(),
                inferred: inferred.clone(),
                counts_rows: label_of(declared).map_or(position == 0, |label| Some(label) == batch),
            };
            (port.value(), sizes.enumerate().map(axis).collect())
        };
        let alike = graph.blocks().into_iter().flat_map(|block| graph.constraints(block).alike());
        Axes { by_input: fed.map(axes).collect(), alike: alike.unique().collect() }
    }

    /// The shape of each input that is fed. An axis is `None` if no size was found for it.
    pub fn shapes(&self, aim: Aim) -> FxHashMap<ValueId, Vec<Option<i64>>> {
        let mut sizes = self.first_choice(aim);
        self.follow_labels(&mut sizes);
        for _ in 0..ROUNDS {
            self.alike.iter().for_each(|(a, b)| self.make_equal(a, b, &mut sizes));
        }
        let shape =
            |axes: &[Axis]| axes.iter().map(|axis| evaluate(&axis.inferred, &sizes)).collect();
        self.by_input.iter().map(|(&input, axes)| (input, shape(axes))).collect()
    }

    fn free(&self) -> impl Iterator<Item = (&Name, &Axis)> {
        self.by_input.values().flatten().filter_map(|axis| Some((axis.inferred.as_symbol()?, axis)))
    }

    fn first_choice(&self, aim: Aim) -> Sizes {
        let mut sizes = Sizes::new();
        // How many axes of each kind have had their turn.
        let mut turns = [0, 0];
        for (name, axis) in self.free().unique_by(|(name, _)| *name) {
            let turn = &mut turns[usize::from(axis.counts_rows)];
            // Multiples keep the divisibility that strided layers need.
            let multiple = if aim.varies { 1 + *turn % 3 } else { 1 };
            *turn += 1;
            let size = multiple * if axis.counts_rows { aim.rows } else { aim.length };
            let least = axis.inferred.bounds().0;
            sizes.insert(name.clone(), if size < least { least + size } else { size });
        }
        sizes
    }

    /// Gives an axis that is labelled `past + sequence` the sum of the axes with those labels.
    fn follow_labels(&self, sizes: &mut Sizes) {
        let mut labelled = Sizes::new();
        for axis in self.by_input.values().flatten() {
            if let Some((label, size)) =
                label_of(&axis.declared).zip(evaluate(&axis.inferred, sizes))
            {
                labelled.entry(label).or_insert(size);
            }
        }
        for (name, axis) in self.free() {
            let expression = axis.declared.read_label();
            let size = evaluate(&expression, &labelled)
                .filter(|&size| size >= axis.inferred.bounds().0.max(1));
            if let (None, Some(size)) = (expression.as_symbol(), size) {
                sizes.insert(name.clone(), size);
            }
        }
    }

    /// Changes one size so that `a` equals `b`, if that can be done. A later input follows an earlier.
    fn make_equal(&self, a: &Dim, b: &Dim, sizes: &mut Sizes) {
        let difference = a.clone() - b;
        let Some(gap) = evaluate(&difference, sizes).filter(|&gap| gap != 0) else { return };
        // One that is a whole side comes first: a mask follows the cache, wherever it is listed.
        let is_whole = |name: &Name| [a, b].iter().any(|side| side.as_symbol() == Some(name));
        let mut names = difference.symbols();
        names.sort_by_key(|name| std::cmp::Reverse((is_whole(name), sizes.get_index_of(name))));
        for name in names {
            let Some((_, axis)) = self.free().find(|(own, _)| **own == name) else { continue };
            let old = sizes[&name];
            for size in [old.saturating_add(gap), old.saturating_sub(gap)] {
                sizes[&name] = size;
                if size >= axis.inferred.bounds().0.max(1)
                    && evaluate(&difference, sizes) == Some(0)
                {
                    return;
                }
            }
            sizes[&name] = old;
        }
    }
}
