//! Keeps the memory that a trace takes within bounds, whatever is in the file.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use anyhow::{Result, ensure};
use serde::de::{Deserialize, Deserializer, SeqAccess, Visitor};

const MAX_LIST_BYTES: usize = 64 << 20;
const MAX_STRING_BYTES: usize = 1 << 20;

/// An element of a [`List`], whose use of memory can be estimated.
pub trait Item {
    /// The total length of the item's strings.
    fn text_bytes(&self) -> usize;
}

/// Estimates the memory that an item takes, including the allocator's overhead for its strings.
fn bytes_in_memory<T: Item>(item: &T) -> usize {
    size_of::<T>() + 96 + item.text_bytes()
}

/// The first items of a JSON list, as many as fit within a memory limit.
pub struct List<T> {
    items: Vec<T>,
    pub is_shortened: bool,
}

impl<T: Item> List<T> {
    pub fn shorten_to(&mut self, bytes: usize) {
        let mut total = 0;
        let is_too_much = |item| {
            total += bytes_in_memory(item);
            total > bytes
        };
        if let Some(length) = self.items.iter().position(is_too_much) {
            self.items.truncate(length);
            self.is_shortened = true;
        }
        self.items.shrink_to_fit();
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { items: Vec::new(), is_shortened: false }
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<'de, T: Item + Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Item + Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<List<T>, A::Error> {
        let (mut list, mut total) = (List::default(), 0);
        while let Some(item) = items.next_element()? {
            total += bytes_in_memory(&item);
            list.is_shortened = total > MAX_LIST_BYTES;
            list.items.extend((!list.is_shortened).then_some(item));
        }
        Ok(list)
    }
}

/// Refuses a text with a very long string, because the JSON parser copies a string several times, most often
/// to quote it in an error.
pub fn check_strings(json: &[u8]) -> Result<()> {
    let (mut at, mut opened_at) = (0, None);
    while at < json.len() {
        match (json[at], opened_at) {
            (b'"', None) => opened_at = Some(at),
            (b'"', Some(_)) => opened_at = None,
            (b'\\', Some(_)) => at += 1,
            _ => {}
        }
        let length = opened_at.map_or(0, |start| at - start);
        ensure!(length <= MAX_STRING_BYTES, "it has a string longer than the limit of {} MiB", MAX_STRING_BYTES >> 20);
        at += 1;
    }
    Ok(())
}
