//! Reads a job's trace files, and makes do with what is there if some are missing, damaged or cut off.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::bounded::{self, Item, List};
use crate::rank_list::name_ranks;

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 256 << 20;
const MAX_RANKS: usize = 8192;
/// The memory that all the files in a folder share for their calls.
const TOTAL_CALL_BYTES: usize = 192 << 20;
/// Each file gets at least this much memory for its calls, which is enough for about 700.
const MIN_CALL_BYTES_PER_FILE: usize = 256 << 10;

/// One rank's trace file. `docs/troubleshooting.md` describes the fields.
#[derive(Deserialize)]
pub struct Trace {
    job: String,
    rank: usize,
    ranks: usize,
    pub written_ns: u64,
    pub groups: List<Group>,
    /// Within each group, the newest call comes first.
    #[serde(default)]
    pub calls: List<Call>,
}

#[derive(Deserialize)]
pub struct Group {
    pub name: String,
    pub failure: Option<Failure>,
    pub waiting_for: Option<usize>,
}

#[derive(Deserialize)]
pub struct Failure {
    pub kind: String,
    pub peer: Option<usize>,
    pub message: String,
}

#[derive(Deserialize)]
pub struct Call {
    pub group: usize,
    pub operation: String,
    pub state: String,
    pub sequence: Option<u64>,
    pub lineage: Option<u32>,
    pub arguments: Option<String>,
    #[serde(default)]
    pub posted: bool,
    pub start_ns: Option<u64>,
    duration_ns: Option<u64>,
    pub waited_ns: Option<u64>,
    pub waited_for: Option<usize>,
}

impl Item for Group {
    fn text_bytes(&self) -> usize {
        self.name.len() + self.failure.as_ref().map_or(0, |failure| failure.kind.len() + failure.message.len())
    }
}

impl Item for Call {
    fn text_bytes(&self) -> usize {
        self.operation.len() + self.state.len() + self.arguments.as_ref().map_or(0, String::len)
    }
}

impl Call {
    pub fn title(&self) -> String {
        let number = self.sequence.map(|sequence| format!(" #{sequence}")).unwrap_or_default();
        let arguments = self.arguments.as_ref().map(|arguments| format!(" ({arguments})")).unwrap_or_default();
        format!("{}{number}{arguments}", self.operation)
    }
}

impl Trace {
    /// Iterates over the calls, each with the name of its group.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &Call)> {
        self.calls.iter().filter_map(|call| Some((self.groups.get(call.group)?.name.as_str(), call)))
    }

    /// When a timed call began and ended. A call that is still running counts until the file was written.
    pub fn span(&self, call: &Call) -> Option<(u64, u64)> {
        let start = call.start_ns?;
        Some((start, call.duration_ns.map_or(self.written_ns.max(start), |duration| start.saturating_add(duration))))
    }
}

pub type Ranks = BTreeMap<usize, Trace>;

pub struct JobTraces {
    pub ranks: Ranks,
    /// Lines for the report that say what was read, and what could not be.
    pub notes: Vec<String>,
}

/// The text that closes a file which was cut off inside a list.
const ENDING: &[u8] = b"]}";

/// Parses the text, and also returns whether it was complete. A text that is cut off is repaired in place. Each line is
/// one item of a list, so only the last, partial item is lost.
fn parse<T: DeserializeOwned>(text: &mut Vec<u8>) -> Result<(T, bool)> {
    let repair = |text: &mut Vec<u8>| {
        text.truncate(text.iter().rposition(|&byte| byte == b'\n')?);
        text.pop_if(|last| *last == b',');
        text.extend(ENDING);
        serde_json::from_slice(text).ok()
    };
    match serde_json::from_slice(text) {
        Ok(whole) => Ok((whole, true)),
        Err(error) if error.is_eof() => Ok((repair(text).context("it is cut off before its first entry")?, false)),
        Err(error) => bail!("it is damaged: {error}"),
    }
}

