//! Fixing and renaming the dimensions of the inputs.

use std::str::FromStr;

use graphlathe_ir::infer::label_of;
use graphlathe_ir::{Dim, Graph, Model, Name, Type};
use graphlathe_rewrite::manager::Pass;
use graphlathe_rewrite::{Context, Error, Form};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{establish_types, refine_outputs};

/// `NAME=SIZE,SIZE,...`, where a size is a number or a name.
pub struct Assignment {
    name: Name,
    sizes: Vec<Dim>,
}

impl FromStr for Assignment {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Assignment, &'static str> {
        let (name, sizes) =
            text.rsplit_once('=').ok_or("expected NAME=SIZES, such as images=1,3,224,224")?;
        let size = |text: &str| match text.trim().parse::<i64>() {
            Ok(size @ 0..) => Ok(Dim::Fixed(size)),
            Err(_) if text.trim().starts_with(|c: char| c.is_alphabetic() || c == '_') => {
                Ok(Dim::symbol(text.trim()))
            }
            _ => Err("a size must be a whole number from 0 up, or a name"),
        };
        Ok(Assignment {
            name: name.into(),
            sizes: sizes.split_terminator(',').map(size).try_collect()?,
        })
    }
}

pub struct FixShapes {
    pub inputs: Vec<Assignment>,
    pub dims: Vec<Assignment>,
}

/// The new size or name of each label.
type Bindings = FxHashMap<Name, Dim>;

impl Pass for FixShapes {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        let graph = &mut model.graph;
        let named = self.named_bindings(graph)?;
        let mut shapes = Vec::new();
        for input in &self.inputs {
            shapes.push((input.position(graph)?, input.sizes.as_slice()));
        }
        let bindings = with_implied_bindings(graph, &named, &shapes)?;

        graph.update_ports(Graph::MAIN, |declared, _| substitute(declared, &bindings));
        for (index, sizes) in shapes {
            let declared = &mut graph[Graph::MAIN].inputs_mut()[index].declared;
            *declared = declared.with_shape(Some(sizes.into()));
        }
        check_defaults_fit(graph)?;
        // The results of custom operators have nothing but their declared types.
        for value in graph.values().collect_vec() {
            graph[value].ty = substitute(&graph[value].ty, &named);
        }
        // A loop's state can grow under the name that it starts with, so subgraphs only follow new names.
        let renamed = bindings.into_iter().filter(|(_, size)| size.fixed().is_none()).collect();
        for block in graph.blocks().into_iter().skip(1) {
            graph.update_ports(block, |declared, _| substitute(declared, &renamed));
        }

        // What was learnt about the old axes says nothing of the new ones.
        let form = std::mem::replace(&mut context.form, Form::Raw);
        establish_types(model, context)?;
        context.form = context.form.max(form);
        refine_outputs(&mut model.graph);
        Ok(())
    }
}

impl FixShapes {
    fn named_bindings(&self, graph: &Graph) -> Result<Bindings, Error> {
        let mut labels = Vec::new();
        for dim in graph.inputs().iter().flat_map(|port| port.declared.leaf_dims()) {
            labels.extend(dim.as_symbol().cloned());
            labels.extend(dim.read_label().symbols());
        }
        let mut bindings = Bindings::default();
        for Assignment { name, sizes } in &self.dims {
            if !labels.contains(name) {
                return Err(Error::Refused(format!(
                    "no input has a dimension {name:?}; they have {:?}",
                    labels.iter().unique().collect_vec()
                )));
            }
            let [size] = sizes.as_slice() else {
                return Err(Error::Refused(format!("the dimension {name:?} takes one size")));
            };
            check_agrees(&bindings, name, size)?;
            bindings.insert(name.clone(), size.clone());
        }
        Ok(bindings)
    }
}

/// `named`, and each label to which the new shapes of inputs give one size. A label that they give
/// several sizes stands for different axes, and no other input follows it.
fn with_implied_bindings(
    graph: &Graph,
    named: &Bindings,
    shapes: &[(usize, &[Dim])],
) -> Result<Bindings, Error> {
    let axes = shapes
        .iter()
        .flat_map(|&(index, sizes)| graph.inputs()[index].declared.leaf_dims().iter().zip(sizes));
    let labelled = axes.filter_map(|(old, new)| Some((label_of(old)?, new))).collect_vec();
    for (label, size) in &labelled {
        check_agrees(named, label, size)?;
    }
    let mut bindings = named.clone();
    for (label, sizes) in labelled.into_iter().into_group_map() {
        if let Ok(size) = sizes.into_iter().all_equal_value() {
            bindings.insert(label, size.clone());
        }
    }
    Ok(bindings)
}

fn check_defaults_fit(graph: &Graph) -> Result<(), Error> {
    for port in graph.inputs() {
        let input = &graph[port.value()];
        let Some(default) = input.weight.as_ref().map(|weight| weight.ty()) else { continue };
        let mut sizes = port.declared.leaf_dims().iter().zip(default.leaf_dims());
        if sizes.any(|(size, own)| matches!(size, Dim::Fixed(0..)) && size != own) {
            return Err(Error::Refused(format!(
                "the input {:?} cannot be {}, since its default is {default}",
                input.name, port.declared
            )));
        }
    }
    Ok(())
}

fn check_agrees(bindings: &Bindings, name: &Name, size: &Dim) -> Result<(), Error> {
    match bindings.get(name) {
        Some(other) if other != size => {
            Err(Error::Refused(format!("the dimension {name:?} cannot be both {other} and {size}")))
        }
        _ => Ok(()),
    }
}

/// A label that spells arithmetic follows once all the names in it are fixed.
fn substitute(ty: &Type, bindings: &Bindings) -> Type {
    let lookup = |name: &Name| bindings.get(name).cloned();
    ty.map_dims(|dim| {
        let direct = dim.substitute(&lookup);
        match direct.read_label().substitute(&lookup) {
            size @ Dim::Fixed(0..) if direct == *dim => size,
            _ => direct,
        }
    })
}

impl Assignment {
    /// The position of the input that it names, if that can have its shape.
    fn position(&self, graph: &Graph) -> Result<usize, Error> {
        let Assignment { name, sizes } = self;
        let names = graph.inputs().iter().map(|port| &graph[port.value()].name);
        let index = names.clone().position(|input| input == name);
        let index = index.ok_or_else(|| {
            Error::Refused(format!(
                "there is no input {name:?}; there are {:?}",
                names.collect_vec()
            ))
        })?;
        let declared = &graph.inputs()[index].declared;
        let contradicts = |(old, new): (&Dim, &Dim)| matches!(old, Dim::Fixed(0..)) && old != new;
        let fits =
            |old: &[Dim]| old.len() == sizes.len() && !old.iter().zip(sizes).any(contradicts);
        if declared.as_tensor().is_none() || !declared.shape().is_none_or(fits) {
            return Err(Error::Refused(format!(
                "the input {name:?} is {declared}, so it cannot have the shape {sizes:?}"
            )));
        }
        Ok(index)
    }
}
