//! The flags of the options that the library declares.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use graphlathe::rewrite::manager::{Arity, Declaration, Declared, Options};
use graphlathe::{PrecisionOptions, Settings};

/// The flag that all other options of precision need.
pub const PRECISION: &str = "precision";
pub const PRECISION_HEADING: &str = "Precision";

/// A struct of options, as a command takes it.
pub trait Flags: Sized {
    /// Its flags.
    fn flags() -> Vec<Arg>;
    /// Reads what was given, by the options' keys.
    fn read(given: &ArgMatches) -> Result<Self, graphlathe::rewrite::Error>;
}

/// Lets clap flatten a `T` into a command's arguments.
#[derive(Default)]
pub struct Given<T>(pub T);

impl<T: Flags> Args for Given<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::flags())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Flags> FromArgMatches for Given<T> {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        T::read(given).map(Given).map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, error))
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(given)?;
        Ok(())
    }
}

impl Flags for Settings {
    fn flags() -> Vec<Arg> {
        Settings::OPTIONS.iter().filter_map(flag).collect()
    }

    fn read(given: &ArgMatches) -> Result<Settings, graphlathe::rewrite::Error> {
        Declared::read(&values::<Settings>(given))
    }
}

/// The settings that fix shapes, and no others.
pub struct Shapes(pub Settings);

impl Flags for Shapes {
    fn flags() -> Vec<Arg> {
        let fixes_shapes = |option: &&Declaration| matches!(option.field, "input_shapes" | "dims");
        Settings::OPTIONS.iter().filter(fixes_shapes).filter_map(flag).collect()
    }

    fn read(given: &ArgMatches) -> Result<Shapes, graphlathe::rewrite::Error> {
        Flags::read(given).map(Shapes)
    }
}

/// `None` if the precision is to stay.
impl Flags for Option<PrecisionOptions> {
    fn flags() -> Vec<Arg> {
        let mut flags = Vec::new();
        for flag in PrecisionOptions::OPTIONS.iter().filter_map(flag) {
            let flag = flag.help_heading(PRECISION_HEADING);
            flags.push(if flag.get_id() == PRECISION { flag } else { flag.requires(PRECISION) });
        }
        flags
    }

    fn read(given: &ArgMatches) -> Result<Self, graphlathe::rewrite::Error> {
        if !given.contains_id(PRECISION) {
            return Ok(None);
        }
        PrecisionOptions::read(&values::<PrecisionOptions>(given)).map(Some)
    }
}

/// The flags that cannot be given beside a plan, which holds their values.
pub fn settled_by_plans() -> Vec<&'static str> {
    let settings = Settings::OPTIONS.iter().filter(|option| option.is_in_plans);
    settings.filter_map(|option| option.flag).chain([PRECISION]).collect()
}

fn flag(option: &Declaration) -> Option<Arg> {
    let name = option.flag?;
    let mut flag = Arg::new(name).long(name).help(option.help).help_heading(option.group);
    let check = option.check;
    let checked = move |text: &str| check(text).map(|()| text.to_owned());
    flag = match option.arity {
        Arity::Switch => return Some(flag.action(ArgAction::SetTrue)),
        Arity::One => flag.action(ArgAction::Set),
        Arity::Many => flag.action(ArgAction::Append),
    };
    if let Some(value) = option.implicit {
        flag = flag.num_args(0..=1).require_equals(true).default_missing_value(value);
    }
    if option.is_comma_list {
        flag = flag.value_delimiter(',');
    }
    Some(flag.value_name(option.value).value_parser(checked))
}

/// The text of each flag of `T` that the command has, under the option's key.
fn values<T: Declared>(given: &ArgMatches) -> Options {
    let mut options = Options::default();
    for option in T::OPTIONS {
        if let Some(name) = option.flag
            && let Ok(Some(texts)) = given.try_get_raw(name)
        {
            options = options.with(option.key, texts.map(|text| text.to_string_lossy()));
        }
    }
    options
}
