//! Test hosts, from `tests/hosts.sh`. They last for as long as the process that holds them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::firewall::{self, Direction, Verdict};
use super::processes::Job;

pub struct Network(Child);

impl Network {
    pub fn new(hosts: usize) -> Self {
        Self::with_round_trip(hosts, None)
    }

    /// With a round trip, in milliseconds, the hosts have only IPv4, and the switch has no ports.
    pub fn with_round_trip(hosts: usize, millis: Option<u32>) -> Self {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts.sh"));
        command.env("ROUND_TRIP_MS", millis.map(|millis| millis.to_string()).unwrap_or_default());
        command.args([&hosts.to_string(), "any", "sh", "-c", "echo up && exec cat"]);
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap(), "up");
        Self(holder)
    }

    /// Returns the command prefix that enters the namespace of the switch.
    fn nsenter(&self) -> [String; 5] {
        ["nsenter", "--net", "--mount", "--target", &self.0.id().to_string()].map(String::from)
    }

    /// Runs a shell script in the namespace of the switch, from which `ip netns` reaches every host.
    pub fn run(&self, script: &str) {
        let [program, arguments @ ..] = self.nsenter();
        assert!(Command::new(program).args(arguments).args(["sh", "-ec", script]).status().unwrap().success());
    }

    pub fn cut_off(&self, host: usize, direction: Direction, verdict: Verdict) {
        self.run(&format!("ip netns exec host{host} nft '{}'", firewall::cut(direction, verdict)));
    }

    pub fn heal(&self, host: usize) {
        self.run(&format!("ip netns exec host{host} nft '{}'", firewall::HEAL));
    }

    /// Starts a rank on a host. If `names` is given, that file replaces the rank's `/etc/hosts`.
    pub fn start(&self, job: &mut Job, rank: usize, host: usize, names: Option<&str>) {
        let (nsenter, host) = (self.nsenter(), format!("host{host}"));
        let script =
            names.map_or("exec \"$@\"".into(), |file| format!("mount --bind {file} /etc/hosts && exec \"$@\""));
        let rest = ["ip", "netns", "exec", &host, "sh", "-c", &script, "sh"];
        job.start_rank_under(rank, &nsenter.iter().map(String::as_str).chain(rest).collect::<Vec<_>>());
    }

    /// Starts each rank `r` on the host `hosts[r]`.
    pub fn start_all(&self, job: &mut Job, hosts: &[usize]) {
        hosts.iter().enumerate().for_each(|(rank, &host)| self.start(job, rank, host, None));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
