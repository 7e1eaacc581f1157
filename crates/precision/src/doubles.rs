//! The pass `narrow-fp64`: turns the fp64 parts of a model into fp32, so that they can be converted.
//!
//! A *region* is a set of fp64 values that nodes tie to one type. It is narrowed as a whole, and only
//! if its weights fit and the model still passes the check. So all-fp32 stays a result that the
//! conversion can fall back on. Inputs and outputs keep their type behind a Cast, unless the options
//! give them the low type.

use graphlathe_check::{Checker, Error as CheckError, Tolerances, behind_custom_operators};
use graphlathe_ir::verify::{Stage, verify};
use graphlathe_ir::{
    BlockId, DType, Graph, Model, Name, NodeId, Op, Port, Source, Tensor, Use, User, ValueId,
    Weight, attrs, name,
};
use graphlathe_passes::opset;
use graphlathe_rewrite::manager::PassInfo;
use graphlathe_rewrite::{Context, Error, Legality, Matching};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Error as PrecisionError;
use crate::insert::Derived;
use crate::options::PrecisionOptions;

/// The name of the pass that turns fp64 into fp32.
pub const NARROW_FP64: &str = "narrow-fp64";

/// The attributes by which an operator states the type of its result.
const TYPE_ATTRIBUTES: [&str; 4] = ["to", "dtype", "output_dtype", "output_datatype"];

/// The pass as a registry holds it. It gets its checker from the conversion that follows it.
pub(crate) fn pass() -> PassInfo {
    let summary = "Turns fp64 into fp32 where the check allows, ahead of `mixed-precision`.";
    let unchecked = |model: &mut Model, context: &mut Context<'_>| {
        narrow(model, context, &PrecisionOptions::default(), None)
    };
    PassInfo::new(NARROW_FP64, summary, unchecked).canonical()
}

/// Narrows what it can of `model`, which is in canonical form, and notes what stays fp64.
pub(crate) fn narrow(
    model: &mut Model,
    context: &mut Context<'_>,
    options: &PrecisionOptions,
    checker: Option<&mut Checker<'_>>,
) -> Result<(), Error> {
    let regions = regions(&model.graph);
    if regions.is_empty() {
        return Ok(());
    }
    let checker = checker.ok_or(PrecisionError::NeedsSamples(NARROW_FP64))?;
    let graph = &model.graph;
    let unchecked = unchecked_nodes(graph, checker)?;
    let mut possible = Vec::new();
    for region in regions {
        match region.obstacle(graph, &unchecked) {
            Some(obstacle) => context.note(format!("{} fp64: {obstacle}", region.stays(graph))),
            None => possible.push(region),
        }
    }

    let tolerances = options.tolerances(checker.has_generated_inputs());
    let mut trials = Trials { checker, tolerances, legality: &context.legality };
    let missed = trials.apply(model, &possible, &|graph, region| region.narrow(graph))?;
    let ports = selected_ports(&model.graph, options);
    let low = options.precision.dtype();
    let missed_ports =
        trials.apply(model, &ports, &|graph, &port| narrow_port(graph, port, low))?;

    let graph = &model.graph;
    context.count(NARROW_FP64, possible.len() - missed.len());
    for region in missed {
        context.note(format!("{} fp64: in fp32 the model fails the check", region.stays(graph)));
    }
    for &port in missed_ports {
        let name = &graph[port].name;
        let precision = options.precision;
        context.note(format!("{name:?} stays fp64: in {precision} the model fails the check"));
    }
    Ok(())
}

/// Makes those changes to a model with which it still passes the check.
struct Trials<'a, 'c> {
    checker: &'a mut Checker<'c>,
    tolerances: Tolerances,
    legality: &'a Legality,
}

