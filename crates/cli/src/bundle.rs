//! The `bundle` commands, and `optimize` of a bundle.

use std::io::Write;
use std::path::Path;

use crate::args::{Common, PrecisionArgs};
use crate::failure::Failure;

#[derive(clap::Subcommand)]
pub enum BundleCommand {}

pub fn run(command: BundleCommand, _json: bool, _: &mut impl Write) -> Result<(), Failure> {
    match command {}
}

pub fn is_named(path: &Path) -> bool {
    path.extension().is_some_and(|ending| {
        ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml")
    })
}

pub fn optimize(
    _: &Common,
    _: &PrecisionArgs,
    _json: bool,
    _: &mut impl Write,
) -> Result<(), Failure> {
    Err(Failure::Refused("bundles cannot be optimized yet".into()))
}
