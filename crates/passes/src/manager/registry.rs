//! The passes that a pipeline can name.

use itertools::Itertools;

use super::{Invocation, Options, Pass};
use crate::rewrite::{self, Rule};
use crate::{Context, Error, contrib, fuse, opset, precision, sanitize, shapes, simplify};

type Builder = Box<dyn Fn(&Options) -> Result<Box<dyn Pass>, Error> + Send + Sync>;

/// Rules of earlier releases, which scripts and saved plans may still skip.
const RETIRED: [&str; 2] = ["attention-zero-sizes", "group-norm"];

/// How to make a pass, and what `graphlathe passes` says of it.
#[derive(serde::Serialize)]
pub struct PassInfo {
    /// As a pipeline names it.
    pub name: &'static str,
    /// One sentence on what it does.
    pub summary: &'static str,
    /// A pipeline that gives any other is refused.
    pub options: Vec<OptionInfo>,
    /// The names of its rules, which can be skipped one by one.
    pub rules: Vec<&'static str>,
    /// Whether the model must be in canonical form first.
    pub needs_canonical: bool,
    /// Whether the result would be wrong or unwritable without it.
    pub essential: bool,
    #[serde(skip)]
    build: Builder,
}

/// An option that a pass takes.
#[derive(serde::Serialize)]
pub struct OptionInfo {
    /// Its key in a pipeline.
    pub name: &'static str,
    /// What it means, and its default.
    pub help: &'static str,
}

impl PassInfo {
    /// A pass that `build` makes from its options. Declare those with [`PassInfo::option`].
    pub fn with_options<P: Pass + 'static>(
        name: &'static str,
        summary: &'static str,
        build: impl Fn(&Options) -> Result<P, Error> + Send + Sync + 'static,
    ) -> PassInfo {
        let build: Builder = Box::new(move |options| Ok(Box::new(build(options)?)));
        PassInfo {
            name,
            summary,
            options: Vec::new(),
            rules: Vec::new(),
            needs_canonical: false,
            essential: false,
            build,
        }
    }

    /// A pass without options.
    pub fn new(
        name: &'static str,
        summary: &'static str,
        run: fn(&mut graphlathe_ir::Model, &mut Context<'_>) -> Result<(), Error>,
    ) -> PassInfo {
        PassInfo::with_options(name, summary, move |_| Ok(run))
    }

    /// A pass that applies `rules` until none of them matches.
    pub fn of_rules(name: &'static str, summary: &'static str, rules: Vec<Rule>) -> PassInfo {
        let names = rules.iter().map(|rule| rule.name).unique().collect();
        let build = move |_: &Options| Ok(rewrite::Rules(rules.clone()));
        PassInfo { rules: names, ..PassInfo::with_options(name, summary, build) }.canonical()
    }

    /// Declares an option.
    pub fn option(mut self, name: &'static str, help: &'static str) -> PassInfo {
        self.options.push(OptionInfo { name, help });
        self
    }

    /// Names the rewrites of a pass that is not made of rules, so that they can be skipped.
    pub fn with_rewrites(self, names: &[&'static str]) -> PassInfo {
        PassInfo { rules: names.to_vec(), ..self }
    }

    /// Has the manager run `canonicalize` first, unless the model is in that form.
    pub fn canonical(self) -> PassInfo {
        PassInfo { needs_canonical: true, ..self }
    }

    pub(crate) fn essential(self) -> PassInfo {
        PassInfo { essential: true, ..self }
    }
}

/// The passes that a pipeline can name. The default one has the built-in passes.
pub struct Registry {
    passes: Vec<PassInfo>,
}

impl Default for Registry {
    /// Holds the built-in passes.
    fn default() -> Registry {
        let groups = [
            sanitize::passes(),
            shapes::passes(),
            opset::passes(),
            contrib::passes(),
            simplify::passes(),
            fuse::passes(),
            precision::passes(),
            crate::lowering::passes(),
            crate::circle::passes(),
            crate::mdf::passes(),
        ];
        Registry { passes: groups.into_iter().flatten().collect() }
    }
}

impl Registry {
    /// Adds a pass, in place of any of the same name.
    pub fn register(&mut self, pass: PassInfo) {
        self.passes.retain(|other| other.name != pass.name);
        self.passes.push(pass);
    }

    /// In the order in which they were added.
    pub fn passes(&self) -> &[PassInfo] {
        &self.passes
    }

    pub(super) fn build(&self, call: &Invocation) -> Result<(&PassInfo, Box<dyn Pass>), Error> {
        let Invocation { name, options } = call;
        let info = self.passes.iter().find(|pass| pass.name == name).ok_or_else(|| {
            Error::Pipeline(format!(
                "there is no pass {name:?}; there are {}",
                self.passes.iter().map(|p| p.name).join(", ")
            ))
        })?;
        if let Some((key, _)) =
            options.0.iter().find(|(key, _)| !info.options.iter().any(|option| option.name == key))
        {
            let known = if info.options.is_empty() {
                "none".into()
            } else {
                info.options.iter().map(|o| o.name).join(", ")
            };
            return Err(Error::Pipeline(format!("{name} has no option {key:?}; it has {known}")));
        }
        let pass =
            (info.build)(options).map_err(|error| Error::Pipeline(format!("{name}: {error}")))?;
        Ok((info, pass))
    }

    pub(super) fn check_skippable(&self, name: &str) -> Result<(), Error> {
        match self.passes.iter().find(|pass| pass.name == name || pass.rules.contains(&name)) {
            Some(pass) if pass.essential => {
                Err(Error::Pipeline(format!("{name} cannot be skipped")))
            }
            Some(_) => Ok(()),
            None if RETIRED.contains(&name) => Ok(()),
            None => Err(Error::Pipeline(format!("there is no pass or rule {name:?} to skip"))),
        }
    }
}
