//! Fixing and renaming the dimensions of the inputs.

use std::str::FromStr;

use graphlathe_ir::infer::label_of;
use graphlathe_ir::{Dim, Graph, Model, Name, Type};
use graphlathe_rewrite::manager::{Options, Pass};
use graphlathe_rewrite::{Context, Error, Form};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::infer::establish_types;
use super::outputs::refine_outputs;
use crate::refusal::Refusal;

/// The pass that fixes or renames dimensions of the inputs, and infers all shapes anew.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FixShapes {
    /// Inputs, each with its whole shape. Other inputs follow where they share a named dimension.
    pub inputs: Vec<Assignment>,
    /// Named dimensions, each with one size or one new name.
    pub dims: Vec<Assignment>,
}

/// Sizes for an input or a dimension. It parses from `NAME=SIZE,SIZE,...`.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// The input or the dimension.
    pub name: Name,
    /// Each is a number from 0 up, or a symbol.
    pub sizes: Vec<Dim>,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Assignment, &'static str> {
        let (name, sizes) =
            text.rsplit_once('=').ok_or("expected NAME=SIZES, such as images=1,3,224,224")?;
        let sizes = sizes.split_terminator(',').map(str::trim).map(parse_size).try_collect()?;
        Ok(Assignment { name: name.into(), sizes })
    }
}

fn parse_size(text: &str) -> Result<Dim, &'static str> {
    if text.starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return Ok(Dim::symbol(text));
    }
    match text.parse() {
        Ok(size @ 0..) => Ok(Dim::Fixed(size)),
        _ => Err("a size must be a whole number from 0 up, or a name"),
    }
}

type Checked<T = ()> = Result<T, Refusal>;

/// The new size or name of each label.
type Bindings = FxHashMap<Name, Dim>;

/// A shape that the input at `position` can take.
struct InputShape<'a> {
    position: usize,
    sizes: &'a [Dim],
}

impl FixShapes {
    /// As a pipeline names it.
    pub const NAME: &str = "fix-shapes";

    /// Reads the options `input` and `dim`, each of which may repeat.
    pub fn from_options(options: &Options) -> Result<FixShapes, Error> {
        Ok(FixShapes { inputs: options.all("input")?, dims: options.all("dim")? })
    }
}

impl Pass for FixShapes {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        let graph = &mut model.graph;
        let explicit = explicit_bindings(graph, &self.dims)?;
        let shapes: Vec<_> = self.inputs.iter().map(|x| input_shape(graph, x)).try_collect()?;
        let mut bindings = with_implied(graph, &explicit, &shapes)?;

        graph.update_ports(Graph::MAIN, |declared, _| substitute(declared, &bindings));
        for InputShape { position, sizes } in shapes {
            let declared = &mut graph[Graph::MAIN].inputs_mut()[position].declared;
            *declared = declared.with_shape(Some(sizes.into()));
        }
        check_defaults_fit(graph)?;
        // Inference cannot redo the results of custom operators, which only have declared types.
        for value in graph.values().collect_vec() {
            graph[value].ty = substitute(&graph[value].ty, &explicit);
        }
        // A loop's state can grow under the name that it starts with, so subgraphs take the new
        // names but not the fixed sizes.
        bindings.retain(|_, size| size.fixed().is_none());
        for subgraph in graph.blocks().into_iter().skip(1) {
            graph.update_ports(subgraph, |declared, _| substitute(declared, &bindings));
        }

        // What was learnt about the old axes does not hold for the new ones: inference starts over.
        let form = std::mem::replace(&mut context.form, Form::Raw);
        establish_types(model, context)?;
        context.form = context.form.max(form);
        refine_outputs(&mut model.graph);
        Ok(())
    }
}

