//! The timed calls in the Trace Event format, which Perfetto opens: a process for each rank, a track for each group.

use serde_json::json;

use super::files::Ranks;

pub fn render(ranks: &Ranks) -> String {
    let origin = ranks.values().flat_map(|trace| &trace.calls).filter_map(|call| call.start_ns).min().unwrap_or(0);
    let (microseconds, mut events, mut tracks) = (|nanoseconds: u64| nanoseconds as f64 / 1000.0, Vec::new(), 0);
    for (&rank, trace) in ranks {
        // Perfetto takes 0 for the idle process, and wants thread ids to be unique.
        let pid = rank + 1;
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": format!("rank {rank}")}}));
        for group in &trace.groups {
            tracks += 1;
            let tid = 100_000 + tracks;
            events
                .push(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": group.name}}));
            for (_, call) in trace.calls().filter(|(name, _)| *name == group.name) {
                let Some((start, end)) = trace.span(call) else { continue };
                let args = json!({
                    "call": call.title(),
                    "state": call.state,
                    "waited_for_rank": call.waited_for,
                    "waited_us": call.waited_ns.map(microseconds),
                });
                let mut event = json!({"name": call.operation, "pid": pid, "tid": tid, "ts": microseconds(start - origin), "args": args});
                if call.posted {
                    // These overlap each other, which only a pair of asynchronous events may.
                    (event["ph"], event["cat"], event["id"]) = ("b".into(), "posted".into(), events.len().into());
                    events.push(event.clone());
                    (event["ph"], event["ts"]) = ("e".into(), microseconds(end - origin).into());
                } else {
                    (event["ph"], event["dur"]) = ("X".into(), microseconds(end - start).into());
                }
                events.push(event);
            }
        }
    }
    json!({"traceEvents": events, "displayTimeUnit": "ns"}).to_string()
}
