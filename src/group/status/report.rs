//! What one rank says about itself. Every rank in a report is a rank of the job.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct RankReport {
    pub pid: u32,
    /// The groups that the rank has not left, oldest first.
    pub groups: Vec<GroupReport>,
    /// The name and the contents of the rank's trace file, if that was asked for.
    pub trace: Option<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct GroupReport {
    /// It is the same on all of the group's ranks.
    pub name: String,
    pub members: Vec<usize>,
    /// `None` while the group connects.
    pub backend: Option<String>,
    /// How many collectives the rank has begun.
    pub collectives: u64,
    /// The bytes in the buffers of all the calls that the rank has begun.
    pub bytes: u64,
    pub call: Option<CallReport>,
    pub failure: Option<String>,
}

/// A call that has not ended.
#[derive(Serialize, Deserialize)]
pub struct CallReport {
    pub operation: String,
    /// The number of a collective.
    pub sequence: Option<u64>,
    pub arguments: Option<String>,
    /// Whether this is a posted transfer, which need not hold up the program.
    pub is_posted: bool,
    /// Whether the call has returned, and has yet to finish on the device.
    pub is_on_device: bool,
    /// For how long it has run. A call that has not had to wait yet may give 0.
    pub seconds: f64,
    pub waiting_for: Option<usize>,
}
