//! Proves a stage right from its streams, waits and blocks alone, with none of the planner's clocks.

use std::collections::HashMap;

use latens_ir::{DType, Layout, MapOp, Primitive, ReduceOp};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Demand, NewOp, OpKind, Operand, Plan, plan};

const SHAPE: [usize; 2] = [512, 256];

/// Its memory is so quick that every plan here is one stage, and gains from streams.
const DEVICE: Properties = Properties {
    capacity: 1 << 40,
    streams: 8,
    runs_beside_host: true,
    bytes_per_ns: 1e6,
    flops_per_ns: 1e6,
    half_product_speedup: 1.0,
    launch: 2000.0,
    max_kept_row: 1 << 13,
};

/// Each choice is a kind of op, two operands, and a demand.
fn graph(choices: &[(u8, usize, usize, u8)]) -> Graph {
    let (mut graph, whole) = (Graph::default(), Layout::contiguous(&SHAPE));
    let mut values = Vec::from([(); 3].map(|()| graph.push(NewOp::new(OpKind::Input, DType::F32, &SHAPE, &[]))));
    let (half, turned) =
        (Layout { shape: [256, 256][..].into(), ..whole.clone() }, Layout { strides: [1, 512][..].into(), ..whole });
    for &(kind, a, b, demand) in choices {
        let [a, b] = [a, b].map(|back| values[values.len() - 1 - back % values.len()]);
        let mut push = |primitive, shape: &[usize], operands: &[(ValueId, Option<&Layout>)]| {
            let operands: Vec<_> = operands.iter().map(|&(value, view)| Operand::Value(value, view)).collect();
            let op = NewOp::new(OpKind::Primitive(primitive), DType::F32, shape, &operands);
            graph.find_repeat(&op).unwrap_or_else(|| graph.push(op))
        };
        let value = match kind {
            0 => push(Primitive::Map(MapOp::Neg), &SHAPE, &[(a, None)]),
            1 => push(Primitive::Map(MapOp::Add), &SHAPE, &[(a, None), (b, None)]),
            2 => push(Primitive::Map(MapOp::Add), &SHAPE, &[(a, None), (b, Some(&turned))]),
            3 => push(Primitive::UpdateSlice, &SHAPE, &[(a, Some(&half)), (b, Some(&half))]),
            4 => push(Primitive::Empty, &SHAPE, &[]),
            5 => {
                let sums = push(
                    Primitive::Reduce { op: ReduceOp::Sum, axes: [0].into_iter().collect(), keep: true },
                    &[1, 256],
                    &[(a, None)],
                );
                push(Primitive::Map(MapOp::Mul), &SHAPE, &[(b, None), (sums, None)])
            }
            _ => push(Primitive::Matmul, &SHAPE, &[(a, None), (b, Some(&half))]),
        };
        graph.set_demand(value, *[Demand::Written, Demand::Held].get(usize::from(demand)).unwrap_or(&Demand::Unseen));
        values.push(value);
    }
    graph
}

/// The first fault of a run in which the inputs that `may_donate` give their memory.
fn fault(graph: &Graph, plan: &Plan, may_donate: impl Fn(usize) -> bool) -> Option<String> {
    assert!(plan.stages.len() <= 1);
    let stage = plan.stages.first()?;
    let slots = Vec::from_iter(stage.slot_bytes(graph));
    let mut memory: Vec<String> = Vec::new();
    let mut taken = Vec::new();
    for block in &stage.blocks {
        let input = block.donors.iter().find(|&&input| may_donate(input) && !taken.contains(&input));
        taken.extend(input);
        memory.push(format!("{:?}", input.map_or(block.home, |&input| stage.blocks[input].home)));
    }
    let (mut before, mut contents) = (Vec::<Vec<bool>>::new(), HashMap::new());
    for (at, (step, placement)) in plan.steps.iter().zip(&stage.placements).enumerate() {
        let mut own = vec![false; plan.steps.len()];
        for (other, earlier) in stage.placements[..at].iter().enumerate() {
            if earlier.stream == placement.stream
                || earlier.signal.is_some_and(|event| placement.waits.contains(&event))
            {
                own.iter_mut().zip(&before[other]).for_each(|(own, theirs)| *own |= theirs);
                own[other] = true;
            }
        }
        let touches = |step: usize| {
            let inputs = plan.steps[step].inputs.len();
            stage.buffers[step].iter().enumerate().map(move |(place, &block)| (block, place >= inputs))
        };
        for other in (0..at).filter(|&other| !own[other]) {
            if touches(at).any(|a| touches(other).any(|b| memory[a.0] == memory[b.0] && (a.1 || b.1))) {
                return Some(format!("steps {other} and {at} conflict"));
            }
        }
        before.push(own);
        let values = step.inputs.iter().chain(step.outputs.iter().map(|output| &output.value));
        for ((block, writes), &value) in touches(at).zip(values) {
            let held = contents.entry(&memory[block]).or_insert(value);
            let is_short = matches!(stage.blocks[block].home, Home::Slot(slot) if slots[slot] < graph.bytes(value));
            if is_short || (!writes && *held != value) {
                return Some(format!("step {at} does not find {value:?}"));
            }
            *held = value;
        }
    }
    let results = plan
        .steps
        .iter()
        .flat_map(|step| &step.outputs)
        .filter(|output| graph.op(output.value).demand != Demand::Unseen);
    let is_there = |value| contents.iter().any(|(memory, held)| *held == value && !memory.starts_with("Slot"));
    results.map(|output| output.value).find(|&value| !is_there(value)).map(|value| format!("{value:?} is lost"))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_pair_of_conflicting_accesses_is_ordered(
        choices in prop::collection::vec((0..9_u8, 0..14_usize, 0..40_usize, 0..9_u8), 1..90),
        mask: u8,
    ) {
        let graph = graph(&choices);
        let plan = plan(&graph, &Options::default(), &DEVICE);
        for mask in [0, mask, u8::MAX] {
            prop_assert_eq!(fault(&graph, &plan, |input| mask >> (input % 8) & 1 == 1), None);
        }
    }
}

#[test]
fn chains_get_a_stream_each_and_only_their_join_waits() {
    // Six interleaved chains of products, from three inputs, and then a sum of two of them.
    let mut choices: Vec<_> = (0..6).map(|at| (6, at + at % 3, at + at / 3, 2)).collect();
    choices.extend((6..30).map(|at| (6, 5, at, if at < 24 { 2 } else { 0 })));
    choices.push((1, 0, 1, 0));
    let graph = graph(&choices);
    let mut plan = plan(&graph, &Options::default(), &DEVICE);
    let stage = &plan.stages[0];
    assert_eq!((stage.streams, stage.slots.len()), (6, 12));
    assert_eq!(stage.placements.iter().map(|placement| placement.waits.len()).sum::<usize>(), 1);
    assert_eq!(fault(&graph, &plan, |_| true), None);
    // The proof does notice a missing wait.
    plan.stages[0].placements.iter_mut().for_each(|placement| placement.waits.clear());
    assert!(fault(&graph, &plan, |_| true).unwrap().contains("conflict"));
}
