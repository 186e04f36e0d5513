//! Formats a set of ranks for the report.

/// Returns text such as "rank 3" or "ranks 0-2, 5". `ranks` must be in ascending order.
pub fn name_ranks(ranks: &[usize]) -> String {
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let runs: Vec<_> = ranks.chunk_by(|one, next| *one == next.wrapping_sub(1)).map(run).collect();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, runs.join(", "))
}
