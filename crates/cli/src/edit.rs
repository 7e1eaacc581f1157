//! The commands that write a part or a likeness of a model.

use std::fmt::from_fn;
use std::path::PathBuf;

use graphlathe::inspect::extract::{self, Cut};
use graphlathe::inspect::interface::Interface;
use graphlathe::inspect::{self, ByteCount};
use graphlathe::ir::Name;
use graphlathe::{Destination, Error, Model};

use crate::failure::Failure;
use crate::output::Output;

#[derive(clap::Args)]
pub struct Files {
    input: PathBuf,
    /// Where to write the result; the extension chooses the format
    #[arg(short, long)]
    output: PathBuf,
    /// Put the weights in OUTPUT.data even if the model is under 2 GiB
    #[arg(long)]
    external_data: bool,
}

#[derive(clap::Args)]
pub struct ExtractArgs {
    #[command(flatten)]
    files: Files,
    /// Values that become inputs
    #[arg(long, visible_alias = "inputs", value_name = "NAME", num_args = 1..)]
    from: Vec<Name>,
    /// Values that take the place of the outputs
    #[arg(long, visible_alias = "outputs", value_name = "NAME", num_args = 1..)]
    to: Vec<Name>,
    /// Values that become further outputs
    #[arg(long, value_name = "NAME", num_args = 1..)]
    add_output: Vec<Name>,
    /// Outputs to leave out
    #[arg(long, value_name = "NAME", num_args = 1..)]
    drop_output: Vec<Name>,
    /// New names for inputs or outputs
    #[arg(long, value_name = "OLD=NEW", num_args = 1.., value_parser = renaming)]
    rename: Vec<(Name, Name)>,
}

#[derive(clap::Args)]
pub struct LightenArgs {
    #[command(flatten)]
    files: Files,
    /// Weights and attributes of up to this many bytes stay
    #[arg(long, value_name = "BYTES", default_value_t = 1024)]
    keep: usize,
}

#[derive(clap::Args)]
pub struct UnlightenArgs {
    #[command(flatten)]
    files: Files,
    /// Another seed gives other weights
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

fn renaming(text: &str) -> Result<(Name, Name), &'static str> {
    let pair = text.rsplit_once('=').filter(|(_, new)| !new.is_empty());
    pair.map(|(old, new)| (old.into(), new.into())).ok_or("expected OLD=NEW")
}

impl Files {
    /// `edit` gives the new model, its report, and that as text.
    fn rewrite<R: serde::Serialize>(
        &self,
        out: &mut Output,
        edit: impl FnOnce(Model) -> Result<(Model, R, String), Error>,
    ) -> Result<(), Failure> {
        #[derive(serde::Serialize)]
        struct Outcome<R> {
            #[serde(flatten)]
            report: R,
            output: graphlathe::Saved,
        }
        let (model, source) = graphlathe::load(&self.input)?;
        let destination =
            Destination::new(&self.output)?.external_data(self.external_data).sparing(&source)?;
        let (model, report, text) = edit(model).map_err(Failure::about(&self.input))?;
        let outcome = Outcome { report, output: destination.save_and_drop(model)? };
        out.report(&outcome, from_fn(|f| write!(f, "{text}{}", outcome.output)))
    }
}

pub fn extract(args: ExtractArgs, out: &mut Output) -> Result<(), Failure> {
    let ExtractArgs { files, from, to, add_output: add_outputs, drop_output: drop_outputs, rename } =
        args;
    files.rewrite(out, |model| {
        let model = extract::extract(model, &Cut { from, to, add_outputs, drop_outputs, rename })?;
        let interface = Interface::of(&model);
        Ok((model, interface.clone(), interface.to_string()))
    })
}

pub fn lighten(args: &LightenArgs, out: &mut Output) -> Result<(), Failure> {
    let [input, output] =
        [&args.files.input, &args.files.output].map(|path| path.canonicalize().ok());
    if input.is_some() && input == output {
        return Err(Failure::Refused(format!(
            "writing over {} would lose its weights; choose another name",
            args.files.input.display()
        )));
    }
    args.files.rewrite(out, |mut model| {
        let done = inspect::lighten(&mut model, args.keep)?;
        let [removed, kept] = [done.removed_bytes, done.kept_bytes].map(|bytes| ByteCount(bytes as u64));
        let attributes = match done.attributes {
            0 => String::new(),
            count => format!(" and {count} attributes"),
        };
        let text = format!(
            "removed    {} weights{attributes}, {removed}\nkept       {kept} of small weights, masks, indices and text, with their real values\n",
            done.weights
        );
        Ok((model, done, text))
    })
}

pub fn unlighten(args: &UnlightenArgs, out: &mut Output) -> Result<(), Failure> {
    args.files.rewrite(out, |mut model| {
        let weights = inspect::unlighten(&mut model, args.seed)?;
        Ok((
            model,
            serde_json::json!({"weights": weights}),
            format!("made up    {weights} weights\n"),
        ))
    })
}
