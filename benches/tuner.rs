//! usage: tuner OP BYTES METHOD[,METHOD...] [COMMAND...]   (one process per rank)
//!
//! Times the tuner against the best fixed choice among those methods. A choice is fixed by writing it to a profile. With
//! a command, such as one that limits a link, rank 0 runs that once the tuner has settled. With `LATE` set,
//! rank 1 comes late to the calls that the tuner learns from, by up to ten times their length.

use std::collections::HashSet;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyccl::ReduceOp::{Max, Sum};
use anyccl::{Communicator, Config, Io};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
type Comm = Box<dyn Communicator>;

const LEARNING_CALLS: usize = 200;
const SEARCHES: usize = 7;

struct Bench {
    op: String,
    input: Vec<f32>,
    output: Vec<f32>,
    folder: tempfile::TempDir,
}

impl Bench {
    fn call(&mut self, comm: &mut Comm, root: usize) -> Result<()> {
        let (Self { op, input, output, .. }, ranks) = (self, comm.size());
        let block = &input[..input.len() / ranks];
        Ok(match op.as_str() {
            "all_reduce" => comm.all_reduce(Io::new(input, output), Sum),
            "all_gather" => comm.all_gather(Io::new(block, output)),
            "gather" => comm.gather(Io::new(block, output), root),
            "all_to_all" => comm.all_to_all(Io::new(input, output)),
            _ => return Err("expected all_reduce, all_gather, gather or all_to_all".into()),
        }?)
    }

    /// Makes `calls` calls, and returns the mean microseconds for one, on the slowest rank.
    fn time(&mut self, comm: &mut Comm, calls: usize) -> Result<f64> {
        comm.barrier()?;
        let start = Instant::now();
        (0..comm.size()).cycle().take(calls).try_for_each(|root| self.call(comm, root))?;
        let mut micros = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
        comm.all_reduce(Io::in_place(&mut micros), Max)?;
        Ok(micros[0])
    }

    fn learn(&mut self, comm: &mut Comm) -> Result<()> {
        let delay = Duration::from_secs_f64(self.time(comm, 2)? / 1e6);
        let is_late = comm.rank() == 1 && env::var_os("LATE").is_some();
        for call in 2..LEARNING_CALLS {
            let start = Instant::now();
            while is_late && start.elapsed() < delay * (call as u32 * 7 % 11) {}
            self.call(comm, call % comm.size())?;
        }
        Ok(())
    }

    fn connect(&self) -> Result<Comm> {
        Ok(anyccl::connect(&Config::builder().set("profile_dir", self.folder.path().display()).build()?)?)
    }

    /// Returns the profile that `comm` saves, cut down to the choice for the largest size, and the path of its file. The
    /// file is removed, so that later communicators start cold.
    fn profile(comm: &Comm) -> Result<(Value, std::path::PathBuf)> {
        let path = comm.group().write_profile()?;
        let mut profile: Value = serde_json::from_slice(&fs::read(&path)?)?;
        let size = |choice: &&Value| choice["from_bytes"].as_u64();
        profile["choices"] = json!([profile["choices"].as_array().into_iter().flatten().max_by_key(size)]);
        Ok(fs::remove_file(&path).map(|()| (profile, path))?)
    }

    /// Connects and warms up a communicator that uses the profile's choice. That works because the tuner keeps a
    /// profile's choice for its first 1,000 calls, unless their times drift.
    fn fixed(&mut self, (profile, path): &(Value, std::path::PathBuf), warm_ups: usize) -> Result<Comm> {
        fs::write(path, profile.to_string())?;
        let mut comm = self.connect()?;
        fs::remove_file(path)?;
        self.time(&mut comm, warm_ups).map(|_| comm)
    }
}

fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}

fn describe(profile: &Value) -> String {
    ["method", "segment_bytes", "depth", "streams_result"].map(|key| profile["choices"][0][key].to_string()).join(" ")
}

