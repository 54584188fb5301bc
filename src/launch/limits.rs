//! The rules that a launch must keep, each with the way out.

use super::Shape;

const WARP: u64 = 32;
/// A warp's registers are allocated in steps of this many for each thread.
const REGISTER_STEP: u64 = 8;
/// The register file is split among a multiprocessor's four schedulers.
const SCHEDULERS: u64 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct DeviceLimits {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub threads_per_block: u32,
    pub registers_per_block: u32,
    pub shared: u32,
    pub shared_with_opt_in: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct KernelLimits {
    /// What its registers and launch bounds allow.
    pub threads_per_block: u32,
    pub registers: u32,
    pub static_shared: u32,
    pub max_dynamic_shared: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub problem: String,
    pub help: String,
}

fn violation(problem: String, help: impl Into<String>) -> Result<(), Violation> {
    Err(Violation { problem, help: help.into() })
}

/// The most registers with which as many warps fit on a multiprocessor as with `count`.
pub fn registers_at_no_cost(count: u32) -> u32 {
    // Each of its four schedulers has 512 for every lane, hands them out in eights, and runs at most 16 warps.
    let warps = (512 / count.next_multiple_of(8).max(32)).max(2);
    (512 / warps / 8 * 8).min(255)
}

impl DeviceLimits {
    /// The most registers that each thread of such a block can have.
    pub fn registers_for(&self, threads: u64) -> u32 {
        let warps = threads.div_ceil(WARP).next_multiple_of(SCHEDULERS).max(1);
        (u64::from(self.registers_per_block) / (warps * WARP) / REGISTER_STEP * REGISTER_STEP) as u32
    }

    pub fn check(&self, kernel: &KernelLimits, shape: &Shape) -> Result<(), Violation> {
        for (what, sizes, limits) in [("grid", shape.grid, self.grid), ("block", shape.block, self.block)] {
            for ((axis, size), limit) in ["x", "y", "z"].into_iter().zip(sizes).zip(limits) {
                let help = match (size, what, axis) {
                    (0, ..) => {
                        return violation(
                            format!("{what}.{axis} is 0, and must be at least 1"),
                            "skip the launch when there is no work",
                        );
                    }
                    _ if size <= limit => continue,
                    (_, "grid", "y" | "z") if self.grid[0] > limit => {
                        "put the long dimension in grid.x, or loop over it in the kernel"
                    }
                    (_, "grid", _) => {
                        "launch fewer blocks and let each loop over the rest; check that the size did not go negative"
                    }
                    _ => "use smaller blocks and more of them; check that grid and block are not swapped",
                };
                return violation(format!("{what}.{axis} is {size}, and the device allows {limit}"), help);
            }
        }
        self.check_threads(kernel, shape)?;
        self.check_shared(kernel, shape.dynamic_shared)
    }

    fn check_threads(&self, kernel: &KernelLimits, shape: &Shape) -> Result<(), Violation> {
        let (threads, [x, y, z], most) = (shape.threads_per_block(), shape.block, kernel.threads_per_block);
        if threads > self.threads_per_block.into() {
            let problem = format!(
                "a block of {x} x {y} x {z} has {threads} threads, and the device allows {}",
                self.threads_per_block
            );
            violation(problem, "use smaller blocks and more of them")
        } else if threads <= most.into() {
            Ok(())
        } else if kernel.registers > self.registers_for(threads) {
            let (each, limit) = (kernel.registers, self.registers_per_block);
            let needed = u64::from(each).next_multiple_of(REGISTER_STEP) * threads.next_multiple_of(WARP * SCHEDULERS);
            let problem = format!(
                "{threads} threads of {each} registers each take {needed} registers, and a block may have {limit}"
            );
            violation(
                problem,
                format!(
                    "use at most {most} threads a block, or declare __launch_bounds__({threads}) so that the compiler uses fewer registers"
                ),
            )
        } else {
            let problem = format!("a block has {threads} threads, and the kernel's __launch_bounds__ allow {most}");
            violation(problem, format!("use at most {most} threads a block, or raise the bound"))
        }
    }

    fn check_shared(&self, kernel: &KernelLimits, dynamic: u32) -> Result<(), Violation> {
        if dynamic <= kernel.max_dynamic_shared {
            return Ok(());
        }
        let (fixed, ceiling) = (u64::from(kernel.static_shared), u64::from(self.shared_with_opt_in.max(self.shared)));
        let (total, allowed) = (fixed + u64::from(dynamic), fixed + u64::from(kernel.max_dynamic_shared));
        let needs = format!("{fixed} bytes of static and {dynamic} of dynamic shared memory make {total}");
        if total > ceiling {
            let help = format!(
                "ask for at most {} bytes of dynamic shared memory, for example with smaller tiles",
                ceiling.saturating_sub(fixed)
            );
            return violation(format!("{needs}, and the device allows {ceiling}"), help);
        }
        let help = format!(
            "opt in first: cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, {dynamic})"
        );
        violation(format!("{needs}, and the kernel may use {allowed}"), help)
    }
}

impl Violation {
    pub fn of_cluster(shape: &Shape, cluster: [u32; 3]) -> Self {
        let ([x, y, z], [gx, gy, gz]) = (cluster, shape.grid);
        if shape.grid.into_iter().zip(cluster).any(|(grid, cluster)| !grid.is_multiple_of(cluster)) {
            let problem = format!("a grid of {gx} x {gy} x {gz} is not a whole number of {x} x {y} x {z} clusters");
            return Self { problem, help: "round each grid dimension up to a multiple of the cluster's".into() };
        }
        let problem = format!("the device or the kernel does not allow clusters of {x} x {y} x {z} blocks");
        Self {
            problem,
            help: "use at most 8 blocks a cluster, in the shape of the kernel's __cluster_dims__ if it has any".into(),
        }
    }

    pub fn of_cooperative_grid(shape: &Shape, resident: u64) -> Self {
        let problem =
            format!("a cooperative grid has {} blocks, and the device can hold {resident} at once", shape.blocks());
        Self {
            problem,
            help: "size the grid with cudaOccupancyMaxActiveBlocksPerMultiprocessor, and loop in the kernel".into(),
        }
    }

    pub fn unexplained(error: &str) -> Self {
        let help = "check the block against the kernel's required size, the launch's attributes, and its arguments";
        Self { problem: format!("the driver refused the launch with {error}"), help: help.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOPPER: DeviceLimits = DeviceLimits {
        grid: [0x7fff_ffff, 65535, 65535],
        block: [1024, 1024, 64],
        threads_per_block: 1024,
        registers_per_block: 65536,
        shared: 49152,
        shared_with_opt_in: 232_448,
    };
    const SMALL: KernelLimits =
        KernelLimits { threads_per_block: 1024, registers: 16, static_shared: 40960, max_dynamic_shared: 8192 };

    fn problem(kernel: KernelLimits, grid: [u32; 3], block: [u32; 3], dynamic_shared: u32) -> Option<String> {
        HOPPER.check(&kernel, &Shape { grid, block, dynamic_shared }).err().map(|violation| violation.problem)
    }

    #[test]
    fn each_limit_allows_its_last_value_and_refuses_the_next() {
        assert_eq!(problem(SMALL, [0x7fff_ffff, 65535, 65535], [16, 1, 64], 8192), None);
        let refused = |grid, block, shared| problem(SMALL, grid, block, shared).unwrap();
        assert_eq!(refused([1, 65536, 1], [1; 3], 0), "grid.y is 65536, and the device allows 65535");
        assert_eq!(refused([1; 3], [1, 1, 65], 0), "block.z is 65, and the device allows 64");
        assert_eq!(refused([0, 1, 1], [1; 3], 0), "grid.x is 0, and must be at least 1");
        assert_eq!(
            refused([1; 3], [25, 41, 1], 0),
            "a block of 25 x 41 x 1 has 1025 threads, and the device allows 1024"
        );
        assert!(refused([1; 3], [1; 3], 8193).ends_with("make 49153, and the kernel may use 49152"));
        assert!(refused([1; 3], [1; 3], 200_000).ends_with("make 240960, and the device allows 232448"));
    }

    #[test]
    fn registers_are_told_from_launch_bounds() {
        let hungry = KernelLimits { threads_per_block: 512, registers: 110, ..SMALL };
        assert!(problem(hungry, [1; 3], [1024, 1, 1], 0).unwrap().contains("110 registers each take 114688"));
        let bounded = KernelLimits { threads_per_block: 128, ..SMALL };
        assert!(problem(bounded, [1; 3], [129, 1, 1], 0).unwrap().contains("__launch_bounds__ allow 128"));
    }
}
