//! Finds and loads vendors' libraries at run time.
//!
//! A [`LibrarySpec`] says where to look for a library, and loads it as a [`Library`]. The macros in [`table`] declare its
//! functions.

#[cfg(test)]
pub(crate) mod header_check;
mod search_path;
pub(crate) mod table;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::path::{Path, PathBuf};

use crate::platform::os::dynamic::{self, LibraryHandle};
use crate::types::error::{Result, error};

/// The files or folders that the user has named, by the name of the setting.
pub(crate) type LibraryPaths = BTreeMap<&'static str, PathBuf>;

/// Describes a vendor's library and the places where it is usually installed.
pub(crate) struct LibrarySpec {
    /// The library's name in messages.
    pub title: &'static str,
    /// The setting that gives its file or folder.
    pub setting: &'static str,
    /// The names of its file on all operating systems, best first.
    pub files: &'static [&'static str],
    /// The folders below `site-packages` in which pip installs it.
    pub pip_folders: &'static [&'static str],
    /// The variables that may name the vendor's installation folder, and that folder's usual path.
    pub homes: (&'static [&'static str], &'static str),
    /// How to get the library, for the error that says it is missing.
    pub remedy: &'static str,
}

/// A loaded library.
pub(crate) struct Library {
    handle: LibraryHandle,
    pub path: PathBuf,
    /// Whether the process had loaded the library before anyccl looked for it.
    pub was_loaded: bool,
}

impl Library {
    #[cfg(nccl_common)]
    pub fn already_loaded(path: PathBuf) -> Option<Self> {
        Some(Self { handle: LibraryHandle::open(&path).ok()?, path, was_loaded: true })
    }

    /// Loads the libraries in the same folder whose names start with `prefix`, for a library that needs them but would
    /// not look there itself.
    pub fn load_neighbours(&self, prefix: &str) {
        let entries = self.path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
            .for_each(|entry| _ = LibraryHandle::open(&entry.path()));
    }

    /// The address of the first of `names` that exists.
    pub fn require(&self, names: &[&str]) -> std::result::Result<*mut c_void, String> {
        let found = names.iter().find_map(|name| self.handle.symbol(name));
        found.ok_or_else(|| format!("lacks the symbol {}", names.join(" or ")))
    }
}

impl LibrarySpec {
    fn own_files(&self) -> impl Iterator<Item = &'static str> {
        self.files.iter().copied().filter(|file| file.contains(dynamic::SUFFIX))
    }

    /// Whether a file is some version of this library. A wheel may have put a hash in its name.
    fn matches(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let Some((stem, _)) = name.split_once(dynamic::SUFFIX) else { return false };
        let hashed = stem.rsplit_once('-').filter(|(_, hash)| hash.bytes().all(|digit| digit.is_ascii_hexdigit()));
        self.own_files().any(|file| file.split('.').next() == Some(hashed.map_or(stem, |(stem, _)| stem)))
    }

    fn files_in(&self, folder: &Path) -> Vec<PathBuf> {
        self.own_files().map(|file| folder.join(file)).collect()
    }

    /// Loads the library from the path that `paths` has for its setting; or else uses a copy that is loaded already; or
    /// else searches pip, conda, the vendor's folders and the system's path. `accept` gets each copy that loads, and
    /// returns its functions or why it will not do. There is no search after either of the first two: a path is the
    /// user's explicit choice, and two copies in one process may clash.
    pub fn load<T>(
        &self,
        paths: &LibraryPaths,
        accept: impl Fn(&Library) -> std::result::Result<T, String>,
    ) -> Result<(Library, T)> {
        let before = dynamic::loaded();
        let candidates = match (paths.get(self.setting), before.iter().find(|path| self.matches(path))) {
            (Some(folder), _) if folder.is_dir() => self.files_in(folder),
            (Some(path), _) | (None, Some(path)) => vec![path.clone()],
            (None, None) => search_path::folders(self).iter().flat_map(|folder| self.files_in(folder)).collect(),
        };
        let (mut rejected, mut searched) = (Vec::new(), Vec::<String>::new());
        for candidate in candidates {
            let folder = candidate.parent().filter(|folder| !folder.as_os_str().is_empty());
            match LibraryHandle::open(&candidate) {
                Ok(handle) => {
                    // A file from the system's path has no folder yet, so ask the loader where it was found.
                    let opened =
                        || dynamic::loaded().into_iter().rfind(|path| path.file_name() == candidate.file_name());
                    let path = folder.map_or_else(opened, |_| None).unwrap_or(candidate);
                    let library = Library { handle, was_loaded: before.iter().any(|path| self.matches(path)), path };
                    match accept(&library) {
                        Ok(table) => return Ok((library, table)),
                        Err(reason) => rejected.push(format!("{} {reason}", library.path.display())),
                    }
                }
                Err(reason) if folder.is_some() && candidate.exists() => {
                    rejected.push(format!("{} cannot be loaded: {reason}", candidate.display()));
                }
                // If it is only a dependency that is missing, the reason starts with that one's name.
                Err(reason) if folder.is_none() && !reason.starts_with(&*candidate.to_string_lossy()) => {
                    rejected.push(reason)
                }
                Err(_) if paths.get(self.setting) == Some(&candidate) => searched.push(candidate.display().to_string()),
                Err(_) => searched
                    .push(folder.map_or("the system's library path".into(), |folder| folder.display().to_string())),
            }
        }
        searched.dedup();
        rejected.dedup();
        let file = self.own_files().next().unwrap_or_default();
        rejected.extend((!searched.is_empty()).then(|| format!("no {file} at {}", searched.join(", "))));
        let Self { title, remedy, .. } = self;
        let (variable, tried) = (format!("ANYCCL_{}", self.setting.to_ascii_uppercase()), rejected.join("; "));
        Err(error!(Unavailable, "{title} cannot be used ({remedy}, or set {variable} to its file): {tried}"))
    }
}

/// Copies a vendor's C string, trimmed. Null gives an empty string.
///
/// # Safety
/// `text` must be null or a C string.
pub(crate) unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller guarantees that a pointer that is not null is a C string.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().into() }
}
