fn main() -> std::process::ExitCode {
    anyccl_cli::main(&std::env::args_os().collect::<Vec<_>>(), None)
}
