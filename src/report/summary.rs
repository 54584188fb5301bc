//! What a process or a whole run amounted to.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::finding::counted;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launches {
    pub proved: u64,
    pub checked: u64,
    pub watched: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    #[serde(default)]
    pub errors: u64,
    #[serde(default)]
    pub warnings: u64,
    pub launches: Launches,
}

/// Something that cuguard could not check.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Unchecked {
    /// Demangled; absent if the gap is not one kernel's.
    pub kernel: Option<String>,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub counts: Counts,
    /// Every refused access on the device, also those at a site that was already reported.
    #[serde(default)]
    pub bad_accesses: u64,
    #[serde(default)]
    pub unchecked: Vec<Unchecked>,
    /// By demangled name.
    #[serde(default)]
    pub kernels: std::collections::BTreeMap<String, Launches>,
}

impl Launches {
    pub fn total(&self) -> u64 {
        self.proved.saturating_add(self.checked).saturating_add(self.watched)
    }
}

impl std::ops::AddAssign for Launches {
    fn add_assign(&mut self, other: Self) {
        self.proved = self.proved.saturating_add(other.proved);
        self.checked = self.checked.saturating_add(other.checked);
        self.watched = self.watched.saturating_add(other.watched);
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.errors = self.errors.saturating_add(other.errors);
        self.warnings = self.warnings.saturating_add(other.warnings);
        self.launches += other.launches;
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Launches { proved, checked, watched } = self.launches;
        write!(out, "{}", counted(self.errors, "error", "errors"))?;
        if self.warnings > 0 {
            write!(out, ", {}", counted(self.warnings, "warning", "warnings"))?;
        }
        let launches = counted(self.launches.total(), "launch", "launches");
        write!(out, "; {launches}: {proved} proved, {checked} checked, {watched} watched")
    }
}
