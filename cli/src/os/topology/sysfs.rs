//! Reads the topology from sysfs.
//!
//! The files are described in the kernel's `Documentation/ABI`, in `sysfs-devices-system-cpu` and `sysfs-devices-node`.
//! A container may hide any of them, so whatever cannot be read is left unknown.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use super::Cpu;

/// Describes the `allowed` CPUs from the files in `system`, which is `/sys/devices/system` or a copy of it.
pub fn read(system: &Path, allowed: impl IntoIterator<Item = usize>) -> Vec<Cpu> {
    let nodes: Vec<_> = numbered_folders(&system.join("node"), "node")
        .filter_map(|(node, folder)| Some((node, CpuList::read(&folder.join("cpulist"))?)))
        .collect();
    let describe = |number| {
        let folder = system.join(format!("cpu/cpu{number}"));
        // The second of each pair of names is deprecated, and is the only one that older kernels have.
        let group = |names: [&str; 2]| {
            names.iter().find_map(|name| CpuList::read(&folder.join("topology").join(name))?.name_for(number))
        };
        Cpu {
            number,
            core: group(["core_cpus_list", "thread_siblings_list"]).unwrap_or(number),
            last_level_cache: last_level_cache(&folder, number),
            package: group(["package_cpus_list", "core_siblings_list"]),
            node: nodes.iter().filter(|(_, cpus)| cpus.contains(number)).map(|&(node, _)| node).min(),
        }
    };
    allowed.into_iter().map(describe).collect()
}

fn last_level_cache(cpu_folder: &Path, cpu: usize) -> Option<usize> {
    let caches = numbered_folders(&cpu_folder.join("cache"), "index").filter_map(|(_, cache)| {
        let text = |name| fs::read_to_string(cache.join(name)).unwrap_or_default();
        let level: u32 = text("level").trim().parse().ok()?;
        (text("type").trim() != "Instruction").then_some((level, cache))
    });
    let (_, last) = caches.max()?;
    CpuList::read(&last.join("shared_cpu_list"))?.name_for(cpu)
}

/// Lists the entries of `parent` whose name is `prefix` and a number. The numbers may have gaps.
fn numbered_folders(parent: &Path, prefix: &'static str) -> impl Iterator<Item = (usize, PathBuf)> + use<> {
    let entries = fs::read_dir(parent).into_iter().flatten().map_while(Result::ok);
    entries
        .filter_map(move |entry| Some((entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?, entry.path())))
}

/// A set of CPUs, which the kernel writes as in `0-3,8`.
struct CpuList(Vec<RangeInclusive<usize>>);

impl CpuList {
    /// Returns `None` if the file is missing or malformed, or is empty, as for a node that has only memory.
    fn read(file: &Path) -> Option<Self> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
        };
        fs::read_to_string(file).ok()?.split(',').map(range).collect::<Option<_>>().map(Self)
    }

    fn contains(&self, cpu: usize) -> bool {
        self.0.iter().any(|range| range.contains(&cpu))
    }

    /// Returns the lowest CPU, as the name of the group that `member` is in. A list without `member` is not believed.
    fn name_for(&self, member: usize) -> Option<usize> {
        self.0.iter().map(|range| *range.start()).min().filter(|_| self.contains(member))
    }
}
