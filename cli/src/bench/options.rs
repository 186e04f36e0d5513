//! The command line of `anyccl bench`, and the measurements that it asks for.

use std::path::PathBuf;

use anyccl::{Compression, Config, ConfigBuilder, DType, ReduceOp};
use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::case::Spec;
use super::operation::Op;
use crate::launch;

const MAX_BYTES: usize = 1 << 40;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
}

/// It starts its own ranks, unless a launcher has already set RANK and WORLD_SIZE.
#[derive(Args)]
pub struct Options {
    /// Operations to time
    #[arg(long = "op", value_delimiter = ',', ignore_case = true, default_value = "all_reduce")]
    ops: Vec<Op>,
    /// Smallest size, in bytes of the larger buffer; K, M and G are powers of 1024
    #[arg(short = 'b', long, default_value = "8", value_parser = bytes)]
    min_bytes: usize,
    /// Largest size
    #[arg(short = 'e', long, default_value = "64M", value_parser = bytes)]
    pub max_bytes: usize,
    /// Factor from one size to the next
    #[arg(short = 'f', long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    factor: u32,
    /// Element types: i8 u8 i16 u16 i32 u32 i64 u64 f8e4m3 f8e5m2 f16 bf16 f32 f64
    #[arg(short = 'd', long = "dtype", value_delimiter = ',', default_value = "f32")]
    dtypes: Vec<DType>,
    /// Reductions: sum prod min max avg bit_and bit_or bit_xor
    #[arg(short = 'o', long = "reduce-op", value_delimiter = ',', default_value = "sum")]
    reduce_ops: Vec<ReduceOp>,
    /// Allow compression between hosts, and show the error on normally distributed data: bf16 int8
    #[arg(long)]
    compress: Option<Compression>,
    /// Backends, one after another [default: the configured one]
    #[arg(long = "backend", value_delimiter = ',')]
    backends: Vec<String>,
    /// Put the buffers on this device: cuda[:N] or rocm[:N] [default: the configured one]
    #[arg(long)]
    device: Option<String>,
    /// Number of ranks to start [default: 2]
    #[arg(short = 'n', long, value_parser = launch::rank_count())]
    pub ranks: Option<u16>,
    /// Timed calls at each size [default: as many as take 40 ms]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub iters: Option<u32>,
    /// Untimed calls before them [default: as many again]
    #[arg(short = 'w', long, value_parser = clap::value_parser!(u32).range(0..=1_000_000))]
    pub warmup: Option<u32>,
    /// Use one buffer as input and output
    #[arg(long)]
    in_place: bool,
    /// Write the input anew before each call, as a real job does; that time is not counted
    #[arg(long)]
    pub rewrite: bool,
    /// Do not give each rank a core of its own
    #[arg(long)]
    pub no_pin: bool,
    /// How to print the results
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    pub format: Format,
    /// Also draw them in this SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
}

/// Parses a size such as `8`, `64K` or `1GiB`.
pub fn bytes(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (digits, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
    let scale = match unit.trim() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        _ => None,
    };
    let size = digits.parse::<usize>().ok().zip(scale).and_then(|(number, scale)| number.checked_mul(scale));
    size.filter(|&size| size <= MAX_BYTES)
        .ok_or_else(|| "expected a whole size such as 8, 64K or 1G, up to 1024G".into())
}

impl Options {
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.min_bytes <= self.max_bytes,
            "-b is {}; expected at most -e, which is {}",
            self.min_bytes,
            self.max_bytes
        );
        for (op, dtype) in self.reduce_ops.iter().flat_map(|op| self.dtypes.iter().map(move |dtype| (op, dtype))) {
            ensure!(op.accepts(*dtype), "{op} cannot reduce {dtype}; expected an integer type after -d");
        }
        if let Some(compression) = self.compress {
            let is_compressed = |op| matches!(op, Op::AllReduce | Op::Reduce | Op::ReduceScatter | Op::AllGather);
            ensure!(
                self.ops.iter().copied().all(is_compressed),
                "--compress is for all_reduce, reduce, reduce_scatter and all_gather; expected only those after --op"
            );
            for op in &self.reduce_ops {
                ensure!(matches!(op, ReduceOp::Sum | ReduceOp::Avg), "{op} cannot be compressed; expected sum or avg");
            }
            for &dtype in &self.dtypes {
                ensure!(compression.accepts(dtype), "{dtype} cannot be compressed; expected f16, bf16, f32 or f64");
            }
        }
        // A path that cannot be written is reported before the measurements, rather than after them.
        if let Some(plot) = &self.plot {
            let folder = plot.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref());
            ensure!(folder.is_dir() && !plot.is_dir(), "cannot write the plot to {}", plot.display());
        }
        Ok(())
    }

    pub fn configs(&self, base: ConfigBuilder) -> Result<Vec<Config>> {
        let base = self.device.iter().fold(base, |base, device| base.set("device", device));
        if self.backends.is_empty() {
            return Ok(vec![base.build()?]);
        }
        self.backends.iter().map(|backend| Ok(base.clone().backend(backend).build()?)).collect()
    }

    pub fn specs(&self, ranks: usize) -> Vec<Spec> {
        let ops = Op::expand(&self.ops);
        let next = |&size: &usize| Some(size.saturating_mul(self.factor as usize).max(1));
        let sizes = std::iter::successors(Some(self.min_bytes), next).take_while(|&size| size <= self.max_bytes);
        let mut specs = Vec::new();
        for (&op, &dtype) in ops.iter().flat_map(|op| self.dtypes.iter().map(move |dtype| (op, dtype))) {
            for &reduce_op in &self.reduce_ops[..if op.reduces() { self.reduce_ops.len() } else { 1 }] {
                let plain = sizes.clone().map(|size| Spec::new(op, dtype, reduce_op, size, ranks, self.in_place));
                specs.extend(plain.map(|spec| Spec { compression: self.compress, ..spec }));
            }
        }
        // Small sizes may round down to the same count.
        specs.dedup();
        specs
    }
}
