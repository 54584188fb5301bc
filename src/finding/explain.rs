//! The usual causes of each kind of finding, and their fixes.

use super::Kind;

impl Kind {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::OutOfBounds => {
                "A kernel reached outside the buffer or array that its pointer came from.\n\
                - The grid is rounded up to whole blocks: guard the access with `if (i < n)`.\n\
                - The allocation counted elements, not bytes: multiply by sizeof.\n\
                - A halo or neighbour index is off by one at the edge: clamp or skip it.\n\
                - An offset overflowed 32 bits: compute it in size_t.\n\
                - Dynamic shared memory is missing: pass its size as the launch's third parameter."
            }
            Self::UseAfterFree => {
                "A kernel or copy used a buffer after it was freed.\n\
                - A copy of the pointer outlived a resize, a destructor or a temporary tensor: keep the owner alive.\n\
                - A graph recorded the address: update or capture it again after reallocating.\n\
                - cudaFreeAsync ran on another stream than the kernel: order the two with an event."
            }
            Self::DoubleFree => {
                "A buffer was freed twice.\n\
                - An object that owns it was copied: delete its copy constructor, or share ownership.\n\
                - It is freed by hand and again by a destructor: set the pointer to null after freeing."
            }
            Self::InvalidFree => {
                "A pointer was freed that no matching allocation returned.\n\
                - It was advanced: free the original pointer.\n\
                - It came from malloc, new or cudaMallocHost: use free, delete or cudaFreeHost."
            }
            Self::NullPointer => {
                "A kernel or copy used a null pointer.\n\
                - An allocation failed unnoticed; the report names it. Check each result.\n\
                - malloc in a kernel ran out of heap: raise cudaLimitMallocHeapSize, and check the result.\n\
                - The pointer was passed to the allocating function by value, so it was never set."
            }
            Self::HostPointer => {
                "A kernel used ordinary host memory, which this GPU cannot reach.\n\
                - The host's array was passed instead of its device copy.\n\
                - A struct was copied to the device, but its pointer members were not.\n\
                - A __device__ variable was named in host code: use cudaGetSymbolAddress."
            }
            Self::WildPointer => {
                "A kernel used an address that is in no buffer.\n\
                - The pointer went through int, unsigned or float: use uintptr_t.\n\
                - It was never initialised, or belongs to a context that was reset.\n\
                - The launch's arguments do not match the kernel's parameters."
            }
            Self::Misaligned => {
                "An access was not aligned to its own size.\n\
                - A pointer to a slice was cast to a vector type such as float4: handle the first elements singly.\n\
                - A byte buffer or dynamic shared memory was carved up: put the widest types first, or round offsets up."
            }
            Self::InvalidLaunch => {
                "The driver refused a launch, so the kernel never ran.\n\
                - The grid is empty: skip the launch when there is no work.\n\
                - The block is too large for the device, the kernel's registers or its launch bounds: use smaller blocks.\n\
                - Shared memory above 48 KiB needs cudaFuncAttributeMaxDynamicSharedMemorySize."
            }
            Self::InvalidCopy => {
                "A copy or fill did not fit its buffer, or the driver refused it. It was not performed.\n\
                - The size uses the wrong element type, or ignores an offset added to the pointer.\n\
                - The direction, or source and destination, are swapped.\n\
                - A 2D copy confuses the width with the pitch."
            }
            Self::FailedCall => {
                "A driver call failed. That is fine if the program handles it.\n\
                - If it does not, what follows may only be a consequence: fix the first failure first.\n\
                - If the very first call fails, run `cuguard doctor`."
            }
            Self::DeviceFault => {
                "The context died while a launch that cuguard could not check in full was running.\n\
                - A device assertion or trap fired: its own message says which.\n\
                - The kernel has no PTX: rebuild it with -lineinfo to get the thread and the line, or try --guard-pages.\n\
                - A library was given wrong sizes or pointers: compare them with the arguments in the report.\n\
                Only a new process recovers."
            }
            Self::Timeout => {
                "A kernel ran for longer than a watchdog allows. No memory bug is needed for this.\n\
                - A GPU that drives a display is reset after a few seconds: split the work, or use another GPU.\n\
                - <<<1, 1>>> and debug builds are many times slower than the same work spread out and optimised.\n\
                - A loop never ends, or a barrier is not reached by every thread."
            }
            Self::Leak => {
                "A buffer was still allocated when its context or the process ended.\n\
                - Free it, or give it an owner that does.\n\
                - A pool that lives as long as the process is harmless: hide it with --suppress kind=leak,file=NAME."
            }
        }
    }
}