fn read(path: &Path) -> Result<(Trace, bool)> {
    #[derive(Deserialize)]
    struct Header {
        format: String,
        version: u32,
    }
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
    let mut text = Vec::new();
    text.try_reserve_exact(metadata.len() as usize + ENDING.len())?;
    fs::File::open(path)?.take(metadata.len()).read_to_end(&mut text)?;
    bounded::check_strings(&text)?;
    let (Header { format, version }, is_whole) = parse(&mut text)?;
    ensure!(format == "anyccl-trace", "it is not a trace");
    ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}; use a newer anyccl");
    let (trace, _): (Trace, _) = parse(&mut text)?;
    ensure!(
        trace.rank < trace.ranks && trace.ranks <= MAX_RANKS,
        "it is damaged: rank {} of {}",
        trace.rank,
        trace.ranks
    );
    Ok((trace, is_whole))
}

/// Reads the traces of the job `wanted`, or by default of the job that wrote a file most recently.
pub fn read_job(folder: &Path, wanted: Option<&str>) -> Result<JobTraces> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot read the folder {}", folder.display()))?;
    let mut names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    names.retain(|name| name.starts_with("anyccl-") && name.ends_with(".json"));
    names.sort();

    let (mut jobs, mut skipped) = (BTreeMap::<String, JobTraces>::new(), Vec::new());
    let share = (TOTAL_CALL_BYTES / names.len().max(1)).max(MIN_CALL_BYTES_PER_FILE);
    for name in names {
        match read(&folder.join(&name)) {
            Ok((mut trace, is_whole)) => {
                trace.calls.shorten_to(share);
                trace.groups.shorten_to(share / 4);
                let job = jobs.entry(trace.job.clone()).or_insert(JobTraces { ranks: Ranks::new(), notes: Vec::new() });
                job.notes.extend(
                    (!is_whole).then(|| format!("{name} is cut off; using its newest {} calls", trace.calls.len())),
                );
                job.ranks.insert(trace.rank, trace);
            }
            Err(reason) => skipped.push(format!("skipped {name}: {reason}")),
        }
    }
    let written = |job: &JobTraces| job.ranks.values().map(|trace| trace.written_ns).max();
    let Some(latest) = jobs.iter().max_by_key(|(_, job)| written(job)).map(|(id, _)| id.clone()) else {
        let reasons = skipped.iter().map(|reason| format!("\n{}", reason.escape_debug())).collect::<String>();
        bail!("{} has no trace to read; run the job with ANYCCL_TRACE_DIR set to it{reasons}", folder.display());
    };
    let (id, list) = (wanted.unwrap_or(&latest), |jobs: &BTreeMap<String, JobTraces>| {
        jobs.keys().cloned().collect::<Vec<_>>().join(", ")
    });
    let mut job = jobs
        .remove(id)
        .with_context(|| format!("there is no job {id:?}; expected one of {}", list(&jobs).escape_debug()))?;

    let size = job.ranks.values().map(|trace| trace.ranks).max().unwrap_or(0);
    job.notes.insert(0, format!("job {id}: traces of {} of its {size} ranks", job.ranks.len()));
    job.notes.extend(skipped);
    let is_shortened = |trace: &&Trace| trace.calls.is_shortened || trace.groups.is_shortened;
    let shortened: Vec<_> = job.ranks.values().filter(is_shortened).map(|trace| trace.rank).collect();
    if !shortened.is_empty() {
        let ranks = name_ranks(&shortened);
        job.notes.push(format!("too much to hold of {ranks}; using only the newest calls of the first groups"));
    }
    let missing: Vec<_> = (0..size).filter(|rank| !job.ranks.contains_key(rank)).collect();
    if !missing.is_empty() {
        let reasons = "killed, stopped, on another host, or saw no failure";
        job.notes.push(format!("no trace of {} ({reasons}), so this answer is partial", name_ranks(&missing)));
    }
    job.notes.extend((!jobs.is_empty()).then(|| format!("other jobs here, for --job: {}", list(&jobs))));
    Ok(job)
}
