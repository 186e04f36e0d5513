//! Prints results as they come, on rank 0.

use std::io::{self, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use super::measure::Row;
use super::options::{Format, Options};
use super::plot;

pub struct Report<'a> {
    options: &'a Options,
    rows: Vec<Row>,
    /// The bar is hidden unless standard error is a terminal.
    progress: ProgressBar,
}

impl<'a> Report<'a> {
    pub fn start(options: &'a Options, rows: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?;
        let progress = ProgressBar::new(rows as u64).with_style(style);
        progress.tick();
        Ok(Self { options, rows: Vec::new(), progress })
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        let text = match self.options.format {
            Format::Table => table_lines(&row, self.rows.last()).into_bytes(),
            Format::Csv => {
                let mut csv = csv::WriterBuilder::new().has_headers(self.rows.is_empty()).from_writer(Vec::new());
                csv.serialize(&row)?;
                csv.into_inner()?
            }
            Format::Json => Vec::new(),
        };
        self.progress.suspend(|| io::stdout().write_all(&text))?;
        self.progress.set_message(row.series());
        self.progress.inc(1);
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.progress.finish_and_clear();
        match self.options.format {
            Format::Table => {
                let wrong: u64 = self.rows.iter().map(|row| row.wrong).sum();
                let mean = self.rows.iter().map(|row| row.busbw_gbs).sum::<f64>() / self.rows.len() as f64;
                let verdict = if wrong == 0 { "OK" } else { "FAILED" };
                writeln!(
                    io::stdout(),
                    "#\n# Wrong elements    : {wrong} {verdict}\n# Avg bus bandwidth : {mean:.2} GB/s"
                )?;
            }
            Format::Csv => {}
            Format::Json => writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&self.rows)?)?,
        }
        let Some(path) = &self.options.plot else { return Ok(()) };
        std::fs::write(path, plot::draw(&self.rows)?).with_context(|| format!("cannot write {}", path.display()))
    }
}

fn table_lines(row: &Row, previous: Option<&Row>) -> String {
    let mut text = String::new();
    if previous.is_none_or(|previous| previous.series() != row.series()) {
        let memory = if row.on_device { ", device memory" } else { "" };
        let placement = if row.in_place { "in place" } else { "out of place" };
        text = format!("#\n# {}, {} ranks, {placement}{memory}\n", row.series(), row.ranks);
        text +=
            "#       size       count       time    algbw    busbw  #wrong        min        p50        p99        max";
        text += if row.error.is_some() { "    error\n" } else { "\n" };
        text +=
            "#        (B)  (elements)       (us)   (GB/s)   (GB/s)               (us)       (us)       (us)       (us)";
        text += if row.error.is_some() { "      (%)\n" } else { "\n" };
    }
    let Row { bytes, count, time_us, algbw_gbs, busbw_gbs, wrong, min_us, p50_us, p99_us, max_us, .. } = row;
    let error = row.error.map(|error| format!("{:9.3}", 100.0 * error)).unwrap_or_default();
    text + &format!("{bytes:12}{count:12}{time_us:11.2}{algbw_gbs:9.2}{busbw_gbs:9.2}{wrong:8}")
        + &format!("{min_us:11.2}{p50_us:11.2}{p99_us:11.2}{max_us:11.2}{error}\n")
}
