//! Reads operator tables. `scripts/operator_tables.py` writes the built-in ones.
//!
//! A row is one version of an operator, oldest first, with seven columns between tabs:
//!
//! | Column | Example | Notes |
//! | --- | --- | --- |
//! | name | `Clip` | |
//! | first opset | `13` | `-` follows if deprecated |
//! | fewest inputs, outputs | `1 1` | |
//! | inputs | `input:T min:T?` | `?` optional, `*` variadic, `~` variadic of mixed types |
//! | outputs | `output:T` | |
//! | attributes | `axis:int=-1 to:int!` | `=` default, `!` required |
//! | type variables | `T=tensor:f16,f32+seq:f32` | also `opt:`, `optseq:` and `other:` |

use itertools::Itertools;

use super::formal::{Arity, AttrSchema, Formal, TypeSet};
use crate::{AttrKind, AttrValue, DType};

/// One row of a table. Its fields mean what those of a [`Schema`](super::Schema) do.
pub(super) struct Row {
    pub name: &'static str,
    pub since: i64,
    pub deprecated: bool,
    pub min_inputs: usize,
    pub min_outputs: usize,
    pub inputs: Vec<Formal>,
    pub outputs: Vec<Formal>,
    pub attributes: Vec<AttrSchema>,
}

impl Row {
    pub fn parse(text: &'static str) -> Option<Row> {
        let (name, since, fewest, inputs, outputs, attributes, variables) =
            text.split('\t').collect_tuple()?;
        let variables = words(variables, |word| {
            let (name, types) = word.split_once('=')?;
            Some((name, type_set(types)?))
        })?;
        let (min_inputs, min_outputs) = fewest.split_once(' ')?;
        Some(Row {
            name,
            since: since.trim_end_matches('-').parse().ok()?,
            deprecated: since.ends_with('-'),
            min_inputs: min_inputs.parse().ok()?,
            min_outputs: min_outputs.parse().ok()?,
            inputs: words(inputs, |word| formal(word, &variables))?,
            outputs: words(outputs, |word| formal(word, &variables))?,
            attributes: words(attributes, attribute)?,
        })
    }
}

fn words<T>(column: &'static str, parse: impl Fn(&'static str) -> Option<T>) -> Option<Vec<T>> {
    column.split_ascii_whitespace().map(parse).collect()
}

fn formal(word: &'static str, variables: &[(&str, TypeSet)]) -> Option<Formal> {
    let (name, rest) = word.split_once(':')?;
    let arity = match rest.chars().last()? {
        '?' => Arity::Optional,
        '*' => Arity::Variadic,
        '~' => Arity::Mixed,
        _ => Arity::Single,
    };
    let variable =
        variables.iter().position(|(name, _)| *name == rest.trim_end_matches(['?', '*', '~']))?;
    Some(Formal { name, arity, variable, types: variables[variable].1 })
}

fn attribute(word: &'static str) -> Option<AttrSchema> {
    let (name, rest) = word.split_once(':')?;
    let (kind, default) =
        rest.split_once('=').map_or((rest, None), |(kind, text)| (kind, Some(text)));
    let kind = AttrKind::from_name(kind.trim_end_matches('!'))?;
    let default = match default {
        Some(text) => Some(default_value(kind, text)?),
        None => None,
    };
    Some(AttrSchema { name, kind, required: rest.ends_with('!'), default })
}

fn default_value(kind: AttrKind, text: &'static str) -> Option<AttrValue> {
    let items = || text.split_terminator(',');
    Some(match kind {
        AttrKind::Float => AttrValue::Float(text.parse().ok()?),
        AttrKind::Int => AttrValue::Int(text.parse().ok()?),
        AttrKind::String => AttrValue::String(text.into()),
        AttrKind::Floats => AttrValue::Floats(items().map(str::parse).try_collect().ok()?),
        AttrKind::Ints => AttrValue::Ints(items().map(str::parse).try_collect().ok()?),
        AttrKind::Strings => AttrValue::Strings(items().map(Into::into).collect()),
        _ => return None,
    })
}

fn type_set(text: &str) -> Option<TypeSet> {
    let mut set = TypeSet::default();
    for group in text.split_terminator('+') {
        let (container, names) = group.split_once(':')?;
        let mut names = names.split_terminator(',');
        let mask =
            names.try_fold(0, |mask, name| Some(mask | 1 << DType::from_name(name)?.code()))?;
        match container {
            "tensor" => set.tensor = mask,
            "seq" => set.sequence = mask,
            "opt" => set.optional_tensor = mask,
            "optseq" => set.optional_sequence = mask,
            "other" => set.other = true,
            _ => return None,
        }
    }
    Some(set)
}
