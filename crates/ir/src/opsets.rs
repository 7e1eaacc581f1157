//! The imports of a model or a function.

use crate::{Name, Operator};

/// The version at which each domain is imported, in the file's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opsets(pub Vec<(Name, i64)>);

impl Opsets {
    /// The version of `domain`. If it is imported twice, the later import counts.
    pub fn get(&self, domain: &str) -> Option<i64> {
        self.0.iter().rfind(|(name, _)| name == domain).map(|(_, version)| *version)
    }

    /// Imports `domain` at `version`, or changes the version. No node changes with it.
    pub fn set(&mut self, domain: &str, version: i64) {
        if self.get(domain).is_none() {
            self.0.push((domain.into(), version));
        }
        for (name, imported) in &mut self.0 {
            if name == domain {
                *imported = version;
            }
        }
    }

    /// The operator that `name` means under these imports.
    pub fn resolve(&self, domain: &str, name: &str) -> Operator {
        Operator::resolve(domain, name, self.get(domain).unwrap_or(0))
    }
}
