//! Structs of options, in which each option is declared once.
//!
//! From the one declaration come the field, its key in a pipeline, its flag and its help in the
//! command, and the way that Python's keyword is read.

use std::fmt::Display;
use std::str::FromStr;

use super::pipeline::Options;
use crate::error::Error;

/// Declares a struct and implements [`Declared`] for it. A field's comment is the option's help.
///
/// ```
/// use graphlathe_rewrite::manager::{Declaration, Declared, Options};
///
/// graphlathe_rewrite::declare_options! {
///     /// How loops are unrolled.
///     pub struct Unrolling {
///         /// The most trips that are unrolled
///         pub trips: Option<usize> = Declaration::key("trips").flag("max-trips").value("N"),
///     }
/// }
///
/// let options = Options::default().with("trips", [4]);
/// assert_eq!(Unrolling::read(&options)?.trips, Some(4));
/// assert_eq!(Unrolling::read(&options)?.to_options(), options);
/// # Ok::<(), graphlathe_rewrite::Error>(())
/// ```
#[macro_export]
macro_rules! declare_options {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $($(#[doc = $help:literal])+ pub $field:ident: $ty:ty = $declaration:expr,)*
        }
    ) => {
        $(#[$attribute])*
        pub struct $name {
            $($(#[doc = $help])+ pub $field: $ty,)*
        }

        impl $crate::manager::Declared for $name {
            const OPTIONS: &'static [$crate::manager::Declaration] =
                &[$($declaration.of_field::<$ty>(stringify!($field), concat!($($help),+))),*];

            fn read(options: &$crate::manager::Options) -> Result<$name, $crate::Error> {
                Ok($name { $($field: $crate::manager::Field::read(options, $declaration.key)?),* })
            }

            fn to_options(&self) -> $crate::manager::Options {
                $crate::manager::Options::default()
                    $(.with($declaration.key, $crate::manager::Field::texts(&self.$field)))*
            }
        }
    };
}

/// A struct that [`declare_options!`] has declared.
pub trait Declared: Sized {
    /// One for each field, in order.
    const OPTIONS: &'static [Declaration];

    /// Reads each field from the values under its key.
    fn read(options: &Options) -> Result<Self, Error>;

    /// The inverse of [`Declared::read`]. What is not given is left out.
    fn to_options(&self) -> Options;
}

/// All that is said of one option.
#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    /// Its name in a pipeline.
    pub key: &'static str,
    /// Its name in the command, without the dashes; `None` if users do not set it there.
    pub flag: Option<&'static str>,
    /// What stands for its value in the command's help.
    pub value: &'static str,
    /// The value that the flag has if none follows it.
    pub implicit: Option<&'static str>,
    /// Whether several values may stand between commas.
    pub is_comma_list: bool,
    /// The heading under which the command's help lists it.
    pub group: Option<&'static str>,
    /// Whether a saved plan holds it, so that it cannot be given beside one.
    pub is_in_plans: bool,
    /// The name of its field.
    pub field: &'static str,
    /// What it means, and its default.
    pub help: &'static str,
    /// How many values it takes.
    pub arity: Arity,
    /// Says what is wrong with one value.
    pub check: fn(&str) -> Result<(), String>,
}

/// How many values an option takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    /// It is on or off.
    Switch,
    /// One at most.
    One,
    /// Any number.
    Many,
}

impl Declaration {
    /// An option of this name, which is also its flag.
    pub const fn key(key: &'static str) -> Declaration {
        Declaration {
            key,
            flag: Some(key),
            value: "X",
            implicit: None,
            is_comma_list: false,
            group: None,
            is_in_plans: false,
            field: "",
            help: "",
            arity: Arity::One,
            check: |_| Ok(()),
        }
    }

    /// Gives it a flag that differs from its key.
    pub const fn flag(self, flag: &'static str) -> Declaration {
        Declaration { flag: Some(flag), ..self }
    }

    /// Leaves it out of the command and of Python.
    pub const fn no_flag(self) -> Declaration {
        Declaration { flag: None, ..self }
    }

    /// Sets [`Declaration::value`](field@Declaration::value).
    pub const fn value(self, value: &'static str) -> Declaration {
        Declaration { value, ..self }
    }

    /// Sets [`Declaration::implicit`](field@Declaration::implicit).
    pub const fn implicit(self, value: &'static str) -> Declaration {
        Declaration { implicit: Some(value), ..self }
    }

    /// Sets [`Declaration::is_comma_list`].
    pub const fn comma_list(self) -> Declaration {
        Declaration { is_comma_list: true, ..self }
    }

    /// Sets [`Declaration::group`](field@Declaration::group).
    pub const fn group(self, heading: &'static str) -> Declaration {
        Declaration { group: Some(heading), ..self }
    }

    /// Sets [`Declaration::is_in_plans`].
    pub const fn in_plans(self) -> Declaration {
        Declaration { is_in_plans: true, ..self }
    }

    #[doc(hidden)]
    pub const fn of_field<F: Field>(self, field: &'static str, help: &'static str) -> Declaration {
        Declaration { field, help: help.trim_ascii(), arity: F::ARITY, check: F::check, ..self }
    }
}

/// The type of an option's field.
pub trait Field: Sized {
    /// How many values it holds.
    const ARITY: Arity;

    /// Reads the values under `key`.
    fn read(options: &Options, key: &str) -> Result<Self, Error>;

    /// Its values, as [`Field::read`] takes them.
    fn texts(&self) -> Vec<String>;

    /// Says what is wrong with one value.
    fn check(text: &str) -> Result<(), String>;
}

impl<T: FromStr<Err: Display> + Display> Field for Option<T> {
    const ARITY: Arity = Arity::One;

    fn read(options: &Options, key: &str) -> Result<Option<T>, Error> {
        options.get(key)
    }

    fn texts(&self) -> Vec<String> {
        self.iter().map(T::to_string).collect()
    }

    fn check(text: &str) -> Result<(), String> {
        text.parse::<T>().map(drop).map_err(|error| error.to_string())
    }
}

impl<T: FromStr<Err: Display> + Display> Field for Vec<T> {
    const ARITY: Arity = Arity::Many;

    fn read(options: &Options, key: &str) -> Result<Vec<T>, Error> {
        options.all(key)
    }

    fn texts(&self) -> Vec<String> {
        self.iter().map(T::to_string).collect()
    }

    fn check(text: &str) -> Result<(), String> {
        Option::<T>::check(text)
    }
}

impl Field for bool {
    const ARITY: Arity = Arity::Switch;

    fn read(options: &Options, key: &str) -> Result<bool, Error> {
        Ok(options.get(key)?.unwrap_or(false))
    }

    fn texts(&self) -> Vec<String> {
        if *self { vec![true.to_string()] } else { Vec::new() }
    }

    fn check(text: &str) -> Result<(), String> {
        Option::<bool>::check(text)
    }
}