impl Trials<'_, '_> {
    /// Tries all `changes` at once, and after a miss each half. Returns those that were not made.
    fn apply<'t, T>(
        &mut self,
        model: &mut Model,
        changes: &'t [T],
        make: &dyn Fn(&mut Graph, &T),
    ) -> Result<Vec<&'t T>, Error> {
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        let mut changed = model.clone();
        for change in changes {
            make(&mut changed.graph, change);
        }
        if self.passes(&changed)? {
            *model = changed;
            return Ok(Vec::new());
        }
        if let [change] = changes {
            return Ok(vec![change]);
        }
        let (first, second) = changes.split_at(changes.len() / 2);
        let mut missed = self.apply(model, first, make)?;
        missed.extend(self.apply(model, second, make)?);
        Ok(missed)
    }

    fn passes(&mut self, model: &Model) -> Result<bool, Error> {
        let legal = opset::legalized(model.clone(), self.legality)?;
        // Some operators, such as BitCast, have no fp32 form that fits their neighbours.
        if verify(&legal, Stage::Sanitized).is_err() {
            return Ok(false);
        }
        match self.checker.holds_on_samples(&legal, &self.tolerances) {
            Ok(holds) => Ok(holds),
            // Rounding can make a model fail, for example by an index that is out of range.
            Err(CheckError::Evaluation { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

/// fp64 values that must have one type, and the nodes that read or write them.
#[derive(Default)]
struct Region {
    values: Vec<ValueId>,
    nodes: Vec<NodeId>,
}

fn regions(graph: &Graph) -> Vec<Region> {
    let mut nodes_at: FxHashMap<ValueId, Vec<NodeId>> = FxHashMap::default();
    let mut tied = Vec::new();
    for node in graph.walk() {
        for value in doubles_at(graph, node) {
            nodes_at.entry(value).or_default().push(node);
            tied.push(value);
        }
    }
    let mut regions = Vec::new();
    let mut seen = FxHashSet::default();
    for start in tied {
        let mut region = Region::default();
        let mut pending = vec![start];
        while let Some(value) = pending.pop() {
            if !seen.insert(value) {
                continue;
            }
            region.values.push(value);
            for &node in &nodes_at[&value] {
                region.nodes.push(node);
                pending.extend(doubles_at(graph, node));
            }
        }
        if !region.values.is_empty() {
            regions.push(region);
        }
    }
    regions
}

/// The fp64 values among a node's operands and results, and the ports of its subgraphs.
fn doubles_at(graph: &Graph, node: NodeId) -> Vec<ValueId> {
    let node = &graph[node];
    let blocks = node.blocks().map(|block| &graph[block]);
    let ports = blocks.flat_map(|block| block.inputs().iter().chain(block.outputs()));
    let values = node.operands().chain(node.results()).chain(ports.map(Port::value));
    values.filter(|&value| graph[value].ty.leaf_dtype() == Some(DType::F64)).collect()
}

/// The nodes, at any depth, that custom operators keep from being run.
fn unchecked_nodes(graph: &Graph, checker: &mut Checker<'_>) -> Result<FxHashSet<NodeId>, Error> {
    let mut nodes = Vec::new();
    if checker.is_partial()? {
        for node in behind_custom_operators(graph) {
            nodes.push(node);
            for block in graph[node].blocks() {
                graph.walk_into(block, &mut nodes);
            }
        }
    }
    Ok(nodes.into_iter().collect())
}

impl Region {
    /// The start of a sentence that says which values stay as they are.
    fn stays(&self, graph: &Graph) -> String {
        let name = &graph[self.values[0]].name;
        match self.values.len() {
            1 => format!("{name:?} stays"),
            _ => format!("{name:?} and the values computed with it stay"),
        }
    }

    /// Why it cannot be narrowed, whatever the samples would show.
    fn obstacle(&self, graph: &Graph, unchecked: &FxHashSet<NodeId>) -> Option<String> {
        for &node in &self.nodes {
            if !graph[node].kind().is_standard() {
                return Some(format!("{} is no standard operator", graph.describe(node)));
            }
            if unchecked.contains(&node) {
                return Some(format!("{} cannot be run for the check", graph.describe(node)));
            }
            if graph[node].tensor("value").is_some_and(|filler| !fits_fp32(filler)) {
                return Some(format!("the value of {} does not fit fp32", graph.describe(node)));
            }
        }
        for &value in &self.values {
            let name = &graph[value].name;
            if graph.is_interface(value) && graph[value].ty.as_tensor().is_none() {
                return Some(format!("{name:?} is no tensor, and so cannot be cast"));
            }
            match &graph[value].weight {
                Some(Weight::Sparse(_)) => return Some(format!("the weight {name:?} is sparse")),
                Some(Weight::Dense(tensor)) if !fits_fp32(tensor) => {
                    return Some(format!("the weight {name:?} does not fit fp32"));
                }
                _ => {}
            }
        }
        None
    }

    fn narrow(&self, graph: &mut Graph) {
        for &value in &self.values {
            let (outputs, reads): (Vec<Use>, Vec<Use>) =
                graph[value].uses().iter().partition(|&&used| is_output(used));
            if is_input(graph, value) {
                let name = name!("{}_inner", graph[value].name);
                cast(graph, value, DType::F32, name, &reads);
                continue;
            }
            let value = retype(graph, value);
            if !outputs.is_empty() {
                let inner_name = name!("{}_inner", graph[value].name);
                let name = std::mem::replace(&mut graph[value].name, inner_name);
                cast(graph, value, DType::F64, name, &outputs);
            }
        }
        for node in self.nodes.iter().copied().unique() {
            for block in graph[node].blocks().collect_vec() {
                declare_element_types(graph, block);
            }
        }
    }
}

/// Whether the largest finite magnitude neither overflows nor vanishes. Smaller elements may vanish
/// beside it, as they would in a sum.
fn fits_fp32(tensor: &Tensor) -> bool {
    let elements = elements(tensor).filter(|x| x.is_finite());
    let peak = elements.map(f64::abs).fold(0.0, f64::max);
    peak == 0.0 || (peak as f32).is_normal()
}

fn elements(tensor: &Tensor) -> impl Iterator<Item = f64> {
    tensor.chunks().flat_map(|chunk| tensor.read_f64s_once(chunk).unwrap_or_default())
}

fn to_fp32(tensor: &Tensor) -> Tensor {
    Tensor::new(tensor.shape(), elements(tensor).map(|x| x as f32))
}

/// Makes a value fp32, with its weight or the attribute by which its producer states its type.
/// A node's result is replaced by a new value, since the checker would look for the old id in the original.
fn retype(graph: &mut Graph, value: ValueId) -> ValueId {
    graph[value].ty = graph[value].ty.with_dtype(DType::F32);
    if let Some(Weight::Dense(tensor)) = &mut graph[value].weight {
        *tensor = to_fp32(tensor);
    }
    let Some(node) = graph.producer(value) else { return value };
    let result =
        graph.add_value(graph[value].block(), graph[value].name.clone(), graph[value].ty.clone());
    if let Some(index) = graph[node].outputs().iter().position(|&output| output == Some(value)) {
        graph[result].notes = graph[value].notes.take();
        graph.replace_uses(value, result);
        graph.set_result(node, index, Some(result));
        graph.remove_value(value);
    }
    let node = &mut graph[node];
    for attribute in TYPE_ATTRIBUTES {
        if node.dtype(attribute) == Some(DType::F64) {
            node.set_attribute(attribute, DType::F32);
        }
    }
    if let Some(filler) = node.tensor("value") {
        node.set_attribute("value", to_fp32(filler));
    }
    result
}

/// Has `uses` read a Cast of `value`, whose result is called `name`.
fn cast(graph: &mut Graph, value: ValueId, to: DType, name: Name, uses: &[Use]) {
    let ty = graph[value].ty.with_dtype(to);
    let attributes = attrs![to = to];
    let node = Derived { rule: NARROW_FP64, op: Op::Cast, inputs: &[value], attributes, name, ty };
    let result = node.insert(graph);
    for &used in uses {
        graph.set_use(used, result);
    }
}

/// The fp64 inputs and outputs that the options select, and that only a Cast parts from fp32.
fn selected_ports(graph: &Graph, options: &PrecisionOptions) -> Vec<ValueId> {
    let has_type = |value: ValueId, dtype| graph[value].ty.dtype() == Some(dtype);
    let casts_to_fp32 = |node: NodeId| {
        graph[node].kind() == Op::Cast && graph[node].dtype("to") == Some(DType::F32)
    };
    let borders_on_fp32 = |value: ValueId| {
        let mut uses = graph[value].uses().iter();
        if is_input(graph, value) {
            let has_default = graph[value].weight.is_some();
            return !has_default && uses.all(|used| used.node().is_some_and(casts_to_fp32));
        }
        let source = graph.made_by(value, Op::Cast).and_then(|node| graph[node].input(0));
        source.is_some_and(|source| has_type(source, DType::F32))
            && uses.all(|&used| is_output(used))
    };
    let is_selected = |value: ValueId| {
        options.low_io.iter().any(|selector| selector.matches_name(&graph[value].name))
    };
    let ports = graph.inputs().iter().chain(graph.outputs()).map(Port::value).unique();
    ports
        .filter(|&value| {
            has_type(value, DType::F64) && is_selected(value) && borders_on_fp32(value)
        })
        .collect()
}

fn narrow_port(graph: &mut Graph, value: ValueId, low: DType) {
    graph[value].ty = graph[value].ty.with_dtype(low);
    if let Some(cast) = graph.producer(value) {
        graph[cast].set_attribute("to", low);
    }
    declare_element_types(graph, Graph::MAIN);
}

/// The ports of `block` that were declared fp64 get the element types that their values now have.
fn declare_element_types(graph: &mut Graph, block: BlockId) {
    graph.update_ports(block, |declared, ty| match ty.leaf_dtype() {
        Some(dtype) if declared.leaf_dtype() == Some(DType::F64) => declared.with_dtype(dtype),
        _ => declared.clone(),
    });
}

fn is_input(graph: &Graph, value: ValueId) -> bool {
    graph[value].source() == Source::Input && graph[value].block() == Graph::MAIN
}

fn is_output(used: Use) -> bool {
    used.user == User::Block(Graph::MAIN)
}
