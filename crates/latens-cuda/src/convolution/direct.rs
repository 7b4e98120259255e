//! The kernel for a convolution that cuDNN refuses. It is slow, and takes any sizes.

use latens_ir::convolution::{Axis, MAX_AXES, Role, Slide};
use latens_ir::layout::numel;

use super::Problem;
use crate::codegen::{Generated, Word};

const CONVOLUTION: &str = include_str!("../kernels/convolution.cu");
const THREADS: usize = 128;

pub fn kernel(Problem { missing, dtype, sizes }: &Problem) -> Generated {
    let count = numel(&sizes.shape(*missing));
    let addresses = (0..3).map(|index| Word::Address { buffer: index, access: index, size: dtype.size() });
    let axes = std::iter::repeat_n(Axis::SINGLE, MAX_AXES - sizes.axes.len()).chain(sizes.axes.iter().copied());
    let of_axes = axes.flat_map(|Axis { len, taps, windows, slide: Slide { stride, padding, dilation, .. } }| {
        [len, taps, windows, stride.into(), padding.into(), dilation.into()]
    });
    let numbers = [count, sizes.batch, sizes.groups, sizes.inputs, sizes.outputs].into_iter().chain(of_axes);
    let result = match missing {
        Role::Input => "INPUT",
        Role::Weight => "WEIGHT",
        Role::Output => "OUTPUT",
    };
    let definitions = format!("#define MAKES_{result}\n#define widen from_{dtype}\n#define narrow to_{dtype}");
    Generated {
        source: format!("{definitions}\n#define THREADS {THREADS}\n{CONVOLUTION}"),
        words: addresses.chain(numbers.map(|number| Word::Constant(number as u64))).collect(),
        blocks: count.div_ceil(THREADS),
        threads: THREADS,
        workspace: 0,
        starts_early: false,
        cluster: 1,
    }
}

#[cfg(test)]
mod tests {
    use latens_ir::DType;
    use latens_ir::convolution::Sizes;

    use super::*;

    #[test]
    #[ignore = "it needs NVRTC"]
    fn every_kind_of_kernel_compiles() {
        let sizes = Sizes { batch: 1, groups: 1, inputs: 1, outputs: 1, axes: [Axis::SINGLE].into_iter().collect() };
        for (missing, dtype) in [(Role::Input, DType::F16), (Role::Weight, DType::BF16), (Role::Output, DType::BF16)] {
            let source = kernel(&Problem { missing, dtype, sizes: sizes.clone() }).source;
            assert!(crate::nvrtc::compile(&source, 90).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
