//! Reads YAML within limits, and resolves its merge keys.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Error as _, VariantAccess, Visitor};
use yaml_serde::{Deserializer, Error, Value};

/// The parser refuses more than 128 levels, but only after a scan that is quadratic in the depth.
/// This rough count comes first, and leaves room for brackets in comments and strings.
const MAX_OPEN_BRACKETS: usize = 1000;
/// The most bytes of a document whose aliases are written out, with `VALUE_SIZE` for each value.
const MAX_EXPANDED: usize = 64 << 20;
const VALUE_SIZE: usize = 64;

pub fn parse(text: &str) -> Result<Value, Error> {
    let mut depth = 0usize;
    for byte in text.bytes() {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_OPEN_BRACKETS {
            return Err(Error::custom("its brackets nest deeper than the limit of 128"));
        }
    }
    Budget(&Cell::new(MAX_EXPANDED)).deserialize(Deserializer::from_str(text))?;
    let mut tree = yaml_serde::from_str(text)?;
    merge(&mut tree)?;
    Ok(tree)
}

/// From the inside out, since what is merged may have a merge key of its own.
fn merge(value: &mut Value) -> Result<(), Error> {
    match value {
        Value::Mapping(entries) => entries.values_mut().try_for_each(merge)?,
        Value::Sequence(items) => items.iter_mut().try_for_each(merge)?,
        Value::Tagged(tagged) => merge(&mut tagged.value)?,
        _ => {}
    }
    if value.get("<<").is_some() { value.apply_merge() } else { Ok(()) }
}

/// Walks a document and keeps nothing, until the bytes that are left run out.
#[derive(Clone, Copy)]
struct Budget<'a>(&'a Cell<usize>);

impl Budget<'_> {
    fn spend<E: de::Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.0.get().checked_sub(bytes);
        let left = left.ok_or_else(|| E::custom("it expands to more than the limit of 64 MiB"))?;
        self.0.set(left);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Budget<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, source: D) -> Result<(), D::Error> {
        self.spend(VALUE_SIZE)?;
        source.deserialize_any(self)
    }
}

macro_rules! free {
    ($($method:ident($($scalar:ty)?)),*) => {
        $(fn $method<E: de::Error>(self $(, _: $scalar)?) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for Budget<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    free!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64)
    );

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.spend(text.len())
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<(), A::Error> {
        tagged.variant_seed(self)?.1.newtype_variant_seed(self)
    }
}
