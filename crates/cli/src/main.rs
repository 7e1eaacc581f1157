//! The `graphlathe` command.

fn main() -> std::process::ExitCode {
    graphlathe_cli::main(std::env::args_os().collect()).into()
}
