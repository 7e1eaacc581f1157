//! Sizes for the dynamic axes of made-up inputs.

use graphlathe_ir::infer::{infer, label_of};
use graphlathe_ir::{Dim, Graph, Model, ModelInfo, Name, Port, ValueId};
use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// How many times the pairs of sizes that must agree are visited, since fixing one can break another.
const ROUNDS: usize = 4;

/// The sizes that one batch should have, where the graph allows them.
#[derive(Clone, Copy)]
pub(crate) struct WantedSizes {
    /// For an axis that counts samples.
    pub rows: i64,
    /// For any other.
    pub length: i64,
    pub lengths: Lengths,
}

/// The sizes of axes that the graph does not need to be equal.
#[derive(Clone, Copy)]
pub(crate) enum Lengths {
    Equal,
    /// This finds a result that wrongly takes two axes for the same.
    Different,
}

/// One dynamic or fixed axis of an input.
struct Axis {
    declared: Dim,
    inferred: Dim,
    /// Whether it is taken to be the batch axis.
    counts_rows: bool,
}

impl Axis {
    /// The least size that the graph allows, and that is not empty.
    fn least_size(&self) -> i64 {
        let (least, _) = self.inferred.bounds();
        least.max(1)
    }
}

/// The axes of a graph's inputs, and what the graph needs of them.
pub(crate) struct Axes {
    by_input: IndexMap<ValueId, Vec<Axis>>,
    /// Sizes that some node broadcasts together or joins side by side.
    must_agree: Vec<(Dim, Dim)>,
}

/// A size for each symbol that inference has left free.
type Sizes = IndexMap<Name, i64>;

fn evaluate(size: &Dim, sizes: &Sizes) -> Option<i64> {
    size.substitute(&|name| sizes.get(name).map(|&size| Dim::Fixed(size))).fixed()
}

fn axes_of(graph: &Graph, input: &Port, batch_label: Option<&Name>) -> Vec<Axis> {
    let dims = input.declared.leaf_dims().iter().zip(graph[input.value()].ty.leaf_dims());
    let mut axes = Vec::new();
    for (position, (declared, inferred)) in dims.enumerate() {
        let counts_rows = match label_of(declared) {
            Some(label) => Some(&label) == batch_label,
            None => position == 0,
        };
        axes.push(Axis { declared: declared.clone(), inferred: inferred.clone(), counts_rows });
    }
    axes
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
        // The first axis that has a label and comes first in its input is taken for the batch axis.
        let mut first_axes = fed.clone().flat_map(|port| port.declared.leaf_dims().first());
        let batch_label = first_axes.find_map(label_of);
        let by_input =
            fed.map(|port| (port.value(), axes_of(graph, port, batch_label.as_ref()))).collect();
        let pairs = graph.blocks().into_iter().flat_map(|block| graph.constraints(block).alike());
        Axes { by_input, must_agree: pairs.unique().collect() }
    }

    /// The shape of each input that is fed. An axis is `None` if no size was found for it.
    pub fn shapes(&self, wanted: WantedSizes) -> FxHashMap<ValueId, Vec<Option<i64>>> {
        let mut sizes = self.first_choice(wanted);
        self.follow_labels(&mut sizes);
        for _ in 0..ROUNDS {
            for (a, b) in &self.must_agree {
                self.make_equal(a, b, &mut sizes);
            }
        }
        let shape =
            |axes: &[Axis]| axes.iter().map(|axis| evaluate(&axis.inferred, &sizes)).collect();
        self.by_input.iter().map(|(&input, axes)| (input, shape(axes))).collect()
    }

    /// The axes whose size can be chosen, each with its symbol.
    fn free(&self) -> impl Iterator<Item = (&Name, &Axis)> {
        self.by_input.values().flatten().filter_map(|axis| Some((axis.inferred.as_symbol()?, axis)))
    }

    /// A size for each free axis, with no regard yet to how they depend on one another.
    fn first_choice(&self, wanted: WantedSizes) -> Sizes {
        let mut sizes = Sizes::new();
        let mut batch_axes = 0;
        let mut other_axes = 0;
        for (name, axis) in self.free().unique_by(|(name, _)| *name) {
            let base = if axis.counts_rows { wanted.rows } else { wanted.length };
            let seen = if axis.counts_rows { &mut batch_axes } else { &mut other_axes };
            let size = match wanted.lengths {
                Lengths::Equal => base,
                // Multiples keep the divisibility that strided layers need.
                Lengths::Different => base * (1 + *seen % 3),
            };
            *seen += 1;
            let least = axis.least_size();
            sizes.insert(name.clone(), if size < least { least + size } else { size });
        }
        sizes
    }

    /// Gives an axis that is labelled `past + sequence` the sum of the axes with those labels.
    fn follow_labels(&self, sizes: &mut Sizes) {
        let mut by_label = Sizes::new();
        for axis in self.by_input.values().flatten() {
            if let Some(label) = label_of(&axis.declared)
                && let Some(size) = evaluate(&axis.inferred, sizes)
            {
                by_label.entry(label).or_insert(size);
            }
        }
        for (name, axis) in self.free() {
            let expression = axis.declared.read_label();
            let is_plain_name = expression.as_symbol().is_some();
            if !is_plain_name
                && let Some(size) = evaluate(&expression, &by_label)
                && size >= axis.least_size()
            {
                sizes.insert(name.clone(), size);
            }
        }
    }

    /// Changes one size so that `a` equals `b`, if that can be done.
    fn make_equal(&self, a: &Dim, b: &Dim, sizes: &mut Sizes) {
        let difference = a.clone() - b;
        let gap = match evaluate(&difference, sizes) {
            None | Some(0) => return,
            Some(gap) => gap,
        };
        // A symbol that is all of `a` or `b` is tried first, so that a mask is made as long as the
        // cache and the new tokens, and not the reverse. After that, later inputs come before earlier ones.
        let is_one_side = |name: &Name| a.as_symbol() == Some(name) || b.as_symbol() == Some(name);
        let mut names = difference.symbols();
        names.sort_by_key(|name| std::cmp::Reverse((is_one_side(name), sizes.get_index_of(name))));
        for name in names {
            let Some((_, axis)) = self.free().find(|(own, _)| **own == name) else { continue };
            let old = sizes[&name];
            for size in [old.saturating_add(gap), old.saturating_sub(gap)] {
                sizes[&name] = size;
                if size >= axis.least_size() && evaluate(&difference, sizes) == Some(0) {
                    return;
                }
            }
            sizes[&name] = old;
        }
    }
}
