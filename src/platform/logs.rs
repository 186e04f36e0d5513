//! A ready-made `tracing` subscriber, for the command line and the bindings.

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Prints the library's warnings to standard error, or whatever `RUST_LOG` asks for. This is for programs with no
/// `tracing` subscriber of their own, and does nothing if there is one.
pub fn log_to_stderr() {
    let wanted = std::env::var("RUST_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter = wanted.unwrap_or_else(|| Targets::new().with_default(LevelFilter::WARN));
    let printer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(printer).with(filter));
}
