//! The folders that pip, conda and the vendors put libraries in.

use std::path::{Path, PathBuf};
use std::{env, fs};

use super::LibrarySpec;
use crate::platform::os::dynamic;

/// The absolute folders in a variable. A relative one would load code from wherever the program happens to be run.
fn variable(name: &str) -> Vec<PathBuf> {
    env::split_paths(&env::var_os(name).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
}

/// The `site-packages` folders of an installation of Python, for whichever versions it has.
fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    let versions = fs::read_dir(prefix.join("lib")).into_iter().flatten().flatten();
    let versions = versions.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let mut folders: Vec<_> =
        versions.flat_map(|entry| ["site-packages", "dist-packages"].map(|name| entry.path().join(name))).collect();
    // Windows has one version in an installation.
    folders.push(prefix.join("Lib").join("site-packages"));
    folders.retain(|folder| folder.is_dir());
    folders.sort();
    folders
}

/// The folders to search for a library, in order. An empty path stands for the system's own search.
pub(super) fn folders(wanted: &LibrarySpec) -> Vec<PathBuf> {
    // A program is in a prefix's `bin` or `Scripts`, or, as Python is on Windows, in the prefix itself.
    let prefixes_of = |program: PathBuf| program.ancestors().skip(1).take(2).map(Path::to_owned).collect::<Vec<_>>();
    let python =
        variable("PATH").into_iter().map(|folder| folder.join(dynamic::PYTHON)).find(|python| python.is_file());
    // A virtual environment's Python is a link to another, which `current_exe` follows. The first argument still has
    // the link's path.
    let started_as = env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let programs = [started_as, env::current_exe().ok(), python].into_iter().flatten().flat_map(prefixes_of);
    let user = variable("HOME").into_iter().map(|home| home.join(".local"));
    let prefixes = [variable("VIRTUAL_ENV"), variable("CONDA_PREFIX")].concat().into_iter().chain(programs).chain(user);

    let packages = variable("PYTHONPATH")
        .into_iter()
        .chain(prefixes.chain(["/usr/local".into()]).flat_map(|prefix| site_packages(&prefix)));
    let mut folders: Vec<_> =
        packages.flat_map(|root| wanted.pip_folders.iter().map(move |folder| root.join(folder))).collect();
    let (names, usual) = wanted.homes;
    let homes = ["CONDA_PREFIX"].iter().chain(names).flat_map(|name| variable(name)).chain([usual.into()]);
    folders.extend(homes.flat_map(|home| dynamic::FOLDERS.iter().map(move |name| home.join(name))));
    folders.retain(|folder| folder.is_absolute());
    folders.push(PathBuf::new());
    folders.extend(dynamic::SEARCH_PATH.into_iter().flat_map(variable));

    let mut seen = std::collections::HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}
