//! A queue that finds its oldest entry with a given key, in a number of steps that does not depend on its length.
//!
//! New entries join a plain list, and a search that matches the front of that list does nothing more. Entries that a
//! search has to pass over move to an index, so each is passed over only once.
//!
//! The index is a digital search tree: at depth `n` it branches on bit `n` of the key. No choice of keys can make it
//! deeper than a key has bits, so it needs neither balancing nor a secret hash. Its links are in the entries, so it
//! allocates nothing. It has the oldest entry of each key, and the later ones are in a circular list with that one.

/// The link to no entry.
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Default, PartialEq)]
enum Location {
    #[default]
    Nowhere,
    List,
    Index,
}

/// An entry's key and links. The caller keeps a slice of these, and knows an entry by its position there. Several
/// queues may share one slice, as long as no entry is in two of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    key: u64,
    previous: u32,
    next: u32,
    children: [u32; 2],
    location: Location,
}

impl Entry {
    #[inline]
    pub fn is_queued(&self) -> bool {
        self.location != Location::Nowhere
    }
}

/// A link of the tree, given as an entry and one of its two sides, or as `None` for the link to the root.
type Branch = Option<(u32, usize)>;

pub(super) struct MatchQueue {
    /// The oldest entry of the list. Everything in the index is older still.
    front: u32,
    root: u32,
}

impl MatchQueue {
    pub const EMPTY: Self = Self { front: NONE, root: NONE };

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.front == NONE && self.root == NONE
    }

    /// Adds entry `id`, which must not be in any queue.
    #[inline]
    pub fn push(&mut self, entries: &mut [Entry], id: usize, key: u64) {
        let link = id as u32;
        entries[id] = Entry { key, previous: link, next: link, children: [NONE; 2], location: Location::List };
        match self.front {
            NONE => self.front = link,
            front => append(entries, front, link),
        }
    }

    /// The oldest entry that has `key`.
    #[inline]
    pub fn find(&mut self, entries: &mut [Entry], key: u64) -> Option<usize> {
        count_step();
        match (self.root, self.front) {
            (NONE, NONE) => None,
            (NONE, front) if entries[front as usize].key == key => Some(front as usize),
            _ => self.search(entries, key),
        }
    }

    /// Removes the oldest entry that has `key`, and returns it.
    #[inline]
    pub fn take(&mut self, entries: &mut [Entry], key: u64) -> Option<usize> {
        self.find(entries, key).inspect(|&id| self.remove(entries, id))
    }

    /// Removes entry `id`, which must be in this queue.
    #[inline]
    pub fn remove(&mut self, entries: &mut [Entry], id: usize) {
        count_step();
        let (location, next) = (std::mem::take(&mut entries[id].location), unlink(entries, id as u32));
        if location == Location::Index {
            self.remove_from_index(entries, id as u32, next);
        } else if self.front == id as u32 {
            self.front = next;
        }
    }

    #[inline(never)]
    fn search(&mut self, entries: &mut [Entry], key: u64) -> Option<usize> {
        let (_, indexed) = self.descend(entries, key);
        if indexed != NONE {
            return Some(indexed as usize);
        }
        while self.front != NONE && entries[self.front as usize].key != key {
            self.index_front(entries);
        }
        (self.front != NONE).then_some(self.front as usize)
    }

    /// Moves the oldest entry of the list to the index.
    fn index_front(&mut self, entries: &mut [Entry]) {
        count_step();
        let id = self.front;
        self.front = unlink(entries, id);
        let entry = &mut entries[id as usize];
        (entry.previous, entry.next, entry.location) = (id, id, Location::Index);
        match self.descend(entries, entries[id as usize].key) {
            (branch, NONE) => self.set(entries, branch, id),
            (_, oldest) => append(entries, oldest, id),
        }
    }

    /// The branch at which the tree has `key` or would put it, and the entry that is there.
    fn descend(&self, entries: &[Entry], key: u64) -> (Branch, u32) {
        // Multiplying by an odd number keeps keys distinct, and spreads those that differ in only a few bits.
        let (mut path, mut branch, mut id) = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15), None, self.root);
        while id != NONE && entries[id as usize].key != key {
            count_step();
            let side = (path >> 63) as usize;
            (path, branch, id) = (path << 1, Some((id, side)), entries[id as usize].children[side]);
        }
        (branch, id)
    }

    fn set(&mut self, entries: &mut [Entry], branch: Branch, id: u32) {
        *branch.map_or(&mut self.root, |(parent, side)| &mut entries[parent as usize].children[side]) = id;
    }

    /// If the tree has entry `id`, gives its place to `next`, the entry that followed it with the same key, or else to
    /// a leaf below it.
    #[inline(never)]
    fn remove_from_index(&mut self, entries: &mut [Entry], id: u32, next: u32) {
        let (branch, oldest) = self.descend(entries, entries[id as usize].key);
        if oldest != id {
            return;
        }
        let replacement = if next == NONE { detach_leaf(entries, id) } else { next };
        if replacement != NONE {
            entries[replacement as usize].children = entries[id as usize].children;
        }
        self.set(entries, branch, replacement);
    }
}

/// Adds `id` to the end of the circular list that starts at `first`.
#[inline]
fn append(entries: &mut [Entry], first: u32, id: u32) {
    let last = std::mem::replace(&mut entries[first as usize].previous, id);
    entries[last as usize].next = id;
    (entries[id as usize].previous, entries[id as usize].next) = (last, first);
}

/// Takes `id` out of its circular list, and returns the entry that followed it, if there was another.
#[inline]
fn unlink(entries: &mut [Entry], id: u32) -> u32 {
    let Entry { previous, next, .. } = entries[id as usize];
    if next == id {
        return NONE;
    }
    (entries[previous as usize].next, entries[next as usize].previous) = (next, previous);
    next
}

/// Takes a leaf out of the tree below `top`, if there is one, and returns it.
fn detach_leaf(entries: &mut [Entry], top: u32) -> u32 {
    let (mut branch, mut id) = (None, top);
    while let Some(side) = entries[id as usize].children.iter().position(|&child| child != NONE) {
        count_step();
        (branch, id) = (Some((id, side)), entries[id as usize].children[side]);
    }
    branch.map_or(NONE, |(parent, side)| std::mem::replace(&mut entries[parent as usize].children[side], NONE))
}

#[cfg(test)]
thread_local! {
    /// The steps that this thread has taken in matching.
    pub(super) static STEPS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

/// Lets tests count the work of matching. It does nothing in other builds.
#[inline(always)]
pub(super) fn count_step() {
    #[cfg(test)]
    STEPS.set(STEPS.get() + 1);
}
