//! Holds a node against a schema.

use smallvec::SmallVec;

use super::formal::{Arity, Formal};
use super::schema::Schema;
use crate::{Attribute, Type};

/// The types of a node's inputs or outputs; `None` where one is left out.
pub type Operands<'a> = SmallVec<[Option<&'a Type>; 6]>;

impl Schema {
    /// Whether a node may have these inputs, outputs and attributes. What is unknown of a type passes.
    pub fn check(
        &self,
        inputs: &Operands<'_>,
        outputs: &Operands<'_>,
        attributes: &[Attribute],
    ) -> Result<(), String> {
        check_arity(inputs, &self.inputs, self.min_inputs, "input")?;
        check_arity(outputs, &self.outputs, self.min_outputs, "output")?;
        self.check_attributes(attributes)?;
        let inputs = inputs.iter().enumerate().map(|(index, ty)| self.input(index).zip(*ty));
        let outputs = outputs.iter().enumerate().map(|(index, ty)| self.output(index).zip(*ty));
        let mut bound = SmallVec::<[(&Formal, &Type); 4]>::new();
        for (formal, ty) in inputs.chain(outputs).flatten() {
            if !formal.types.allows(ty) {
                return Err(format!("{:?} cannot be {ty} in version {}", formal.name, self.since));
            }
            if formal.arity == Arity::Mixed || ty.leaf_dtype().is_none() {
                continue;
            }
            match bound.iter().find(|(first, _)| first.variable == formal.variable) {
                Some((first, other)) if ty.kind_differs(other) => {
                    return Err(format!(
                        "{:?} is {other}, but {:?} is {ty}",
                        first.name, formal.name
                    ));
                }
                Some(_) => {}
                None => bound.push((formal, ty)),
            }
        }
        Ok(())
    }

    fn check_attributes(&self, attributes: &[Attribute]) -> Result<(), String> {
        for (index, Attribute { name, value, .. }) in attributes.iter().enumerate() {
            if attributes[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(format!("attribute {name:?} is given twice"));
            }
            match self.attribute(name).map(|expected| expected.kind) {
                // Runtimes reserve names with two underscores, and extend their own dialects in place.
                None if name.starts_with("__") || !self.dialect.domain.is_empty() => {}
                None => return Err(format!("version {} has no attribute {name:?}", self.since)),
                Some(expected) if expected != value.kind() => {
                    return Err(format!(
                        "attribute {name:?} must be {}, not {}",
                        expected.name(),
                        value.kind().name()
                    ));
                }
                Some(_) => {}
            }
        }
        let given = |name: &str| attributes.iter().any(|attribute| attribute.name == name);
        match self.attributes.iter().find(|attribute| attribute.required && !given(attribute.name))
        {
            Some(missing) => Err(format!("attribute {:?} is required", missing.name)),
            None => Ok(()),
        }
    }
}

fn check_arity(
    operands: &Operands<'_>,
    formals: &[Formal],
    fewest: usize,
    side: &str,
) -> Result<(), String> {
    let repeats = formals.last().is_some_and(Formal::repeats);
    if operands.len() > formals.len() && !repeats {
        return Err(format!(
            "it has {} {side}s, but takes at most {}",
            operands.len(),
            formals.len()
        ));
    }
    let absent = |index: usize| operands.get(index).is_none_or(Option::is_none);
    match formals
        .iter()
        .enumerate()
        .find(|(index, formal)| formal.arity == Arity::Single && absent(*index))
    {
        Some((_, formal)) => Err(format!("{side} {:?} is required", formal.name)),
        None if operands.len() < fewest => {
            Err(format!("it has {} {side}s, but needs {fewest}", operands.len()))
        }
        None => Ok(()),
    }
}
