//! The reader and the placement, on the machines in `machines/`.
//!
//! Each line of those files is `PATH:CONTENT`, with a path below `/sys/devices/system`. A list in braces, as in
//! `cpu/cpu{0-3,8}`, stands for the same file of each of those CPUs. A file's first lines say where its facts come from.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use rstest::rstest;

use super::{Cpu, place, read};

const VIRTUAL: &str = include_str!("machines/virtual_machine.txt");
const EPYC: &str = include_str!("machines/epyc_7451.txt");
const R710: &str = include_str!("machines/poweredge_r710.txt");
const POWER7: &str = include_str!("machines/power7.txt");
const ULTRA: &str = include_str!("machines/core_ultra_185h.txt");
const OFFLINE: &str = include_str!("machines/offline_cpus.txt");
const SPLIT: &str = include_str!("machines/split_caches.txt");

fn numbers(list: &str) -> Vec<usize> {
    let range = |text: &str| {
        let ends: Vec<usize> = text.split('-').map(|end| end.parse().unwrap()).collect();
        ends[0]..=ends[ends.len() - 1]
    };
    list.split(',').flat_map(range).collect()
}

/// Writes a machine's files, and reads the allowed CPUs from them. Of two lines for one file, the later counts.
fn cpus(machine: &str, allowed: &str) -> Vec<Cpu> {
    let system = tempfile::tempdir().unwrap();
    for (path, content) in
        machine.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once(':').unwrap())
    {
        let paths = match path.split(['{', '}']).collect::<Vec<_>>()[..] {
            [before, list, after] => numbers(list).iter().map(|cpu| format!("{before}{cpu}{after}")).collect(),
            _ => vec![path.to_owned()],
        };
        for file in paths.iter().map(|path| system.path().join(path)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{content}\n")).unwrap();
        }
    }
    read(system.path(), numbers(allowed))
}

/// Hides the files whose line contains one of the words.
fn without(machine: &str, words: &[&str]) -> String {
    machine.lines().filter(|line| !words.iter().any(|word| line.contains(word))).collect::<Vec<_>>().join("\n")
}

/// `expected` has a list of CPUs for each rank, with spaces between them.
#[track_caller]
fn assert_placed(machine: &str, allowed: &str, expected: &str) {
    let expected: Vec<_> = expected.split(' ').map(numbers).collect();
    assert_eq!(place(&cpus(machine, allowed), expected.len()), Some(expected));
}

#[rstest]
#[case::recorded(VIRTUAL, 1, [1, 0, 0, 0])]
#[case::second_thread_in_second_socket(EPYC, 82, [34, 33, 24, 5])]
#[case::older_names(R710, 13, [5, 1, 1, 1])]
#[case::only_first_level_caches(POWER7, 7, [4, 4, 4, 0])]
#[case::with_a_third_level(ULTRA, 17, [17, 0, 0, 0])]
#[case::with_no_third_level(ULTRA, 21, [21, 20, 0, 0])]
#[case::gaps_between_nodes(OFFLINE, 12, [4, 4, 4, 8])]
#[case::cache_over_two_nodes(SPLIT, 7, [7, 2, 2, 3])]
fn a_cpus_core_cache_package_and_node_are_read(#[case] machine: &str, #[case] number: usize, #[case] of: [usize; 4]) {
    let expected = Cpu { number, core: of[0], last_level_cache: Some(of[1]), package: Some(of[2]), node: Some(of[3]) };
    assert_eq!(cpus(machine, &number.to_string()), [expected]);
}

#[test]
fn an_instruction_cache_is_not_the_last_level() {
    let machine = format!("{POWER7}cpu/cpu7/cache/index1/shared_cpu_list:0-7");
    assert_eq!(cpus(&machine, "7")[0].last_level_cache, Some(4));
}

#[rstest]
fn a_malformed_list_or_one_without_the_cpu_is_unknown(
    #[values("", "x", "0-", "-1", "0,,1", "1-0", "0", "0-99999999999999999999")] list: &str,
) {
    let lines = VIRTUAL.lines().map(|line| match line.split_once("list:") {
        Some((path, _)) => format!("{path}list:{list}\n"),
        None => format!("{line}\n"),
    });
    let unknown = Cpu { number: 1, core: 1, last_level_cache: None, package: None, node: None };
    assert_eq!(cpus(&lines.collect::<String>(), "1"), [unknown]);
}

