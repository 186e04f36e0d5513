//! A tuning cache as a file. Rank 0 alone reads it and sends it to the others, so all ranks use it or none does.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use strum::VariantArray;

use super::cache::{CacheEntry, ProfileKey, TuningCache};
use super::choice::{Case, Choice, Kind};
use crate::group::context::Context;
use crate::platform::os::{files, machine};
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result, error};
use crate::types::names;
use crate::types::operation::Operation;

const FORMAT: &str = "anyccl-profile";
const VERSION: u32 = 1;
const MAX_BYTES: u64 = 1 << 20;
/// This many choices, with names of up to [`MAX_NAME`] bytes, fit one exchange between the ranks.
const MAX_CHOICES: usize = 600;
const MAX_NAME: usize = 20;

static HARDWARE: LazyLock<String> = LazyLock::new(machine::describe);

fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl ProfileKey {
    fn new(backend: &str, hosts: &[usize]) -> Self {
        Self { backend: backend.into(), hardware: HARDWARE.clone(), hosts: hosts.to_vec() }
    }

    fn path(&self, folder: &Path) -> PathBuf {
        let hosts: Vec<_> = self.hosts.iter().map(usize::to_string).collect();
        let hash = digest(&format!("{}/{}", self.hardware, hosts.join(",")));
        folder.join(format!("{}-{}-{hash}.json", self.backend, hosts.len()))
    }
}

/// The fields that every version of the format has. They are checked before the rest is parsed.
#[derive(Deserialize)]
struct Preamble {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct ProfileFile {
    format: String,
    version: u32,
    #[serde(flatten)]
    key: ProfileKey,
    /// A digest of every kind of hardware in the group.
    all_hardware: String,
    choices: Vec<StoredChoice>,
}

/// One case and its choice, as a profile spells them.
#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct StoredChoice {
    operation: String,
    kind: String,
    /// The choice holds for calls whose longest block has at least this many bytes, and fewer than twice as many.
    from_bytes: usize,
    method: String,
    /// This and `depth` are null where they are left to NCCL.
    segment_bytes: Option<usize>,
    depth: Option<usize>,
    streams_result: bool,
}

/// A [`StoredChoice`] as it is sent to other ranks: operation, kind, class, method, segment, depth and
/// `streams_result`.
type PackedChoice = (u8, u8, u8, String, u8, u8, bool);

impl StoredChoice {
    fn pack(self) -> std::result::Result<PackedChoice, String> {
        let operation = self.operation.parse::<Operation>().map_err(|expected| format!("an operation: {expected}"))?;
        let case = Case::new(
            operation,
            names::parse(&self.kind).map_err(|expected| format!("a kind: {expected}"))?,
            self.from_bytes,
        );
        if case.least_bytes() != self.from_bytes
            || [self.segment_bytes, self.depth].iter().flatten().any(|size| !size.is_power_of_two())
            || self.method.len() > MAX_NAME
        {
            return Err("a choice has a size that is not a power of two, or too long a method name".into());
        }
        let [segment, depth] =
            [self.segment_bytes, self.depth].map(|size| size.map_or(Choice::UNSET, |size| size.ilog2() as u8));
        Ok((operation as u8, case.kind as u8, case.class, self.method, segment, depth, self.streams_result))
    }
}

/// Returns a profile's key, its digest of all ranks' hardware and its choices, or the reason why it is invalid.
fn parse(text: &[u8]) -> std::result::Result<(ProfileKey, String, Vec<PackedChoice>), String> {
    let Preamble { format, version } = serde_json::from_slice(text).map_err(|cause| cause.to_string())?;
    if (format.as_str(), version) != (FORMAT, VERSION) {
        return Err(format!("it is version {version} of its format; expected version {VERSION} of {FORMAT}"));
    }
    let ProfileFile { key, all_hardware, choices, .. } =
        serde_json::from_slice(text).map_err(|cause| cause.to_string())?;
    if choices.len() > MAX_CHOICES || all_hardware.len() > MAX_NAME {
        return Err(format!("it has over {MAX_CHOICES} choices, or too long a digest"));
    }
    Ok((key, all_hardware, choices.into_iter().map(StoredChoice::pack).collect::<std::result::Result<_, _>>()?))
}

fn warn(path: &Path, reason: &str) {
    tracing::warn!("the profile {} is ignored: {reason}; run `anyccl tune` again", path.display());
}

/// What each rank sends to the others in [`open`]. Only rank 0 has a profile to send.
#[derive(Default, Serialize, Deserialize)]
struct Contribution {
    hardware: String,
    profile: Option<(String, Vec<PackedChoice>)>,
}

