//! Ranks as real processes. Each rank is this test binary, started again to run only the calling test. There
//! `in_each_rank` runs the rank's code and exits. A rank reports to the test with `say`, and the test reads with `Job::hear`.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, process, thread};

use anyccl::{Communicator, Config, Error};
use socket2::{Domain, Socket, Type};

pub use super::system::Signal;
use super::{PATIENCE, system};

const IN_RANK: &str = "SUITE_IN_RANK";
const MARK: &str = "rank says: ";

/// A reserved port. Nobody else is given it while this value lives, but rank 0 can listen on it. `anyccl run` reserves its
/// port in the same way.
pub struct Port(Socket);

impl Port {
    pub fn reserve() -> Self {
        let bind = |kind, port| {
            let socket = Socket::new(Domain::IPV4, kind, None).unwrap();
            socket.bind(&SocketAddr::from(([127, 0, 0, 1], port)).into()).ok().map(|()| socket)
        };
        if cfg!(target_os = "linux") {
            return Self(bind(Type::STREAM, 0).inspect(|socket| socket.set_reuse_address(true).unwrap()).unwrap());
        }
        let mut ports = (0..1000).map(|_| 20_000 + (getrandom::u32().unwrap() % 10_000) as u16);
        Self(ports.find_map(|port| bind(Type::DGRAM, port).filter(|_| bind(Type::STREAM, port).is_some())).unwrap())
    }

    pub fn number(&self) -> u16 {
        self.0.local_addr().unwrap().as_socket().unwrap().port()
    }
}

/// Runs `body` and exits if this process is a rank, and otherwise does nothing. A test that starts ranks calls it first.
pub fn in_each_rank(body: impl FnOnce()) {
    if env::var_os(IN_RANK).is_some() {
        // UCX leaves its sockets open across exec, so a rank may inherit those of other tests, and must not break them.
        #[cfg(target_os = "linux")]
        // SAFETY: this process has opened nothing of its own yet.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0)
        };
        body();
        process::exit(0);
    }
}

pub fn config() -> Config {
    Config::from_env().unwrap()
}

pub fn connect() -> Box<dyn Communicator> {
    anyccl::connect(&config()).unwrap()
}

/// Reports a line to the test, which reads it with [`Job::hear`].
pub fn say(text: impl std::fmt::Display) {
    println!("\n{MARK}{text}");
}

pub fn say_error(error: &Error) {
    say(format_args!("{:?} by {:?}: {error}", error.kind(), error.peer()));
}

/// Exits through the C library, so that exit hooks run. On Windows, `process::exit` would skip them.
pub fn exit() -> ! {
    unsafe extern "C" {
        safe fn exit(status: i32) -> !;
    }
    exit(0)
}

pub fn wait_to_be_killed() {
    thread::sleep(2 * PATIENCE);
}

pub fn signal_self_after(delay: Duration, signal: Signal) {
    thread::sleep(delay);
    system::signal_self(signal);
}

struct Rank {
    child: Child,
    lines: Receiver<String>,
}

/// A job whose ranks are processes. Dropping it kills them.
pub struct Job {
    pub port: Port,
    setup: String,
    size: usize,
    variables: Vec<(String, String)>,
    ranks: Vec<Option<Rank>>,
}

impl Job {
    pub fn new(setup: &str, size: usize) -> Self {
        let mut variables = vec![("ANYCCL_TIMEOUT".into(), PATIENCE.as_secs().to_string())];
        variables.extend(
            super::settings(setup).map(|(key, value)| (format!("ANYCCL_{}", key.to_uppercase()), value.into())),
        );
        Self { port: Port::reserve(), setup: setup.into(), size, variables, ranks: (0..size).map(|_| None).collect() }
    }

    pub fn start(setup: &str, size: usize) -> Self {
        let mut job = Self::new(setup, size);
        job.start_all();
        job
    }

    pub fn start_all(&mut self) {
        (0..self.size).for_each(|rank| self.start_rank(rank));
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.push((name.into(), value.to_string()));
    }

    pub fn start_rank(&mut self, rank: usize) {
        self.start_rank_under(rank, &[]);
    }

    /// `wrapper` is a program, and its arguments, that runs the rest of the command line.
    pub fn start_rank_under(&mut self, rank: usize, wrapper: &[&str]) {
        // A test binary for another architecture has to be started through its emulator.
        let emulator = env::var_os("SUITE_EMULATOR").map(PathBuf::from);
        let words: Vec<_> =
            wrapper.iter().map(PathBuf::from).chain(emulator).chain([env::current_exe().unwrap()]).collect();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
        self.start_command(rank, command.env(IN_RANK, "1"));
    }

    pub fn start_command(&mut self, rank: usize, command: &mut Command) {
        let identity = [("RANK", rank), ("WORLD_SIZE", self.size), ("MASTER_PORT", self.port.number().into())];
        command.envs(identity.map(|(name, value)| (name, value.to_string()))).env("MASTER_ADDR", "127.0.0.1");
        command.envs(super::host_id(&self.setup, rank).map(|host| ("ANYCCL_HOST_ID", host.to_string())));
        let mut child =
            command.envs(self.variables.clone()).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        self.ranks[rank] = Some(Rank { child, lines });
    }

    fn rank(&mut self, rank: usize) -> &mut Rank {
        self.ranks[rank].as_mut().unwrap()
    }

    #[track_caller]
    pub fn next_line(&mut self, rank: usize) -> String {
        let Rank { child, lines } = self.rank(rank);
        match lines.recv_timeout(2 * PATIENCE) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => panic!("nothing from rank {rank}"),
            Err(RecvTimeoutError::Disconnected) => panic!("rank {rank} has ended: {}", child.wait().unwrap()),
        }
    }

    /// Waits for the next line that a rank reports with [`say`].
    #[track_caller]
    pub fn hear(&mut self, rank: usize) -> String {
        loop {
            if let Some(text) = self.next_line(rank).strip_prefix(MARK) {
                return text.into();
            }
        }
    }

    /// Checks that the next line that each of `ranks` reports contains all of `words`.
    #[track_caller]
    pub fn expect(&mut self, ranks: impl IntoIterator<Item = usize>, words: &[&str]) {
        for rank in ranks {
            let heard = self.hear(rank);
            assert!(words.iter().all(|word| heard.contains(word)), "rank {rank} said {heard:?}, not {words:?}");
        }
    }

    #[cfg(target_os = "linux")]
    pub fn pid(&mut self, rank: usize) -> u32 {
        self.rank(rank).child.id()
    }

    pub fn signal(&mut self, rank: usize, signal: Signal) {
        system::signal(&self.rank(rank).child, signal);
    }

    pub fn kill_all(&mut self) {
        self.ranks.iter_mut().flatten().for_each(|rank| drop(rank.child.kill()));
        self.ranks.iter_mut().filter_map(Option::take).for_each(|mut rank| drop(rank.child.wait()));
    }

    /// Waits for a rank to exit with success, and returns the rest of its output.
    #[track_caller]
    pub fn join(&mut self, rank: usize) -> Vec<String> {
        let start = Instant::now();
        loop {
            if let Some(status) = self.rank(rank).child.try_wait().unwrap() {
                assert!(status.success(), "rank {rank}: {status}");
                return self.ranks[rank].take().unwrap().lines.iter().collect();
            }
            assert!(start.elapsed() < 3 * PATIENCE, "rank {rank} did not end");
            thread::sleep(Duration::from_millis(2));
        }
    }

    #[track_caller]
    pub fn join_all(&mut self) {
        for rank in 0..self.size {
            self.join(rank);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.kill_all();
    }
}
