//! A launch's shape, the limits that it must keep, and the tier that it gets.

mod dense;
mod limits;
mod planner;
mod runs;

use std::fmt;

pub use dense::is_dense;
pub use limits::{DeviceLimits, KernelLimits, Violation, registers_at_no_cost};
pub use planner::{Arguments, BufferView, Plan, Planner};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: u32,
}

fn product(sizes: [u32; 3]) -> u64 {
    sizes.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

impl Shape {
    pub fn blocks(&self) -> u64 {
        product(self.grid)
    }

    pub fn threads_per_block(&self) -> u64 {
        product(self.block)
    }
}

/// As the launch would be written in CUDA C++.
impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [grid, block] = [self.grid, self.block].map(|sizes| match sizes {
            [x, 1, 1] => x.to_string(),
            [x, y, z] => format!("({x},{y},{z})"),
        });
        match self.dynamic_shared {
            0 => write!(out, "<<<{grid}, {block}>>>"),
            shared => write!(out, "<<<{grid}, {block}, {shared}>>>"),
        }
    }
}
