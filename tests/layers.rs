//! The rules of `docs/architecture.md` on who may import what, checked on the source text.

use std::fs;
use std::path::Path;

/// Each Rust file below a folder, with its code. Comments and unit tests, which may use anything, are left out.
fn sources(folder: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            found.extend(sources(&format!("{folder}/{name}")));
        } else if name.ends_with(".rs") && !["tests.rs", "fuzz.rs"].contains(&&*name) {
            let text = fs::read_to_string(entry.path()).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let code: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
            found.push((format!("{folder}/{name}"), code.join("\n")));
        }
    }
    assert!(!found.is_empty() || folder.contains('/'), "{folder} has no source");
    found
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// The modules directly below `parent` that a file names, be it from the crate's root or through `super`.
fn imports<'a>(path: &str, code: &'a str, parent: &str) -> Vec<&'a str> {
    let depth = path.matches('/').count() - usize::from(path.ends_with("/mod.rs"));
    let (rooted, relative) = (format!("crate::{parent}"), "super::".repeat(depth));
    let is_inside = path.starts_with("src/") == parent.is_empty();
    let after = |prefix: &str| code.split(prefix).skip(1).collect::<Vec<_>>();
    let rests = [after(&rooted), if is_inside && depth > 0 { after(&relative) } else { Vec::new() }].concat();
    let names = |rest: &'a str| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').map(first_word).collect(),
        None => vec![first_word(rest)],
    };
    rests.into_iter().flat_map(names).collect()
}

/// `shm` for `backends/shm/map.rs`.
fn module_of(path: &str) -> &str {
    first_word(path.split_once('/').unwrap().1)
}

#[test]
fn each_module_imports_only_from_those_above_it_in_lib_rs() {
    let (own, backends) = (sources("src"), sources("backends"));
    let root = &own.iter().find(|(path, _)| path == "src/lib.rs").unwrap().1;
    let order: Vec<_> = root.lines().filter_map(|line| line.strip_prefix("mod ")).map(first_word).collect();
    let place = |module| order.iter().position(|other| *other == module);
    let mut wrong = Vec::new();
    for (path, code) in own.iter().chain(&backends).filter(|(path, _)| path != "src/lib.rs") {
        let module = if path.starts_with("src/") { module_of(path) } else { "backends" };
        // A name that is no module is one of the crate's exports, which hides where it comes from.
        let is_allowed = |import| match import {
            "backends" => ["backends", "registry"].contains(&module),
            _ => place(import).is_some_and(|theirs| theirs <= place(module).unwrap()),
        };
        let refused = imports(path, code, "").into_iter().filter(|import| !is_allowed(import));
        wrong.extend(refused.map(|import| format!("{path} imports {import}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn only_hybrid_imports_another_backend() {
    for (path, code) in sources("backends").iter().filter(|(path, _)| module_of(path) != "hybrid") {
        for import in imports(path, code, "backends::") {
            let is_shared = import == "sys" || (import == "xccl" && module_of(path).ends_with("ccl"));
            assert!(is_shared || import == module_of(path), "{path} imports {import}");
        }
    }
}

#[test]
fn schedules_do_no_input_or_output() {
    for (path, code) in sources("src/schedule") {
        let forbidden = ["os", "net", "store", "join", "control", "group"];
        assert!(imports(&path, &code, "").iter().all(|import| !forbidden.contains(import)), "{path}");
        assert!(["std::io", "std::net", "std::fs", "std::thread"].iter().all(|name| !code.contains(name)), "{path}");
    }
}

#[test]
fn platform_code_is_in_the_os_folders_and_nowhere_else() {
    let signs =
        ["std::os::", "libc::", "rustix", "windows_sys", "memmap2", "target_os", "(unix)", "(windows)", "/proc/"];
    let folders = ["src", "backends", "cli/src", "bindings/c/src", "bindings/nccl_tuner/src", "bindings/python/src"];
    for (path, code) in folders.into_iter().flat_map(sources).filter(|(path, _)| !path.contains("src/os/")) {
        assert_eq!(signs.iter().find(|sign| code.contains(*sign)), None, "in {path}");
    }
}
