//! The `graphlathe` command.

/// A graph is very many small allocations, which the system's allocator is slow at.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    graphlathe_cli::main(std::env::args_os().collect()).into()
}
