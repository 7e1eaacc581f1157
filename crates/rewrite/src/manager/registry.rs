//! The passes that a pipeline can name.

use graphlathe_ir::Model;
use itertools::Itertools;

use super::declared::{Arity, Declared};
use super::pass::{Pass, Rules};
use super::pipeline::{Invocation, Options};
use crate::context::Context;
use crate::engine::{Need, Rule};
use crate::error::Error;

type Builder = Box<dyn Fn(&Options) -> Result<Box<dyn Pass>, Error> + Send + Sync>;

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
    /// Whether it may be given several times.
    pub repeatable: bool,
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
        run: fn(&mut Model, &mut Context<'_>) -> Result<(), Error>,
    ) -> PassInfo {
        PassInfo::with_options(name, summary, move |_| Ok(run))
    }

    /// A pass that applies `rules` until none of them matches.
    pub fn of_rules(name: &'static str, summary: &'static str, rules: Vec<Rule>) -> PassInfo {
        let names = rules.iter().map(|rule| rule.name).unique().collect();
        let build = move |_: &Options| Ok(Rules { rules: rules.clone(), need: Need::Optional });
        PassInfo { rules: names, ..PassInfo::with_options(name, summary, build) }.canonical()
    }

    /// Like [`PassInfo::of_rules`], for rules that the result needs: they cannot be skipped, and no
    /// limit on rewrites stops them.
    pub fn of_essential_rules(
        name: &'static str,
        summary: &'static str,
        rules: Vec<Rule>,
    ) -> PassInfo {
        let names = rules.iter().map(|rule| rule.name).unique().collect();
        let build = move |_: &Options| Ok(Rules { rules: rules.clone(), need: Need::Essential });
        let info = PassInfo::with_options(name, summary, build);
        PassInfo { rules: names, ..info }.canonical().essential()
    }

    /// Declares an option.
    pub fn option(mut self, name: &'static str, help: &'static str) -> PassInfo {
        self.options.push(OptionInfo { name, help, repeatable: false });
        self
    }

    /// Declares all options of `T`.
    pub fn options_of<T: Declared>(mut self) -> PassInfo {
        for option in T::OPTIONS {
            let repeatable = option.arity == Arity::Many;
            self.options.push(OptionInfo { name: option.key, help: option.help, repeatable });
        }
        self
    }

    /// Names the rewrites of a pass that is not made of rules, so that they can be skipped.
    pub fn with_rewrites(self, names: &[&'static str]) -> PassInfo {
        PassInfo { rules: names.to_vec(), ..self }
    }

    /// Has the manager bring the model into canonical form first.
    pub fn canonical(self) -> PassInfo {
        PassInfo { needs_canonical: true, ..self }
    }

    /// Says that it cannot be skipped.
    pub fn essential(self) -> PassInfo {
        PassInfo { essential: true, ..self }
    }

    pub(super) fn build(&self, options: &Options) -> Result<Box<dyn Pass>, Error> {
        (self.build)(options).map_err(|error| Error::Pipeline(format!("{}: {error}", self.name)))
    }
}

/// The passes that a pipeline can name.
pub struct Registry {
    passes: Vec<PassInfo>,
    retired: Vec<&'static str>,
    pub(super) enters_canonical_form: &'static str,
    pub(super) leaves_canonical_form: &'static str,
}

impl Registry {
    /// An empty registry. The two passes that it is told of must be registered before they are needed.
    pub fn new(
        enters_canonical_form: &'static str,
        leaves_canonical_form: &'static str,
    ) -> Registry {
        Registry {
            passes: Vec::new(),
            retired: Vec::new(),
            enters_canonical_form,
            leaves_canonical_form,
        }
    }

    /// Adds a pass, in place of any of the same name.
    pub fn register(&mut self, pass: PassInfo) {
        self.passes.retain(|other| other.name != pass.name);
        self.passes.push(pass);
    }

    /// Names a rule that no longer exists, but that scripts and saved plans may still skip.
    pub fn retire(&mut self, rule: &'static str) {
        self.retired.push(rule);
    }

    /// In the order in which they were added.
    pub fn passes(&self) -> &[PassInfo] {
        &self.passes
    }

    /// The pass that `call` names, if it has all of the call's options.
    pub(super) fn find(
        &self,
        Invocation { name, options }: &Invocation,
    ) -> Result<&PassInfo, Error> {
        let Some(info) = self.passes.iter().find(|pass| pass.name == name) else {
            let known = self.passes.iter().map(|pass| pass.name).join(", ");
            return Err(Error::Pipeline(format!("there is no pass {name:?}; there are {known}")));
        };
        let known = info.options.iter().map(|option| option.name).collect_vec();
        for (key, _) in &options.0 {
            if !known.contains(&key.as_str()) {
                let known = if known.is_empty() { "none".into() } else { known.join(", ") };
                let message = format!("{name} has no option {key:?}; it has {known}");
                return Err(Error::Pipeline(message));
            }
        }
        Ok(info)
    }

    pub(super) fn check_skippable(&self, name: &str) -> Result<(), Error> {
        match self.passes.iter().find(|pass| pass.name == name || pass.rules.contains(&name)) {
            Some(pass) if pass.essential => {
                Err(Error::Pipeline(format!("{name} cannot be skipped")))
            }
            Some(_) => Ok(()),
            None if self.retired.contains(&name) => Ok(()),
            None => Err(Error::Pipeline(format!("there is no pass or rule {name:?} to skip"))),
        }
    }
}
