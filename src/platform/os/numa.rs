//! The NUMA node that a thread runs on.

#[cfg(target_os = "linux")]
use std::{fs, path::Path};

/// The node that has all the processors on which this thread may run. Returns `None` if there is no such node, or the
/// system does not say.
#[cfg(target_os = "linux")]
pub(crate) fn confining_node() -> Option<u32> {
    use rustix::thread::{CpuSet, sched_getaffinity};
    let allowed = sched_getaffinity(None).ok()?;
    common_node("/sys/devices/system/cpu".as_ref(), (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)))
}

/// Only Linux is asked, so elsewhere every thread's node is unknown.
#[cfg(not(target_os = "linux"))]
pub(crate) fn confining_node() -> Option<u32> {
    None
}

/// The node of all of `cpus`. In `folder`, each processor's own folder has a link that is named after its node.
#[cfg(target_os = "linux")]
fn common_node(folder: &Path, mut cpus: impl Iterator<Item = usize>) -> Option<u32> {
    let mut entries = fs::read_dir(folder.join(format!("cpu{}", cpus.next()?))).ok()?.flatten();
    let node = entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())?;
    cpus.all(|cpu| folder.join(format!("cpu{cpu}/node{node}")).exists()).then_some(node)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_processors_of_one_node_have_a_node() {
        let folder = tempfile::tempdir().unwrap();
        for entry in ["cpu0/node0", "cpu0/topology", "cpu1/node12", "cpu2/node0", "cpu3/node12", "cpu4/topology"] {
            fs::create_dir_all(folder.path().join(entry)).unwrap();
        }
        let node = |cpus: &[usize]| common_node(folder.path(), cpus.iter().copied());
        assert_eq!([node(&[0, 2]), node(&[1, 3]), node(&[3])], [Some(0), Some(12), Some(12)]);
        assert_eq!([node(&[0, 1]), node(&[0, 4]), node(&[4]), node(&[5]), node(&[])], [None; 5]);
    }
}