/// The bindings that `dims` state, if each is for a dimension that some input has.
fn explicit_bindings(graph: &Graph, dims: &[Assignment]) -> Checked<Bindings> {
    let mut labels = Vec::new();
    for dim in graph.inputs().iter().flat_map(|port| port.declared.leaf_dims()) {
        labels.extend(dim.as_symbol().cloned());
        labels.extend(dim.read_label().symbols());
    }
    let mut bindings = Bindings::default();
    for Assignment { name, sizes } in dims {
        if !labels.contains(name) {
            let known = labels.into_iter().unique().collect();
            return Err(Refusal::UnknownDimension { name: name.clone(), known });
        }
        let [size] = sizes.as_slice() else {
            return Err(Refusal::NotOneSize { name: name.clone() });
        };
        check_agrees(&bindings, name, size)?;
        bindings.insert(name.clone(), size.clone());
    }
    Ok(bindings)
}

/// Finds the input that `assignment` names, and checks that it can have the shape.
fn input_shape<'a>(graph: &Graph, assignment: &'a Assignment) -> Checked<InputShape<'a>> {
    let Assignment { name, sizes } = assignment;
    let inputs = graph.inputs().iter().map(|port| &graph[port.value()].name);
    let Some(position) = inputs.clone().position(|input| input == name) else {
        let known = inputs.cloned().collect();
        return Err(Refusal::UnknownInput { name: name.clone(), known });
    };
    let declared = &graph.inputs()[position].declared;
    let fits = |old: &[Dim]| old.len() == sizes.len() && keeps_fixed_sizes(old, sizes);
    if declared.as_tensor().is_some() && declared.shape().is_none_or(fits) {
        return Ok(InputShape { position, sizes });
    }
    let input = name.clone();
    Err(Refusal::ShapeContradictsType { input, declared: declared.clone(), shape: sizes.clone() })
}

/// `explicit`, and each label to which the new shapes of inputs give one size. A label that they
/// give several sizes stands for different axes, and no other input follows it.
fn with_implied(graph: &Graph, explicit: &Bindings, shapes: &[InputShape]) -> Checked<Bindings> {
    let mut sizes_of_labels = FxHashMap::<Name, Vec<&Dim>>::default();
    for shape in shapes {
        let declared = graph.inputs()[shape.position].declared.leaf_dims();
        for (old, new) in declared.iter().zip(shape.sizes) {
            let Some(label) = label_of(old) else { continue };
            check_agrees(explicit, &label, new)?;
            sizes_of_labels.entry(label).or_default().push(new);
        }
    }
    let mut bindings = explicit.clone();
    for (label, sizes) in sizes_of_labels {
        if let Ok(size) = sizes.into_iter().all_equal_value() {
            bindings.insert(label, size.clone());
        }
    }
    Ok(bindings)
}

fn check_defaults_fit(graph: &Graph) -> Checked {
    for port in graph.inputs() {
        let value = &graph[port.value()];
        let Some(weight) = &value.weight else { continue };
        let default = weight.ty();
        if !keeps_fixed_sizes(port.declared.leaf_dims(), default.leaf_dims()) {
            let input = value.name.clone();
            let requested = port.declared.clone();
            return Err(Refusal::ShapeContradictsDefault { input, requested, default });
        }
    }
    Ok(())
}

/// Whether `sizes` equal `declared` wherever that is fixed. A negative size is not fixed.
fn keeps_fixed_sizes(declared: &[Dim], sizes: &[Dim]) -> bool {
    declared.iter().zip(sizes).all(|(old, new)| !matches!(old, Dim::Fixed(0..)) || old == new)
}

fn check_agrees(bindings: &Bindings, name: &Name, size: &Dim) -> Checked {
    if let Some(first) = bindings.get(name)
        && first != size
    {
        let name = name.clone();
        return Err(Refusal::ConflictingSizes { name, first: first.clone(), second: size.clone() });
    }
    Ok(())
}

/// A label that is arithmetic, such as `past + 1`, gets its value once all names in it are fixed.
fn substitute(ty: &Type, bindings: &Bindings) -> Type {
    let lookup = |name: &Name| bindings.get(name).cloned();
    ty.map_dims(|dim| {
        let substituted = dim.substitute(&lookup);
        if substituted != *dim {
            return substituted;
        }
        match dim.read_label().substitute(&lookup) {
            size @ Dim::Fixed(0..) => size,
            _ => substituted,
        }
    })
}
