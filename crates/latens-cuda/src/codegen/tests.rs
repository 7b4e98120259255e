//! Kernels that share a launch.

use latens_ir::cost::Properties;
use latens_ir::task::Task;
use latens_ir::{DType, Layout, MapOp, Primitive};
use latens_plan::{Demand, FoldOrder, Graph, NewOp, OpKind, Operand, Options, ValueId, plan, rewrite};

use super::{Generated, fused};
use crate::nvrtc;

const DEVICE: Properties = Properties {
    capacity: 1 << 36,
    streams: 1,
    runs_beside_host: true,
    bytes_per_ns: 2500.0,
    flops_per_ns: 25_000.0,
    half_product_speedup: 14.0,
    launch: 2000.0,
    max_kept_row: 1 << 13,
};
/// The words in the 4 KiB that a kernel's parameters may take.
const MAX_WORDS: usize = 512;

/// The launches of the sum of an array, rolled both ways along each axis. The array may be a transposed one.
fn rolled_sum(shape: &[usize], is_transposed: bool) -> Vec<Generated> {
    let mut graph = Graph::default();
    let input = graph.push(NewOp::new(OpKind::Input, DType::F32, shape, &[]));
    let mut push = |primitive, operands: &[(ValueId, Option<&Layout>)]| {
        let operands = Vec::from_iter(operands.iter().map(|&(value, view)| Operand::Value(value, view)));
        graph.push(NewOp::new(OpKind::Primitive(primitive), DType::F32, shape, &operands))
    };
    let whole = Layout::contiguous(shape);
    let source = if is_transposed { whole.permute(&Vec::from_iter((0..shape.len()).rev())) } else { whole.clone() };
    let mut sum = input;
    for (axis, shift) in (0..shape.len()).flat_map(|axis| [(axis, 1), (axis, shape[axis] - 1)]) {
        let range = |layout: &Layout, start: usize, len: usize| {
            let mut range = Layout { offset: start * layout.strides[axis] as usize, ..layout.clone() };
            range.shape[axis] = len;
            range
        };
        let rest = shape[axis] - shift;
        let mut rolled = push(Primitive::Empty, &[]);
        for (to, from, len) in [(0, rest, shift), (shift, 0, rest)] {
            let (region, part) = (range(&whole, to, len), range(&source, from, len));
            rolled = push(Primitive::UpdateSlice, &[(rolled, Some(&region)), (input, Some(&part))]);
        }
        sum = push(Primitive::Map(MapOp::Add), &[(sum, None), (rolled, None)]);
    }
    graph.set_demand(sum, Demand::Written);
    let graph = rewrite(&graph, &DEVICE, FoldOrder::Sequential).expect("rolls are read where they are used").graph;
    let generate =
        |task| if let Task::Fused(bundle) = task { fused(&bundle) } else { unreachable!("there is no call") };
    plan(&graph, &Options::default(), &DEVICE).steps.into_iter().filter_map(|step| step.task).map(generate).collect()
}

#[test]
fn the_arguments_of_a_bundle_fit_in_a_launch() {
    for (shape, most_launches) in [(&[1000][..], 1), (&[100, 100], 1), (&[70, 70, 70], 4)] {
        let launches = rolled_sum(shape, false);
        assert!(launches.len() <= most_launches, "{} launches for {shape:?}", launches.len());
        assert!(launches.iter().all(|launch| launch.words.len() <= MAX_WORDS));
    }
}

#[test]
#[ignore = "needs NVRTC; .ci/run installs it and runs this"]
fn every_kind_of_kernel_compiles_in_a_bundle() {
    for launch in [rolled_sum(&[1 << 32], false), rolled_sum(&[300, 300], true)].iter().flatten() {
        assert!(launch.source.contains("block = number - "));
        let cubin = nvrtc::compile(&launch.source, 90).unwrap_or_else(|error| panic!("{}\n{error}", launch.source));
        assert!(cubin.starts_with(b"\x7fELF"));
    }
}
