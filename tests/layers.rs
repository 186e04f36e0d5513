//! The rules of `docs/architecture.md` on who may import what, checked on the source text.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each Rust file below a folder, with its code. Comments and unit tests, which may use anything, are left out.
fn sources(folder: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name.ends_with("tests.rs") || name == "fuzz.rs" || name == "simulation" {
            continue;
        } else if entry.path().is_dir() {
            found.extend(sources(&format!("{folder}/{name}")));
        } else if name.ends_with(".rs") {
            let text = fs::read_to_string(entry.path()).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let code: Vec<_> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
            found.push((format!("{folder}/{name}"), code.join("\n")));
        }
    }
    assert!(!found.is_empty() || folder.contains('/'), "{folder} has no source");
    found
}

/// A path from the crate's root, such as `["backends", "shm", "map"]`.
type Name = Vec<String>;

/// The code of every module in the library but its root.
fn modules() -> BTreeMap<Name, String> {
    let name = |path: &str| {
        let path = path.trim_start_matches("src/").trim_end_matches(".rs").trim_end_matches("/mod");
        path.split('/').map(String::from).collect()
    };
    let files = [sources("src"), sources("backends")].concat().into_iter();
    files.filter(|(path, _)| path != "src/lib.rs").map(|(path, code)| (name(&path), code)).collect()
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Reads one path from the start of `text`, with each branch of its braces. Returns the rest of the text.
fn read_paths<'a>(mut path: Name, text: &'a str, found: &mut Vec<Name>) -> &'a str {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        while !rest.trim_start().starts_with('}') {
            rest = read_paths(path.clone(), rest, found);
            rest = rest[rest.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return &rest.trim_start()[1..];
    }
    let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
    match word {
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" | "" => {}
        _ => path.push(word.into()),
    }
    match rest.strip_prefix("::") {
        Some(rest) => read_paths(path, rest, found),
        None => {
            found.push(path);
            rest
        }
    }
}

/// All that a module names through `crate`, `super` or `self`.
fn names_in(module: &Name, code: &str) -> Vec<Name> {
    let mut found = Vec::new();
    for (at, _) in ["crate::", "super::", "self::"].into_iter().flat_map(|start| code.match_indices(start)) {
        if !code[..at].ends_with(|c| is_in_word(c) || c == ':') && !code[..at].ends_with("pub(in ") {
            read_paths(module.clone(), &code[at..], &mut found);
        }
    }
    found
}

/// The module that defines `name`, even if it is reached through another's `use`.
fn home_of(name: &[String], modules: &BTreeMap<Name, String>) -> Name {
    let length = (0..=name.len()).rfind(|&length| modules.contains_key(&name[..length])).unwrap_or(0);
    let (module, item) = (name[..length].to_vec(), name.get(length));
    let passed_on = modules.get(&module).and_then(|code| {
        names_in(&module, code)
            .into_iter()
            .find(|other| item.is_some() && other.last() == item && !other.starts_with(&name[..=length]))
    });
    passed_on.map_or(module, |name| home_of(&name, modules))
}

/// Each module, with the modules whose items it uses. Only passing an item on is no use of it.
fn imports() -> Vec<(Name, Name)> {
    let modules = modules();
    let mut found = BTreeSet::new();
    for (module, code) in &modules {
        let statements = code.split(';').map(str::trim);
        let is_export =
            |statement: &&str| statement.lines().any(|line| line.starts_with("pub") && line.contains(" use "));
        let own: String = statements.filter(|statement| !is_export(statement)).collect::<Vec<_>>().join(";");
        let is_used = |name: &Name| own.split(|c| !is_in_word(c)).any(|word| Some(word) == name.last().map(|it| &**it));
        let children = modules.keys().filter(|child| child.split_last().unwrap().1 == module);
        let called = children.filter(|child| {
            let start = format!("{}::", child.last().unwrap());
            own.match_indices(&start).any(|(at, _)| !own[..at].ends_with(|c| is_in_word(c) || c == ':'))
        });
        let names = names_in(module, code).into_iter().filter(is_used).chain(called.cloned());
        found.extend(names.map(|name| (module.clone(), home_of(&name, &modules))));
    }
    found.into_iter().filter(|(from, to)| from != to).collect()
}

fn show(name: &[String]) -> String {
    name.join("::")
}

