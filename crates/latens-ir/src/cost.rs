//! The one cost model: what work costs, and what a device makes of that.

use std::iter::Sum;
use std::ops::{Add, AddAssign};

/// A span of time, in nanoseconds.
pub type Nanos = f64;

/// Some work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    /// Moved to or from the device's memory.
    pub bytes: f64,
    /// Arithmetic, counted in `F32` additions.
    pub flops: f64,
}

impl Add for Cost {
    type Output = Cost;

    fn add(self, other: Cost) -> Cost {
        Cost { bytes: self.bytes + other.bytes, flops: self.flops + other.flops }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Cost) {
        *self = *self + other;
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Cost>>(costs: I) -> Cost {
        costs.fold(Cost::default(), Add::add)
    }
}

/// What planning and scheduling know of a device. The rates are nominal and never measured, so that a program
/// always gets the same plans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Properties {
    /// The bytes that it has in all.
    pub capacity: usize,
    /// How many launches can run at once.
    pub streams: usize,
    /// Whether it works without taking a core from the threads that record and plan.
    pub runs_beside_host: bool,
    /// The speed of its memory.
    pub bytes_per_ns: f64,
    /// The speed of its arithmetic.
    pub flops_per_ns: f64,
    /// How many times faster it multiplies matrices of 16-bit floats than those of `F32`.
    pub half_product_speedup: f64,
    /// What one more launch costs, however little it does.
    pub launch: Nanos,
    /// The longest row that a kernel can keep on the chip, if it has enough rows to fill the device.
    pub max_kept_row: usize,
}

impl Properties {
    /// How long the work takes, not counting its launch.
    #[inline]
    pub fn time(&self, cost: Cost) -> Nanos {
        f64::max(cost.bytes / self.bytes_per_ns, cost.flops / self.flops_per_ns)
    }

    /// How long it takes to move this many bytes.
    #[inline]
    pub fn time_to_move(&self, bytes: usize) -> Nanos {
        bytes as f64 / self.bytes_per_ns
    }
}
