//! Puts the driver's Xid errors in the report.

use super::session::Session;
use crate::doctor::nvml::{PROGRAM_XIDS, Xids, devices, xid_meaning};
use crate::finding::{Finding, Kind, Severity};
use crate::tally::Counter;

/// Starting NVML would slow a short program's own start.
const DELAY: std::time::Duration = std::time::Duration::from_secs(1);
const WAIT_MS: u32 = 60_000;

/// Runs on a thread of its own until the process ends.
pub fn listen(session: &Session) {
    std::thread::sleep(DELAY);
    let Ok(nvml) = nvml_wrapper::Nvml::init() else { return };
    let Some(xids) = Xids::listen(&nvml, devices(&nvml)) else { return };
    loop {
        let (gpu, xid) = match xids.next(WAIT_MS) {
            Ok(event) => event,
            Err(nvml_wrapper::error::NvmlError::Timeout) => continue,
            Err(_) => return,
        };
        // Such a fault kills its context, so with none dead it was another process's.
        if PROGRAM_XIDS.contains(&xid) && !session.contexts.has_dead() {
            continue;
        }
        // A warning, since it may be about another process.
        session.reporter.report(Counter::Warnings, ("xid", gpu, xid), || {
            let (is_hardware, meaning) = xid_meaning(xid);
            let finding =
                Finding::error(Kind::DeviceFault, format!("the driver reported Xid {xid} on GPU {gpu}: {meaning}"));
            let finding = if is_hardware { finding.note("help", "run `cuguard doctor`") } else { finding };
            Finding { severity: Severity::Warning, ..finding }
        });
    }
}