fn layers() -> Vec<String> {
    let root = sources("src").into_iter().find(|(path, _)| path == "src/lib.rs").unwrap().1;
    root.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).map(String::from).collect()
}

#[test]
fn each_layer_is_a_folder_that_says_what_it_does() {
    let layers = layers();
    assert!((2..=14).contains(&layers.len()), "{layers:?}");
    for layer in layers {
        let parent = if layer == "backends" { "" } else { "src/" };
        let text = fs::read_to_string(format!("{}/{parent}{layer}/mod.rs", env!("CARGO_MANIFEST_DIR"))).unwrap();
        assert!(text.lines().take_while(|line| line.starts_with("//!")).count() >= 3, "{layer}");
    }
}

#[test]
fn each_layer_imports_only_from_those_above_it_in_lib_rs() {
    let layers = layers();
    // An item of the crate's root has no layer, and its name would hide where it comes from.
    let place = |name: &Name| layers.iter().position(|layer| Some(layer) == name.first()).unwrap_or(usize::MAX);
    let wrong = imports().into_iter().filter(|(from, to)| place(to) > place(from));
    let wrong: Vec<_> = wrong.map(|(from, to)| format!("{} imports {}", show(&from), show(&to))).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// In these folders `mod.rs` counts as one more module. Elsewhere it may define a type that its files add methods to.
const WITHOUT_EXTENSIONS: [&str; 7] =
    ["group::control", "coll", "coll::tune", "p2p::mailbox", "worker", "backends::shm", "backends::ucx"];

/// A communicator has a group, and splitting a group connects a new communicator, so these define each other.
const MUTUAL: [&str; 3] = ["comm::communicator", "comm::group", "comm::regroup"];

#[test]
fn the_modules_of_a_folder_import_each_other_in_no_cycle() {
    let mut edges = BTreeSet::new();
    for (from, to) in imports() {
        let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        let are_siblings = shared < from.len().min(to.len());
        if are_siblings || WITHOUT_EXTENSIONS.contains(&&*show(&from[..shared])) {
            let node = |name: &Name| match show(&name[..name.len().min(shared + 1)]) {
                node if MUTUAL.contains(&&*node) => MUTUAL.join("+"),
                node if name.len() == shared => node + "::mod",
                node => node,
            };
            edges.extend(Some((node(&from), node(&to))).filter(|(from, to)| from != to));
        }
    }
    // What is left once no edge starts at a source or ends at a sink lies on a cycle.
    loop {
        let (starts, ends): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let before = edges.len();
        edges.retain(|(from, to)| ends.contains(from) && starts.contains(to));
        if edges.len() == before {
            break;
        }
    }
    let cycles: Vec<_> = edges.iter().map(|(from, to)| format!("{from} imports {to}")).collect();
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn only_hybrid_imports_another_backend() {
    let is_backend = |name: &Name| name.len() > 1 && name[0] == "backends";
    for (from, to) in imports().iter().filter(|(from, to)| is_backend(from) && is_backend(to)) {
        let is_shared = ["sys", "host"].contains(&&*to[1]) || (to[1] == "nccl_common" && from[1].ends_with("ccl"));
        assert!(is_shared || from[1] == to[1] || from[1] == "hybrid", "{} imports {}", show(from), show(to));
    }
}

#[test]
fn schedules_do_no_input_or_output() {
    let allowed = ["types::", "coll::schedule", "bootstrap::config::values"];
    for (from, to) in imports().iter().filter(|(from, _)| show(from).starts_with("coll::schedule")) {
        assert!(allowed.iter().any(|start| show(to).starts_with(start)), "{} imports {}", show(from), show(to));
    }
    for (path, code) in sources("src/coll/schedule") {
        assert!(["std::io", "std::net", "std::fs", "std::thread"].iter().all(|name| !code.contains(name)), "{path}");
    }
}

#[test]
fn platform_code_is_in_the_os_folders_and_nowhere_else() {
    let signs =
        ["std::os::", "libc::", "rustix", "windows_sys", "memmap2", "target_os", "(unix)", "(windows)", "/proc/"];
    let folders = ["src", "backends", "cli/src", "bindings/c/src", "bindings/nccl_tuner/src", "bindings/python/src"];
    for (path, code) in folders.into_iter().flat_map(sources).filter(|(path, _)| !path.contains("/os/")) {
        assert_eq!(signs.iter().find(|sign| code.contains(*sign)), None, "in {path}");
    }
}
