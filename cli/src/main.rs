//! The executable of the `anyccl` command, whose code is all in the library.

fn main() -> std::process::ExitCode {
    anyccl_cli::main(&std::env::args_os().collect::<Vec<_>>(), None)
}