impl Contribution {
    /// Reads the profile for `key`, if a folder is given and has one.
    fn new(key: &ProfileKey, folder: Option<&Path>) -> Self {
        let read = |path: PathBuf| {
            let text = match fs::metadata(&path) {
                Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return None,
                // The folder may be in another user's home, which deserves no warning.
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied => return None,
                Ok(found) if !found.is_file() || found.len() > MAX_BYTES => {
                    Err("it is not a file of at most 1 MiB".into())
                }
                _ => fs::read(&path).map_err(|cause| cause.to_string()),
            };
            let matching = text.and_then(|text| parse(&text)).and_then(|(theirs, all_hardware, choices)| {
                (theirs == *key).then_some((all_hardware, choices)).ok_or("it is for another machine or layout".into())
            });
            matching.inspect_err(|reason| warn(&path, reason)).ok()
        };
        Self { hardware: digest(&HARDWARE), profile: folder.map(|folder| key.path(folder)).and_then(read) }
    }
}

/// Fills the cache from the group's profile, if it has one. All ranks call it together, as the last step of connecting.
pub(crate) fn open(cache: &TuningCache, context: &Context) -> Result<()> {
    let control = context.control();
    let key = ProfileKey::new(context.backend(), &control.hosts);
    let folder = control.node.profile_dir.as_deref().filter(|_| context.rank() == 0);
    let mut contributions = context.agree(Ok(Contribution::new(&key, folder)))?;
    let kinds: BTreeSet<_> = contributions.iter().map(|theirs| theirs.hardware.as_str()).collect();
    let all_hardware = digest(&Vec::from_iter(kinds).join(","));
    match contributions.first_mut().and_then(|first| first.profile.take()) {
        Some((theirs, choices)) if theirs == all_hardware => {
            lock(&cache.entries).extend(choices.into_iter().filter_map(unpack))
        }
        Some(_) => folder.into_iter().for_each(|folder| warn(&key.path(folder), "other ranks have other hardware")),
        None => {}
    }
    cache.key.get_or_init(|| (key, all_hardware));
    Ok(())
}

/// Saves the cache as a profile in `folder`, and returns the file's path.
pub(crate) fn write(cache: &TuningCache, folder: &Path) -> Result<PathBuf> {
    let (key, all_hardware) =
        cache.key.get().cloned().ok_or_else(|| error!(InvalidArgument, "the group is still connecting"))?;
    let stored = |(case, entry): (&Case, &Option<CacheEntry>)| {
        let CacheEntry { method, choice: Choice { segment, depth, streams_result, .. } } = entry.clone()?;
        let (operation, kind, from_bytes) = (case.operation.to_string(), case.kind.to_string(), case.least_bytes());
        Some(StoredChoice {
            operation,
            kind,
            from_bytes,
            method: method.into(),
            segment_bytes: Choice::power(segment),
            depth: Choice::power(depth),
            streams_result,
        })
    };
    let mut choices: Vec<_> = lock(&cache.entries).iter().filter_map(stored).collect();
    choices.sort();
    choices.truncate(MAX_CHOICES);
    let (path, format) = (key.path(folder), FORMAT.into());
    let text = serde_json::to_vec_pretty(&ProfileFile { format, version: VERSION, key, all_hardware, choices });
    let written = text.map_err(Into::into).and_then(|text| files::replace(&path, &text));
    written.or_fail(format_args!("write the profile {}", path.display())).map(|()| path)
}

fn unpack(
    (operation, kind, class, method, segment, depth, streams_result): PackedChoice,
) -> Option<(Case, Option<CacheEntry>)> {
    let (&operation, &kind) = Operation::ALL.get(usize::from(operation)).zip(Kind::VARIANTS.get(usize::from(kind)))?;
    let entry = CacheEntry { method: method.into(), choice: Choice { method: 0, segment, depth, streams_result } };
    (usize::from(class) < Case::CLASSES).then_some((Case { operation, kind, class }, Some(entry)))
}

#[cfg(test)]
#[test]
fn the_sample_of_version_1_opens_whole() {
    let (key, all_hardware, choices) = parse(include_bytes!("../../../tests/formats/profile-v1.json")).unwrap();
    assert_eq!(key.path("".as_ref()), Path::new("shm-2-f0b7ef3428ff45f2.json"));
    assert_eq!((key.hosts, all_hardware.len()), (vec![0, 0], 16));
    let flatten = |(case, entry): (Case, Option<CacheEntry>)| {
        let CacheEntry { method, choice } = entry.unwrap();
        (case, method.into_owned(), choice.segment, choice.depth, choice.streams_result)
    };
    assert_eq!(
        choices.into_iter().filter_map(unpack).map(flatten).collect::<Vec<_>>(),
        [
            (Case::new(Operation::AllReduce, Kind::SharedInPlace, 16 << 10), "split".into(), 13, 0, false),
            (Case::new(Operation::Broadcast, Kind::Plain, 4 << 20), "stream".into(), 17, 1, true),
            (
                Case::new(Operation::Reduce, Kind::Device, 1 << 20),
                "ring_ll".into(),
                Choice::UNSET,
                Choice::UNSET,
                false
            ),
        ]
    );
}
