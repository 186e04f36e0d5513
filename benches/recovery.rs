//! Kills one of 8 ranks, 20 times, and reports how long the last survivor took to name it and to shrink. Some ranks
//! are in a loop of all_reduce with the victim, and the rest in receives from one another. A newcomer then takes the
//! victim's place, and reports how long it took from its `connect` until the job's first barrier.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use anyccl::{BufMut, Config, Io, ReduceOp};

const RANKS: usize = 8;
const ROUNDS: usize = 20;

fn now() -> Result<u64, Box<dyn Error>> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64)
}

fn survive() -> Result<(), Box<dyn Error>> {
    let (start, mut comm) = (now()?, anyccl::connect(&Config::from_env()?)?);
    if comm.group().former_rank(comm.rank()).is_none() {
        comm.barrier()?;
        println!("{}", now()? - start);
        return Ok(());
    }
    let (rank, mut half) = (comm.rank(), comm.split((comm.rank() < RANKS / 2).then_some(0), 0)?);
    println!("ready");
    let error = match &mut half {
        Some(half) => (0..).try_for_each(|_| half.all_reduce(Io::in_place(&mut [0u32; 256]), ReduceOp::Max)),
        None => comm.recv(BufMut::new(&mut [0]), rank ^ 1),
    };
    let named = now()?;
    assert_eq!(error.err().and_then(|error| error.job_peer()), Some(0));
    drop(half);
    comm = comm.shrink(&[])?;
    comm.barrier()?;
    println!("{named} {}", now()?);
    Ok(comm.grow(Duration::from_secs(30))?.ok_or("nobody came")?.barrier()?)
}

/// Starts a job and kills rank 0. Returns the times from the kill to the last error, and to the end of the last shrink,
/// and then the newcomer's time.
fn round() -> Result<[Duration; 3], Box<dyn Error>> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let (mut children, mut outputs) = (Vec::new(), Vec::new());
    let command = |rank| -> std::io::Result<_> {
        let variables = [("RANK", rank), ("WORLD_SIZE", RANKS), ("MASTER_PORT", port.into()), ("ANYCCL_TIMEOUT", 30)];
        let mut command = Command::new(env::current_exe()?);
        command.envs(variables.map(|(name, value)| (name, value.to_string()))).stdout(Stdio::piped());
        Ok(command)
    };
    for rank in 0..RANKS {
        let mut child = command(rank)?.spawn()?;
        outputs.extend(child.stdout.take().map(|output| BufReader::new(output).lines()));
        children.push(child);
    }
    outputs.iter_mut().for_each(|lines| drop(lines.next()));
    thread::sleep(Duration::from_millis(200));
    let (killed, mut latest) = (now()?, [0; 2]);
    children[0].kill()?;
    for lines in &mut outputs[1..] {
        for (latest, time) in latest.iter_mut().zip(lines.next().ok_or("a survivor failed")??.split(' ')) {
            *latest = time.parse::<u64>()?.max(*latest);
        }
    }
    let rejoined = String::from_utf8(command(0)?.env("ANYCCL_JOIN", "1").output()?.stdout)?.trim().parse()?;
    children.iter_mut().try_for_each(|child| child.wait().map(drop))?;
    Ok([latest[0] - killed, latest[1] - killed, rejoined].map(Duration::from_micros))
}

fn main() -> Result<(), Box<dyn Error>> {
    if env::var_os("RANK").is_some() {
        return survive();
    }
    let mut rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>, _>>()?;
    for (column, what) in ["named", "shrunk", "whole again"].into_iter().enumerate() {
        rounds.sort_by_key(|round| round[column]);
        println!(
            "{what} after {:.0?} (median), {:.0?} (worst)",
            rounds[ROUNDS / 2][column],
            rounds[ROUNDS - 1][column]
        );
    }
    Ok(())
}