fn main() -> Result<()> {
    let args: Vec<String> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let [op, bytes, methods, command @ ..] = &args[..] else { return Err("expected OP BYTES METHODS".into()) };
    let count = bytes.parse::<usize>()? / size_of::<f32>();
    let mut bench =
        Bench { op: op.clone(), input: vec![1.0; count], output: vec![2.0; count], folder: tempfile::tempdir()? };
    let mut tuned = Vec::new();
    let (mut first, searches) = (bench.connect()?, if command.is_empty() { SEARCHES } else { 1 });
    let is_first = first.rank() == 0;
    bench.learn(&mut first)?;
    let learned = Bench::profile(&first)?;
    if let [program, arguments @ ..] = command {
        if is_first && !Command::new(program).args(arguments).status()?.success() {
            return Err("the command failed".into());
        }
        bench.learn(&mut first)?;
    }
    let calls = ((4000.0 / bench.time(&mut first, 4)?) as usize).clamp(2, 100).next_multiple_of(2);

    let mut sweep = Vec::new();
    let (is_shm, block) =
        (first.group().backend() == "shm", learned.0["choices"][0]["from_bytes"].as_u64().unwrap_or(0));
    let segments = (if is_shm { 13..=18 } else { 15..=22 })
        .map(|log| 1 << log)
        .filter(|&bytes| bytes <= (2 * block).max(32 << 10));
    for (method, segment) in methods.split(',').flat_map(|method| segments.clone().map(move |bytes| (method, bytes))) {
        let depths = if is_shm && op != "gather" { &[1, 2, 4][..] } else { &[1] };
        for (depth, streams) in depths.iter().flat_map(|depth| [(depth, false), (depth, true)]) {
            if streams && !(count >= 512 << 10 && (is_shm || first.size() == 2)) {
                continue;
            }
            let mut preset = learned.clone();
            let choice = &mut preset.0["choices"][0];
            (choice["method"], choice["segment_bytes"]) = (json!(method), json!(segment));
            (choice["depth"], choice["streams_result"]) = (json!(depth), json!(streams));
            let mut comm = bench.fixed(&preset, calls)?;
            sweep.push((bench.time(&mut comm, calls)?, preset));
        }
    }
    sweep.sort_by(|one, other| one.0.total_cmp(&other.0));
    // Keep the three fastest choices and the best of each method, since the order can change when the cores are moved.
    let (swept, mut place, mut seen) = (sweep.len(), 0.., HashSet::new());
    sweep.retain(|(_, preset)| (place.next() < Some(3)) | seen.insert(preset.0["choices"][0]["method"].to_string()));

    // Batches of the tuner and of each fixed choice alternate, since the machine's own speed changes.
    let mut ratios = vec![Vec::new(); sweep.len()];
    for _ in 0..searches {
        if command.is_empty() {
            first = bench.connect()?;
            bench.learn(&mut first)?;
        }
        let mut candidates = sweep.iter().map(|(_, preset)| bench.fixed(preset, calls)).collect::<Result<Vec<_>>>()?;
        for _ in 0..7 {
            for (candidate, ratios) in candidates.iter_mut().zip(&mut ratios) {
                let mut warm = |comm: &mut Comm| bench.time(comm, 2).and_then(|_| bench.time(comm, calls));
                ratios.push(warm(&mut first)? / warm(candidate)?);
            }
        }
        tuned.push(describe(&Bench::profile(&first)?.0));
    }
    // The comparison with tune=off is a mean over a long run, so that it includes the tuner's checks and new searches.
    let (mut untuned, mut totals) = (anyccl::connect(&Config::builder().set("tune", "off").build()?)?, [0.0; 2]);
    for _ in 0..if command.is_empty() { 20_000 / calls } else { 1 }.min(300) {
        totals = [totals[0] + bench.time(&mut first, calls)?, totals[1] + bench.time(&mut untuned, calls)?];
    }
    let ratios = ratios.into_iter().map(median).zip(&sweep);
    let (ratio, (micros, best)) = ratios.max_by(|one, other| one.0.total_cmp(&other.0)).ok_or("no choice to fix")?;
    if is_first {
        println!(
            "{op} {bytes}: {ratio:.3} times as long as {} ({micros:.1} us), the best of {}",
            describe(&best.0),
            swept
        );
        println!("  in the long run, {:.3} times as long as tune=off", totals[0] / totals[1]);
        println!("  first {}; chose {}", describe(&learned.0), tuned.join(", "));
    }
    Ok(())
}
