//! Reads the environments and arguments of this process's ancestors from `/proc`.

use std::fs;

/// The strings in a file such as `environ` or `cmdline`.
fn strings(process: u32, file: &str) -> Option<Vec<String>> {
    let bytes = fs::read(format!("/proc/{process}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).split('\0').map(String::from).collect())
}

fn parent(process: u32) -> Option<u32> {
    // The fields are counted from the last `)`, since the program's name before it may hold any character.
    let status = fs::read(format!("/proc/{process}/stat")).ok()?;
    String::from_utf8_lossy(&status).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
}

pub(crate) fn inherited_environments() -> Vec<Vec<String>> {
    // This process's id is taken from `/proc`, which may be mounted from another namespace of process ids.
    let own = fs::read_link("/proc/self").ok().and_then(|link| link.to_str()?.parse().ok());
    let line = std::iter::successors(own, |&process| parent(process)).take(64);
    line.map_while(|process| strings(process, "environ")).collect()
}

pub(crate) fn arguments_of(process: u32) -> Option<Vec<String>> {
    strings(process, "cmdline")
}
