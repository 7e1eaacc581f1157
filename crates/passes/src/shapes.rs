//! Passes about the shapes of values: inferring them, and fixing those of the inputs.

use std::str::FromStr;

use graphlathe_ir::infer::{infer, is_fresh};
use graphlathe_ir::verify::{Stage, verify};
use graphlathe_ir::{Dim, Graph, Model, Name, Type};
use itertools::Itertools;

use crate::context::Form;
use crate::manager::{Options, Pass, PassInfo};
use crate::sanitize::structure;
use crate::{Context, Error};

pub(crate) fn passes() -> Vec<PassInfo> {
    let infer_shapes = |options: &Options| {
        let refine = options.get("outputs")?.unwrap_or(true);
        Ok(move |model: &mut Model, context: &mut Context<'_>| {
            establish_types(model, context)?;
            if refine {
                refine_outputs(&mut model.graph);
            }
            Ok(())
        })
    };
    let fix_shapes = |options: &Options| {
        Ok(FixShapes { inputs: options.all("input")?, dims: options.all("dim")? })
    };
    vec![
        PassInfo::with_options(
            "infer-shapes",
            "Works out the type and shape of every value.",
            infer_shapes,
        )
        .option("outputs", "false leaves the declared shapes of the model's outputs as they are"),
        PassInfo::with_options(
            "fix-shapes",
            "Fixes or renames dimensions of the inputs.",
            fix_shapes,
        )
        .option(
            "input",
            "\"NAME=1,3,224,224\": the shape of an input; an axis can also be a name; repeatable",
        )
        .option("dim", "\"batch=1\" fixes a named dimension, \"batch=N\" renames it; repeatable"),
    ]
}

/// Sorts the model and infers its types. The first time, it also holds them against the schemas.
pub(crate) fn establish_types(model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
    if context.form > Form::Raw {
        return Ok(infer(model)?);
    }
    structure::sort(model, context)?;
    structure::prune_outputs(model, context)?;
    let shapes = infer(model);
    let mut problems =
        verify(model, Stage::Sanitized).err().map(|found| found.0).unwrap_or_default();
    problems.extend(shapes.err().into_iter().flat_map(|found| found.0));
    context.form = Form::Typed;
    Ok(graphlathe_ir::verify::Diagnostics::check(problems)?)
}

/// Replaces the declared types of outputs by inferred ones. An axis that inference cannot put in
/// terms of the inputs keeps its declared name.
fn refine_outputs(graph: &mut Graph) {
    for block in graph.blocks() {
        for index in 0..graph[block].outputs().len() {
            let port = &graph[block].outputs()[index];
            let (declared, inferred) = (&port.declared, &graph[port.value()].ty);
            if inferred.leaf().is_none_or(|leaf| leaf.dtype.is_none() || leaf.shape.is_none()) {
                continue;
            }
            let mut names =
                declared.leaf_dims().iter().filter(|_| declared.rank() == inferred.rank());
            let refined = inferred.map_dims(|dim| match names.next() {
                Some(name)
                    if name.as_symbol().is_some()
                        && dim.as_symbol().is_some_and(|symbol| is_fresh(symbol)) =>
                {
                    name.clone()
                }
                _ => dim.clone(),
            });
            let container = if *declared == Type::Unknown { inferred } else { declared };
            graph[block].outputs_mut()[index].declared =
                container.map_leaf(|_| refined.leaf().cloned().unwrap_or_default());
        }
    }
}

/// `NAME=SIZE,SIZE,...`, where a size is a number or a name.
struct Assignment {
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

struct FixShapes {
    inputs: Vec<Assignment>,
    dims: Vec<Assignment>,
}

impl Pass for FixShapes {
    fn run(&self, model: &mut Model, context: &mut Context<'_>) -> Result<(), Error> {
        let graph = &mut model.graph;
        let mut bindings = Vec::new();
        for Assignment { name, sizes } in &self.dims {
            let symbols = graph
                .inputs()
                .iter()
                .flat_map(|port| port.declared.leaf_dims())
                .filter_map(Dim::as_symbol);
            if !symbols.clone().contains(name) {
                return Err(Error::Refused(format!(
                    "no input has a dimension {name:?}; they have {:?}",
                    symbols.unique().collect_vec()
                )));
            }
            let size = sizes
                .iter()
                .exactly_one()
                .map_err(|_| Error::Refused(format!("the dimension {name:?} takes one size")))?;
            bind(&mut bindings, name, size)?;
        }
        let mut shapes = Vec::new();
        for input in &self.inputs {
            shapes.push((input.bind_to(graph, &mut bindings)?, &input.sizes));
        }
        let lookup = |symbol: &Name| {
            bindings.iter().find(|(name, _)| name == symbol).map(|(_, size)| size.clone())
        };
        let substitute = |ty: &Type| ty.map_dims(|dim| dim.substitute(&lookup));
        graph
            .blocks()
            .into_iter()
            .for_each(|block| graph.update_ports(block, |declared, _| substitute(declared)));
        graph
            .values()
            .collect_vec()
            .into_iter()
            .for_each(|value| graph[value].ty = substitute(&graph[value].ty));
        for (index, sizes) in shapes {
            let declared = &mut graph[Graph::MAIN].inputs_mut()[index].declared;
            *declared = declared.with_shape(Some(sizes.as_slice().into()));
        }
        establish_types(model, context)?;
        refine_outputs(&mut model.graph);
        Ok(())
    }
}

impl Assignment {
    /// Finds the input, and binds the names of its axes, which other inputs may share.
    fn bind_to(&self, graph: &Graph, bindings: &mut Vec<(Name, Dim)>) -> Result<usize, Error> {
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
        for (old, new) in declared.leaf_dims().iter().zip(sizes) {
            old.as_symbol()
                .filter(|name| name.chars().any(char::is_alphabetic))
                .map_or(Ok(()), |name| bind(bindings, name, new))?;
        }
        Ok(index)
    }
}

fn bind(bindings: &mut Vec<(Name, Dim)>, name: &Name, size: &Dim) -> Result<(), Error> {
    if let Some((_, other)) = bindings.iter().find(|(bound, other)| bound == name && other != size)
    {
        return Err(Error::Refused(format!(
            "the dimension {name:?} cannot be both {other} and {size}"
        )));
    }
    bindings.push((name.clone(), size.clone()));
    Ok(())
}
