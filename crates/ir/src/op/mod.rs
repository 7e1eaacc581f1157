//! The built-in operators as an enum, which `build.rs` generates from their tables.

mod products;
mod traits;

use std::fmt;

macro_rules! operators {
    ($($variant:ident = ($domain:literal, $name:literal),)*) => {
        /// A built-in operator, at no particular version. Those of com.microsoft start with `Ms`.
        ///
        /// What several passes need to know of an operator is a method here, such as
        /// [`Op::is_elementwise`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        #[allow(clippy::upper_case_acronyms, reason = "the names are ONNX's")]
        pub enum Op {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
            /// Any other: a custom operator, a call of a function, or one of a registered dialect.
            Other,
        }

        impl Op {
            /// All but [`Op::Other`], in the order of their tables.
            pub const ALL: &[Op] = &[$(Op::$variant),*];

            /// The operator of that domain and name, or else [`Op::Other`].
            pub fn named(domain: &str, name: &str) -> Op {
                match (name, domain) {
                    $(($name, $domain) => Op::$variant,)*
                    _ => Op::Other,
                }
            }

            /// Without the domain. It is empty for [`Op::Other`].
            pub fn name(self) -> &'static str {
                match self {
                    $(Op::$variant => $name,)*
                    Op::Other => "",
                }
            }

            /// `None` for [`Op::Other`]. The standard domain is the empty string.
            pub fn domain(self) -> Option<&'static str> {
                match self {
                    $(Op::$variant => Some($domain),)*
                    Op::Other => None,
                }
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/operators.rs"));

impl Op {
    /// Whether it is of the standard domain.
    pub fn is_standard(self) -> bool {
        self.domain().is_some_and(str::is_empty)
    }

    /// The standard operator of the same name, for code that treats [`Op::MsPad`] as it does
    /// [`Op::Pad`]. An operator without such a namesake is its own.
    pub fn namesake(self) -> Op {
        match Op::named("", self.name()) {
            Op::Other => self,
            standard => standard,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.domain() {
            None => f.write_str("another operator"),
            Some("") => f.write_str(self.name()),
            Some(domain) => write!(f, "{domain}.{}", self.name()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operator_is_found_by_its_domain_and_name() {
        for &op in Op::ALL {
            assert_eq!(Op::named(op.domain().unwrap(), op.name()), op);
        }
        assert_eq!(Op::named("com.microsoft", "Gelu"), Op::MsGelu);
        assert_eq!(Op::named("vendor", "Gelu"), Op::Other);
    }
}
