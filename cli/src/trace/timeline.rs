//! Writes the timed calls in the Trace Event format, which Perfetto opens: a process for each rank, a track for each group.

use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

use super::files::Ranks;

/// Writes one event at a time, since all of them together take many times the memory of the traces.
pub fn write(ranks: &Ranks, file: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(file);
    out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut separator = "";
    each_event(ranks, |event| write!(out, "{}{event}", std::mem::replace(&mut separator, ",")))?;
    out.write_all(b"]}")?;
    out.flush()
}

fn each_event(ranks: &Ranks, mut emit: impl FnMut(&Value) -> io::Result<()>) -> io::Result<()> {
    let starts = ranks.values().flat_map(|trace| trace.calls.iter()).filter_map(|call| call.start_ns);
    let (origin, microseconds) = (starts.min().unwrap_or(0), |nanoseconds: u64| nanoseconds as f64 / 1000.0);
    // Perfetto takes 0 for the idle process, and wants thread ids to be unique.
    let (mut first_tid, mut posted) = (100_001, 0);
    for (&rank, trace) in ranks {
        let pid = rank + 1;
        emit(&json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("rank {rank}")}}))?;
        for (tid, group) in (first_tid..).zip(trace.groups.iter()) {
            emit(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": group.name}}))?;
        }
        for (_, call) in trace.calls() {
            let Some((start, end)) = trace.span(call) else { continue };
            let args = json!({
                "call": call.title(),
                "state": call.state,
                "waited_for_rank": call.waited_for,
                "waited_us": call.waited_ns.map(microseconds),
            });
            let (tid, ts) = (first_tid + call.group, microseconds(start - origin));
            let mut event = json!({"name": call.operation, "pid": pid, "tid": tid, "ts": ts, "args": args});
            if call.posted {
                // Posted transfers overlap each other, which the format allows only for asynchronous begin and end events.
                posted += 1;
                (event["ph"], event["cat"], event["id"]) = ("b".into(), "posted".into(), posted.into());
                emit(&event)?;
                (event["ph"], event["ts"]) = ("e".into(), microseconds(end - origin).into());
            } else {
                (event["ph"], event["dur"]) = ("X".into(), microseconds(end - start).into());
            }
            emit(&event)?;
        }
        first_tid += trace.groups.len();
    }
    Ok(())
}
