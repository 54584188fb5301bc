//! What the driver's management library knows about a GPU's health. Nothing here changes a setting.

use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet};

use super::{Gpu, Verdict};

/// The driver's own reports of trouble, which it numbers.
pub struct Xids<'n>(EventSet<'n>);

pub const PROGRAM_XIDS: [u64; 4] = [13, 31, 43, 45];

/// Whether the Xid is a fault of the hardware, and what it says.
pub fn xid_meaning(xid: u64) -> (bool, &'static str) {
    match xid {
        _ if PROGRAM_XIDS.contains(&xid) => (false, "a program's fault, not the card's"),
        48 | 63 | 64 | 74 | 79 | 92 | 94 | 95 | 119 | 120 => (true, "a fault of the hardware"),
        _ => (false, "either a program's fault or the card's"),
    }
}

impl<'n> Xids<'n> {
    #[cfg(unix)]
    pub fn listen(nvml: &'n Nvml, devices: impl IntoIterator<Item = Device<'n>>) -> Option<Self> {
        use nvml_wrapper::bitmasks::event::EventTypes;
        let register = |set, device: Device<'n>| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok();
        devices.into_iter().try_fold(nvml.create_event_set().ok()?, register).map(Self)
    }

    /// NVML only delivers them on Linux.
    #[cfg(windows)]
    pub fn listen(_: &'n Nvml, _: impl IntoIterator<Item = Device<'n>>) -> Option<Self> {
        None
    }

    /// The next one, with its GPU's index.
    pub fn next(&self, wait_ms: u32) -> Result<(u32, u64), NvmlError> {
        let event = self.0.wait(wait_ms)?;
        Ok((event.device.index()?, if let Some(XidError::Value(xid)) = event.event_data { xid } else { 0 }))
    }
}

pub fn devices(nvml: &Nvml) -> impl Iterator<Item = Device<'_>> {
    (0..nvml.device_count().unwrap_or(0)).filter_map(|index| nvml.device_by_index(index).ok())
}

/// Adds what NVML knows to the evidence. `xids` are those seen while the GPUs were tested.
pub fn complete(gpu: &mut Gpu, nvml: Result<&Nvml, &NvmlError>, xids: Option<&[(u32, u64)]>) {
    let device = nvml.ok().map(|nvml| (nvml, nvml.device_by_pci_bus_id(&*gpu.pci_bus)));
    let (nvml, device) = match (device, nvml) {
        (Some((nvml, Ok(device))), _) => (nvml, device),
        (Some((_, Err(error @ NvmlError::GpuLost))), _) => {
            return gpu.note("NVML", Verdict::Hardware, error.to_string());
        }
        (_, Err(error @ NvmlError::LibRmVersionMismatch)) => {
            return gpu.note("NVML", Verdict::Installation, error.to_string());
        }
        _ => {
            gpu.judge_bandwidth(None);
            return gpu.note("NVML", Verdict::Healthy, "not available, so ECC, Xids and the link are not checked");
        }
    };
    gpu.judge_bandwidth(device.max_pcie_link_gen().ok().zip(device.max_pcie_link_width().ok()));
    if let Ok(version) = nvml.sys_driver_version() {
        gpu.note("kernel driver", Verdict::Healthy, version);
    }
    match device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile) {
        Ok(count) => gpu.note_hardware("ECC", count > 0, format!("{count} uncorrected errors since the driver loaded")),
        Err(_) => gpu.note("ECC", Verdict::Healthy, "off or not supported"),
    }
    let own =
        xids.map(|xids| Vec::from_iter(xids.iter().filter(|(index, _)| device.index().is_ok_and(|own| own == *index))));
    match own.as_deref() {
        None => gpu.note("Xid", Verdict::Healthy, "cannot be read here"),
        Some([]) => gpu.note("Xid", Verdict::Healthy, "none during these tests; earlier ones are in the kernel's log"),
        Some(own) => own.iter().for_each(|&&(_, xid)| {
            gpu.note_hardware("Xid", xid_meaning(xid).0, format!("{xid}: {}", xid_meaning(xid).1))
        }),
    }
}
