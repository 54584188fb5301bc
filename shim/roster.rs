//! Each kernel's name and launch counts. They outlast its module, so a launch can note them with no reference count.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::report::Launches;
use crate::source::demangle;
use crate::tally::{Counter, TIERS};

/// Further kernels are counted together, which bounds the log.
const MAX_COUNTED: usize = 1000;
/// Further names are not kept, which bounds memory.
const MAX_NAMES: usize = 1 << 17;

/// Launches in each of [`TIERS`].
type TierCounts = [AtomicU64; TIERS.len()];

/// Kernels of one name have the same.
#[derive(Clone, Copy)]
pub struct Listing {
    /// Mangled.
    pub name: &'static str,
    counts: &'static TierCounts,
}

pub struct Roster {
    /// With the position of each one's counts.
    names: Mutex<BTreeMap<&'static str, usize>>,
    /// Side by side, so that they take few cache lines. The last is for all further kernels.
    counts: &'static [TierCounts],
}

impl Default for Roster {
    fn default() -> Self {
        let counts = Vec::from_iter((0..=MAX_COUNTED).map(|_| TierCounts::default()));
        Self { names: Mutex::default(), counts: counts.leak() }
    }
}

impl Listing {
    pub fn count(&self, tier: Counter, more: u64) {
        self.counts[tier as usize - TIERS[0] as usize].fetch_add(more, Relaxed);
    }
}

impl Roster {
    pub fn list(&self, name: &str) -> Listing {
        let mut names = self.names.lock();
        let (name, position) = match names.get_key_value(name) {
            Some((&name, &position)) => (name, position),
            None if names.len() == MAX_NAMES => ("one of too many kernels", MAX_COUNTED),
            None => {
                let (name, position) = (&*name.to_owned().leak(), names.len().min(MAX_COUNTED));
                names.insert(name, position);
                (name, position)
            }
        };
        Listing { name, counts: &self.counts[position] }
    }

    /// By demangled name.
    pub fn launches(&self) -> BTreeMap<String, Launches> {
        let names = self.names.lock();
        let counted = names.iter().filter(|(_, position)| **position < MAX_COUNTED);
        let others = (names.len() > MAX_COUNTED).then(|| ("other kernels".into(), MAX_COUNTED));
        let mut all = BTreeMap::<_, Launches>::new();
        for (label, position) in counted.map(|(name, &position)| (demangle(name), position)).chain(others) {
            let [proved, checked, watched] = self.counts[position].each_ref().map(|count| count.load(Relaxed));
            *all.entry(label).or_default() += Launches { proved, checked, watched };
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_launch_is_counted_once_however_many_kernels_there_are() {
        let roster = Roster::default();
        for index in (0..MAX_NAMES + 5).chain([7, MAX_COUNTED]) {
            let (name, is_kept) = (format!("k{index}"), index < MAX_NAMES);
            let listing = roster.list(&name);
            assert_eq!(listing.name == name, is_kept);
            listing.count(Counter::Checked, 1);
        }
        let launches = roster.launches();
        assert_eq!(launches.len(), MAX_COUNTED + 1);
        let expected = [1, 2, (MAX_NAMES + 6 - MAX_COUNTED) as u64];
        assert_eq!(["k0", "k7", "other kernels"].map(|name| launches[name].checked), expected);
    }
}
