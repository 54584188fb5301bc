//! Takes the calling thread's stack, at tens of nanoseconds a frame once its code has been seen.

use std::cell::RefCell;
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module, Unwinder};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::shim::os::Object;
use crate::shim::stacks::{Addresses, MAX_FRAMES};

#[derive(Default)]
pub(super) struct Loaded {
    /// How many objects the loader had added and removed when this was made.
    changes: (u64, u64),
    pub objects: Vec<Object>,
    unwinder: UnwinderX86_64<&'static [u8]>,
    own: Range<u64>,
}

struct PerThread {
    loaded: Arc<Loaded>,
    cache: CacheX86_64,
    stack: Range<u64>,
}

static LATEST: LazyLock<Mutex<Arc<Loaded>>> = LazyLock::new(Mutex::default);

thread_local! {
    static THREAD: RefCell<Option<PerThread>> = const { RefCell::new(None) };
}

/// Calls `visit` on each loaded object until it returns true.
fn each_object<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) {
    extern "C" fn step<F: FnMut(&libc::dl_phdr_info) -> bool>(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the closure that it was given.
        unsafe { (*visit.cast::<F>())(&*info).into() }
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(step::<F>), (&raw mut visit).cast()) };
}

fn changes() -> (u64, u64) {
    let mut changes = (0, 0);
    each_object(|info| {
        changes = (info.dlpi_adds, info.dlpi_subs);
        true
    });
    changes
}

/// The program or library whose segments hold `address`.
pub fn object_at(address: u64) -> Option<Object> {
    loaded().objects.iter().find(|object| object.addresses.contains(&address)).cloned()
}

pub(super) fn loaded() -> Arc<Loaded> {
    let now = changes();
    // The loader's lock must not be taken while holding another.
    if let Some(latest) = Some(Arc::clone(&LATEST.lock())).filter(|latest| latest.changes == now) {
        return latest;
    }
    let mut loaded = Loaded { changes: now, ..Loaded::default() };
    each_object(|info| {
        loaded.add(info);
        false
    });
    let loaded = Arc::new(loaded);
    *LATEST.lock() = Arc::clone(&loaded);
    loaded
}

impl Loaded {
    fn add(&mut self, info: &libc::dl_phdr_info) -> Option<()> {
        // SAFETY: the loader's description has this many headers, and a C string for a name.
        let (headers, name) = unsafe {
            (std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()), CStr::from_ptr(info.dlpi_name))
        };
        let bias = info.dlpi_addr;
        let segments = |kind| {
            headers
                .iter()
                .filter(move |header| header.p_type == kind)
                .map(|header| header.p_vaddr..header.p_vaddr + header.p_memsz)
        };
        let whole = segments(libc::PT_LOAD).reduce(|all, each| all.start.min(each.start)..all.end.max(each.end))?;
        let addresses = whole.start.wrapping_add(bias)..whole.end.wrapping_add(bias);
        let path = if name.is_empty() { "/proc/self/exe".into() } else { name.to_string_lossy().into() };
        self.objects.push(Object { path, addresses: addresses.clone(), bias });
        if addresses.contains(&(changes as *const () as u64)) {
            self.own = addresses.clone();
        }
        // SAFETY: the ranges lie in a loaded segment, and a list is not used once any object has been unloaded.
        let bytes = |range: &Range<u64>| unsafe {
            std::slice::from_raw_parts(range.start.wrapping_add(bias) as *const u8, (range.end - range.start) as usize)
        };
        let index = segments(libc::PT_GNU_EH_FRAME).next()?;
        let bases = gimli::BaseAddresses::default().set_eh_frame_hdr(index.start);
        let start = gimli::EhFrameHdr::new(bytes(&index), gimli::LittleEndian)
            .parse(&bases, 8)
            .ok()?
            .eh_frame_ptr()
            .direct()
            .ok()?;
        let frames = start..segments(libc::PT_LOAD).find(|segment| segment.contains(&start))?.end;
        let sections = ExplicitModuleSectionInfo {
            eh_frame_hdr: Some(bytes(&index)),
            eh_frame: Some(bytes(&frames)),
            eh_frame_hdr_svma: Some(index),
            eh_frame_svma: Some(frames),
            ..ExplicitModuleSectionInfo::default()
        };
        self.unwinder.add_module(Module::new(String::new(), addresses, bias, sections));
        Some(())
    }
}

impl PerThread {
    fn new() -> Self {
        let (mut start, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are only read once `pthread_getattr_np` has filled them in.
        unsafe {
            let mut attributes = std::mem::zeroed();
            if libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0 {
                libc::pthread_attr_getstack(&raw const attributes, &raw mut start, &raw mut size);
                libc::pthread_attr_destroy(&raw mut attributes);
            }
        }
        Self { loaded: loaded(), cache: CacheX86_64::new(), stack: start as u64..start as u64 + size as u64 }
    }

    fn walk(&mut self, [ip, sp, bp]: [u64; 3], trail: &mut Trail) -> Addresses {
        if self.loaded.changes != changes() {
            self.loaded = loaded();
        }
        // On a coroutine's own stack nothing is known to be readable.
        let readable = if self.stack.contains(&sp) { sp..self.stack.end - 7 } else { 0..0 };
        let mut read = |address: u64| {
            // SAFETY: the address lies in the used part of this thread's stack.
            readable.contains(&address).then(|| unsafe { (address as *const u64).read_unaligned() }).ok_or(())
        };
        let (mut at, mut registers) = (FrameAddress::from_instruction_pointer(ip), UnwindRegsX86_64::new(ip, sp, bp));
        let callers = std::iter::from_fn(|| {
            let address = self.loaded.unwinder.unwind_frame(at, &mut registers, &mut self.cache, &mut read).ok()??;
            at = FrameAddress::from_return_address(address)?;
            trail
                .slots
                .extend(Some((registers.sp().wrapping_sub(8), address)).filter(|slot| readable.contains(&slot.0)));
            Some(address)
        });
        let mut addresses = Addresses::default();
        let foreign = callers.take(4 * MAX_FRAMES).skip_while(|address| self.loaded.own.contains(address));
        addresses.iter_mut().zip(foreign).for_each(|(slot, address)| *slot = address);
        addresses
    }
}

/// Where on the stack a walk found each return address. While they are all still there, a new walk would find the same.
#[derive(Default)]
pub struct Trail {
    top: u64,
    slots: SmallVec<[(u64, u64); 12]>,
}

impl Trail {
    /// Only for the thread that walked it last.
    #[inline(never)]
    pub fn walk_if_changed(&mut self) -> Option<Addresses> {
        let (ip, sp, bp): (u64, u64, u64);
        // SAFETY: only reads three registers.
        unsafe {
            std::arch::asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") ip, out("rcx") sp, out("rdx") bp, options(nomem, nostack))
        };
        // SAFETY: each slot lay in the used part of this thread's stack when that had the same top.
        let is_there = |&(slot, address): &(u64, u64)| unsafe { (slot as *const u64).read_volatile() } == address;
        if std::mem::replace(&mut self.top, sp) == sp && self.slots.iter().all(is_there) {
            return None;
        }
        self.slots.clear();
        let remembered = THREAD.try_with(|thread| {
            Some(thread.try_borrow_mut().ok()?.get_or_insert_with(PerThread::new).walk([ip, sp, bp], self))
        });
        // Static destructors run after the thread's own storage is gone.
        Some(remembered.ok().flatten().unwrap_or_else(|| PerThread::new().walk([ip, sp, bp], self)))
    }
}
