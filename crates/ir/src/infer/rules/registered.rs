//! The shape rules of dialects that are registered from outside.

use std::sync::{PoisonError, RwLock};

use crate::dialect::{self, Dialect, DialectError};
use crate::infer::outcome::{Outcome, Stop};
use crate::infer::site::Site;

/// The shape rules of a dialect.
pub type ShapeRules = fn(&mut Site<'_>) -> Outcome;

/// By domain.
static RULES: RwLock<Vec<(&str, ShapeRules)>> = RwLock::new(Vec::new());

/// Adds a dialect for the rest of the process. `table` has the format of the built-in tables,
/// which `docs/architecture.md` describes.
pub fn register(
    domain: &'static str,
    table: &'static str,
    shape_rules: ShapeRules,
) -> Result<&'static Dialect, DialectError> {
    // Locked first, so that no other thread can find the dialect without its rules.
    let mut rules = RULES.write().unwrap_or_else(PoisonError::into_inner);
    let dialect = dialect::add(domain, table)?;
    rules.push((domain, shape_rules));
    Ok(dialect)
}

pub fn apply(site: &mut Site<'_>) -> Outcome {
    let shape_rules = rules_of(site.schema.dialect.domain).ok_or(Stop::NoRule)?;
    shape_rules(site)
}

fn rules_of(domain: &str) -> Option<ShapeRules> {
    let all = RULES.read().unwrap_or_else(PoisonError::into_inner);
    all.iter().find(|(own, _)| *own == domain).map(|(_, rules)| *rules)
}