#[rstest]
#[case::recorded(VIRTUAL, "0-1", "0 1")]
#[case::interleaved_sockets(R710, "0-15", "0,8 2,10 4,12 1,9 3,11")]
#[case::one_shared_core_in_each_node(R710, "0-15", "0 8 2,10 4,12 6,14 1 9 3,11 5,13 7,15")]
#[case::a_rank_on_each_node(EPYC, "0-95", "0,48 6,54 12,60 18,66 24,72 30,78 36,84 42,90")]
#[case::a_nodes_ranks_share_a_cache(EPYC, "0-11", "0 1 2 6 7 8")]
#[case::the_cache_with_most_allowed_cores(EPYC, "2-4,50", "3 4")]
#[case::only_second_threads_allowed(EPYC, "48-49,72-73", "48 72")]
#[case::a_free_core_before_even_nodes(R710, "0-2,4,9", "0 2 4 1,9")]
#[case::four_threads(POWER7, "0-15", "0-3 4-7")]
#[case::four_threads_divided(POWER7, "0-7", "0 1 2-3 4-5 6-7")]
#[case::unlike_cores(ULTRA, "0-21", "0,5 1-2 3-4 6-7 8-9 10-11 12 13")]
#[case::offline_cpus_and_nodes_of_memory(OFFLINE, "0-5,8-12", "0,8 1,9 2,10 4,12 5")]
#[case::a_packages_nodes_are_neighbours(SPLIT, "0-7", "0 4 2 6")]
fn ranks_get_these_cpus(#[case] machine: &str, #[case] allowed: &str, #[case] expected: &str) {
    assert_placed(machine, allowed, expected);
}

#[rstest]
#[case::packages_count_as_nodes(&["node/"], "0,8 2,10 1,9 3,11")]
#[case::one_node_hidden(&["node0/"], "0,8 2,10 1,9 3,11")]
#[case::no_caches(&["/cache/"], "0,8 2,10 1,9 3,11")]
#[case::only_nodes(&["cpu/"], "0 2 1 3")]
#[case::only_cores(&["node/", "/cache/", "core_siblings"], "0,8 1,9 2,10 3,11")]
#[case::nothing(&["/"], "0 1 2 3")]
fn what_is_left_of_a_partial_sysfs_is_used(#[case] hidden: &[&str], #[case] expected: &str) {
    assert_placed(&without(R710, hidden), "0-15", expected);
}

#[test]
fn a_core_that_a_hypervisor_shows_in_two_nodes_is_divided() {
    let machine = format!("{R710}node/node0/cpulist:0-7\nnode/node1/cpulist:8-15");
    assert_placed(&machine, "0,8", "0");
}

#[rstest]
#[case::recorded(VIRTUAL, "0-1")]
#[case::epyc(EPYC, "0-95")]
#[case::epyc_restricted(EPYC, "1-8,20,30-40,50-55,95")]
#[case::r710(R710, "0-15")]
#[case::r710_restricted(R710, "0-2,4,6,8-10")]
#[case::power7(POWER7, "0-15")]
#[case::ultra(ULTRA, "0-21")]
#[case::offline(OFFLINE, "0-5,8-12")]
#[case::split(SPLIT, "0-7")]
fn the_rules_hold_for_every_number_of_ranks(#[case] machine: &str, #[case] allowed: &str) {
    let cpus = cpus(machine, allowed);
    let by_number: BTreeMap<_, _> = cpus.iter().map(|cpu| (cpu.number, cpu)).collect();
    let cores: BTreeSet<_> = cpus.iter().map(|cpu| cpu.core).collect();
    assert_eq!(place(&cpus, cpus.len() + 1), None);

    for ranks in 1..=cpus.len() {
        let placement = place(&cpus, ranks).unwrap();
        assert_eq!(placement.len(), ranks);
        let given = placement.concat();
        assert_eq!(BTreeSet::from_iter(&given).len(), given.len(), "a CPU is given twice in {placement:?}");

        let homes: Vec<_> = placement.iter().map(|own| by_number[&own[0]]).collect();
        for (own, home) in placement.iter().zip(&homes) {
            let is_home = |number| (by_number[number].core, by_number[number].node) == (home.core, home.node);
            assert!(own.iter().all(is_home), "a rank has several cores in {placement:?}");
        }
        let used: BTreeSet<_> = homes.iter().map(|home| home.core).collect();
        assert_eq!(used.len(), ranks.min(cores.len()), "a core is shared while one is free in {placement:?}");

        for part in [|cpu: &Cpu| cpu.package, |cpu: &Cpu| cpu.node] {
            let runs = homes.chunk_by(|a, b| part(a) == part(b)).count();
            let parts: BTreeSet<_> = homes.iter().map(|home| part(home)).collect();
            assert_eq!(runs, parts.len(), "the ranks of a package or node are not consecutive in {placement:?}");
        }

        // A node may have two ranks fewer than another only if it is full. Its second threads count as room only if the
        // other node uses its own.
        let on_node = |node| homes.iter().filter(|home| home.node == node).count();
        let cores_of = |node| BTreeSet::from_iter(cpus.iter().filter(|cpu| cpu.node == node).map(|cpu| cpu.core)).len();
        let nodes: BTreeSet<_> = cpus.iter().map(|cpu| cpu.node).collect();
        for (&light, &heavy) in nodes.iter().flat_map(|light| nodes.iter().map(move |heavy| (light, heavy))) {
            let has_shared_cores = on_node(heavy) > cores_of(heavy);
            let room =
                if has_shared_cores { cpus.iter().filter(|cpu| cpu.node == light).count() } else { cores_of(light) };
            assert!(on_node(light) + 1 >= on_node(heavy) || on_node(light) >= room, "uneven nodes in {placement:?}");
        }
    }
}
