//! Exit statuses, and the message that goes with each.

use std::io;
use std::path::Path;

use graphlathe::rewrite;

pub enum Failure {
    /// Status 1.
    Refused(String),
    /// Status 2.
    Usage(String),
    /// Whoever reads the output has seen enough.
    ClosedPipe,
}

impl Failure {
    /// Names the model, unless the error names a file already.
    pub fn about(model: &Path) -> impl Fn(graphlathe::Error) -> Failure {
        move |error| match error {
            graphlathe::Error::Compile(rewrite::Error::Pipeline(_))
            | graphlathe::Error::Check(graphlathe::check::Error::Runtime(_)) => error.into(),
            miss @ graphlathe::Error::Miss { .. } => {
                Failure::Refused(format!("{}: {miss}\nNothing was written.", model.display()))
            }
            graphlathe::Error::Compile(_)
            | graphlathe::Error::Refused(_)
            | graphlathe::Error::Check(_)
            | graphlathe::Error::Precision(_)
            | graphlathe::Error::Circle(_) => {
                Failure::Refused(format!("{}: {error}", model.display()))
            }
            _ => error.into(),
        }
    }

    pub fn report(self) -> u8 {
        let (message, status) = match self {
            Failure::Refused(message) => (message, 1),
            Failure::Usage(message) => (message, 2),
            Failure::ClosedPipe => return 0,
        };
        // A runtime's message can quote the model, whose text must not drive the terminal.
        crate::tell(&format!(
            "error: {}",
            message.trim_end().replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
        ));
        status
    }
}

impl From<graphlathe::Error> for Failure {
    fn from(error: graphlathe::Error) -> Failure {
        match error {
            graphlathe::Error::Compile(rewrite::Error::Pipeline(message)) => {
                Failure::Usage(message)
            }
            _ => Failure::Refused(error.to_string()),
        }
    }
}

impl From<graphlathe::inspect::Error> for Failure {
    fn from(error: graphlathe::inspect::Error) -> Failure {
        graphlathe::Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Failure::ClosedPipe,
            _ => Failure::Refused(format!("cannot write the report: {error}")),
        }
    }
}
