//! The trace file, which `docs/troubleshooting.md` describes.
//!
//! It is JSON with one group or call to a line. The newest calls come first, so a file that was cut off still has the
//! most useful ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Instant, SystemTime};

use serde::Serialize;

use super::recorder::{Record, stamp};
use crate::platform::os::files;
use crate::platform::sync::lock;
use crate::types::error::{Error, ErrorKind, OrFail, Result};
use crate::types::signature::checksum;

const VERSION: u32 = 1;

#[derive(Serialize)]
pub(crate) struct Failure {
    #[serde(with = "crate::types::error::wire::Kind")]
    kind: ErrorKind,
    /// The rank at fault, as a rank of the job.
    peer: Option<usize>,
    message: String,
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), peer: error.job_peer(), message: error.to_string() }
    }
}

/// What the trace file says about one group. `members` and `waiting_for` are ranks of the job.
#[derive(Serialize)]
pub(crate) struct GroupTrace {
    pub name: String,
    pub members: Vec<usize>,
    pub failure: Option<Failure>,
    pub waiting_for: Option<usize>,
    #[serde(skip)]
    pub calls: Vec<Record>,
}

#[derive(Serialize)]
struct CallLine {
    group: usize,
    operation: &'static str,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lineage: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    arguments: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    posted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    start_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    duration_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waited_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    waited_for: Option<usize>,
}

impl CallLine {
    /// `epoch` is the Unix time at which stamps start.
    fn new(group: usize, record: &Record, epoch: u64) -> Self {
        let ((operation, arguments), collective) = (record.subject.describe(), record.subject.collective());
        Self {
            group,
            operation,
            state: record.state,
            sequence: collective.map(|signature| signature.sequence()),
            lineage: collective.map(|signature| signature.lineage()),
            arguments,
            posted: record.is_posted,
            start_ns: record.start.map(|start| epoch + start),
            duration_ns: record.duration,
            waited_ns: record.waited.map(|waited| waited.0),
            waited_for: record.waited.map(|waited| waited.1),
        }
    }
}

fn lines<T: Serialize>(items: impl Iterator<Item = T>) -> String {
    // Only a map whose keys are not text fails to serialise, and a trace has none.
    items.flat_map(|item| serde_json::to_string(&item)).collect::<Vec<_>>().join(",\n")
}

/// A hash of the job's id. The id itself is never shown, since knowing it is what admits a connection.
pub(crate) fn job_label(job: u128) -> String {
    format!("{:08x}", checksum([job as u64, (job >> 64) as u64]))
}

/// Returns the name and the contents of a rank's trace file.
pub(crate) fn render(job: u128, (rank, ranks): (usize, usize), groups: &[GroupTrace]) -> (String, String) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    let (epoch, job) = (now.saturating_sub(stamp(Instant::now())), job_label(job));
    let longest = groups.iter().map(|group| group.calls.len()).max().unwrap_or(0);
    let of_age = |age| {
        let calls = groups.iter().enumerate().filter_map(move |(index, group)| Some((index, group.calls.get(age)?)));
        calls.map(move |(index, record)| CallLine::new(index, record, epoch))
    };
    let (calls, groups) = (lines((0..longest).flat_map(of_age)), lines(groups.iter()));
    let text = format!(
        "{{\"format\":\"anyccl-trace\",\"version\":{VERSION},\"job\":\"{job}\",\"rank\":{rank},\"ranks\":{ranks},\
         \"written_ns\":{now},\"groups\":[\n{groups}\n],\"calls\":[\n{calls}\n]}}\n"
    );
    (format!("anyccl-{job}-rank{rank}.json"), text)
}

/// The folder that this rank writes its trace file to.
pub(crate) struct TraceFolder {
    folder: PathBuf,
    /// This lock is held from gathering the calls until the file is renamed, so that an older trace never replaces a
    /// newer one.
    writing: Mutex<()>,
}

impl TraceFolder {
    pub fn new(folder: &Path) -> Self {
        // The program may change its directory later.
        Self { folder: std::path::absolute(folder).unwrap_or_else(|_| folder.into()), writing: Mutex::new(()) }
    }

    /// Replaces this rank's file atomically with what `render` gives, and returns its path.
    pub fn write(&self, render: impl FnOnce() -> (String, String)) -> Result<PathBuf> {
        let (_writing, (name, text)) = (lock(&self.writing), render());
        let path = self.folder.join(name);
        let written = files::replace_with(&path, |draft| fs::write(draft, text));
        written.or_fail(format_args!("write the trace {}", path.display())).map(|()| path)
    }
}
