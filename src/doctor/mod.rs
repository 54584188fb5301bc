//! `cuguard doctor`'s evidence about each GPU, and the verdict that follows from it.

pub mod nvml;

use serde::Serialize;

pub use crate::shim::examine::{Absent, examine};

/// In the order in which they outweigh each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Healthy,
    Installation,
    Hardware,
}

#[derive(Clone, Debug, Serialize)]
pub struct Evidence {
    pub check: &'static str,
    pub result: String,
    pub points_to: Verdict,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Gpu {
    pub index: i32,
    pub name: String,
    pub pci_bus: String,
    pub evidence: Vec<Evidence>,
    /// From pinned host memory, in bytes a second.
    pub copy_rate: Option<f64>,
}

/// Of the link's rate. Healthy cards reach three quarters; a busy host or a virtual machine may halve that.
const LEAST_SHARE: f64 = 0.2;

impl std::fmt::Display for Verdict {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(out)
    }
}

impl Verdict {
    /// What a driver error in a simple, correct program points to.
    pub fn of_error(code: i32) -> Self {
        // Uncorrectable ECC and NVLink errors, faults and timeouts of kernels known to be right, and a lost GPU.
        if matches!(code, 214 | 220 | 226 | 700 | 702 | 714..=719 | 999) { Self::Hardware } else { Self::Installation }
    }
}

impl Gpu {
    pub fn note(&mut self, check: &'static str, points_to: Verdict, result: impl Into<String>) {
        self.evidence.push(Evidence { check, result: result.into(), points_to });
    }

    /// Notes a check that, if it `failed`, points to the hardware.
    pub fn note_hardware(&mut self, check: &'static str, failed: bool, result: impl Into<String>) {
        self.note(check, if failed { Verdict::Hardware } else { Verdict::Healthy }, result);
    }

    pub fn verdict(&self) -> Verdict {
        self.evidence.iter().map(|evidence| evidence.points_to).max().unwrap_or(Verdict::Healthy)
    }

    /// `link` is the PCIe generation and width that the card and its slot could reach.
    pub fn judge_bandwidth(&mut self, link: Option<(u32, u32)>) {
        let Some(rate) = self.copy_rate else { return };
        let possible =
            link.map(|(generation, lanes)| 0.25e9 * f64::from(lanes) * f64::from(1 << (generation.clamp(1, 8) - 1)));
        let against = link.zip(possible).map(|((generation, lanes), possible)| {
            format!(", of about {:.0} for PCIe {generation} x{lanes}", possible / 1e9)
        });
        let is_slow = possible.is_some_and(|possible| rate < LEAST_SHARE * possible);
        self.note_hardware("copy bandwidth", is_slow, format!("{:.1} GB/s{}", rate / 1e9, against.unwrap_or_default()));
    }
}

/// What `check_pattern` in kernels/doctor.ptx must sum over this many words.
pub fn known_answer(words: u32, seed: u32) -> u32 {
    (0..words)
        .map(|index| ((index.wrapping_mul(0x9E37_79B1) ^ seed) as f32).sqrt().to_bits())
        .fold(0, u32::wrapping_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidth_is_judged_against_the_link() {
        let verdict = |rate, link| {
            let mut gpu = Gpu { copy_rate: Some(rate), ..Gpu::default() };
            gpu.judge_bandwidth(link);
            gpu.verdict()
        };
        assert_eq!(verdict(3e9, Some((2, 16))), Verdict::Healthy);
        assert_eq!(verdict(3e9, Some((4, 16))), Verdict::Hardware);
        assert_eq!(verdict(1e6, None), Verdict::Healthy);
    }
}
