//! Runs the launches of a whole plan: on streams, or as a graph if the plan keeps coming back.
//!
//! A generated kernel's words are patched, at a tenth of the cost of a launch. A cuBLAS call must be
//! captured again to learn its new arguments, which costs several launches. A loop's addresses mostly
//! go round in a short cycle, so a plan may have a few graphs, for different addresses of those calls.

use std::any::Any;
use std::collections::VecDeque;

use cudarc::driver::sys::CUgraphNode;
use latens_ir::Result;
use latens_ir::backend::{Batch, Launch, Ran, Stamps};
use smallvec::SmallVec;

use crate::blas::Product;
use crate::graph::{Capture, Graph, KernelNode, call_nodes};
use crate::lanes::{FORKED, Lanes, MAIN};
use crate::launch::Kernels;
use crate::mailbox::{self, Letter, Post};

/// The most graphs of one plan.
const MAX_GRAPHS: usize = 4;
/// After this many failures to capture or patch, a plan is launched kernel by kernel.
const MAX_FAILURES: usize = 8;

type Addresses = SmallVec<[[u64; 3]; 8]>;

enum Work<'a> {
    Nothing,
    Generated(&'a Kernels),
    Library(&'a Product),
}

fn work<'a>(launch: &Launch<'a>) -> Work<'a> {
    let Some(program) = launch.program.map(|program| program as &dyn Any) else { return Work::Nothing };
    let product = || Work::Library(program.downcast_ref().expect("no batch has a factorisation"));
    program.downcast_ref().map_or_else(product, Work::Generated)
}

/// A plan's graphs.
#[derive(Default)]
struct Replays {
    graphs: Vec<Replay>,
    failures: usize,
    /// The library calls' addresses in the last runs that had no graph of their own.
    misses: VecDeque<Addresses>,
}

struct Replay {
    graph: Graph,
    /// Those of its launches. Which copies a plan needs can change from run to run.
    programs: Vec<*const ()>,
    kernels: Vec<KernelNode>,
    /// The nodes of each library call, or none if it cannot be patched, and its addresses.
    calls: Vec<(Vec<CUgraphNode>, [u64; 3])>,
}

struct Runner<'a> {
    lanes: &'a Lanes,
    launches: &'a [Launch<'a>],
    count: usize,
    /// What the last launch is to send to the host.
    post: Post,
}

pub fn run(lanes: &Lanes, Batch { launches, lanes: count, memo, read, stamps }: Batch) -> Result<Ran> {
    let (main, _entered) = (&lanes.pool.stream, lanes.pool.stream.gpu.enter()?);
    let can_post = count == 1
        && launches.last().is_some_and(|last| matches!(work(last), Work::Generated(kernels) if kernels.can_post()));
    let mut runner = Runner { lanes, launches, count, post: Post::default() };
    let start = |post| {
        runner.post = post;
        let kernels = launches.iter().map(|launch| {
            if let Work::Generated(kernels) = work(launch) { kernels.len() } else { launch.program.iter().len() }
        });
        let replays = memo
            .filter(|_| kernels.sum::<usize>() > 1 && stamps.is_none())
            .map(|memo| memo.get_or_insert_with(|| Box::new(Replays::default())));
        match replays.and_then(|replays| runner.prepare(replays.downcast_mut()?)) {
            // SAFETY: every node has been patched with arguments that have passed their checks.
            Some(graph) => unsafe { graph.launch(main) }.map(|()| true),
            None => runner.launch_directly(stamps).map(|()| false),
        }
    };
    match read.filter(|(_, range)| can_post && range.len() <= mailbox::CAPACITY) {
        Some((memory, range)) => {
            let (letter, as_graph) = Letter::posted_by(main, memory, range, start)?;
            Ok(Ran { as_graph, download: Some(Box::new(letter)) })
        }
        None => Ok(Ran { as_graph: start(Post::default())?, download: None }),
    }
}

impl Runner<'_> {
    fn post_of(&self, at: usize) -> Post {
        if at + 1 == self.launches.len() { self.post } else { Post::default() }
    }

    fn launch_directly(&self, mut stamps: Option<&mut Vec<Stamps>>) -> Result<()> {
        let launch = |at: usize| match (work(&self.launches[at]), &self.launches[at]) {
            (Work::Generated(kernels), launch) => kernels.start(&launch.arguments, self.post_of(at), |_, _| Ok(())),
            (_, launch) => launch.program.map_or(Ok(()), |program| program.launch(&launch.arguments)),
        };
        let start = |at: usize| {
            let Some(stamps) = &mut stamps else { return launch(at) };
            let before = self.lanes.stamp()?;
            launch(at).and_then(|()| self.lanes.stamp()).map(|after| stamps.push([before, after]))
        };
        if self.count == 1 {
            return (0..self.launches.len()).try_for_each(start);
        }
        self.lanes.order(MAIN, FORKED)?;
        self.lanes.spread(FORKED, self.count, self.launches, start).and(self.lanes.order(FORKED, MAIN))
    }

    fn programs(&self) -> impl Iterator<Item = *const ()> {
        self.launches.iter().filter_map(|launch| launch.program).map(|program| std::ptr::from_ref(program).cast())
    }

    /// A graph that is ready to launch, unless launching directly is quicker, or all that works.
    fn prepare<'r>(&self, replays: &'r mut Replays) -> Option<&'r Graph> {
        if replays.failures >= MAX_FAILURES {
            return None;
        }
        let addresses = |launch: &Launch| {
            if let Work::Library(product) = work(launch) { Some(product.addresses(&launch.arguments)) } else { None }
        };
        let addresses = self.launches.iter().filter_map(addresses).collect::<Result<Addresses>>().ok()?;
        let changes = |replay: &Replay| {
            let mut changed = replay.calls.iter().zip(&addresses).filter(|(call, now)| call.1 != **now);
            let count = changed.try_fold(0, |count, (call, _)| (!call.0.is_empty()).then_some(count + 1));
            count.filter(|_| self.programs().eq(replay.programs.iter().copied()))
        };
        let nearest = replays.graphs.iter().enumerate().filter_map(|(at, replay)| Some((changes(replay)?, at))).min();
        // Making a graph costs far more than patching one, so it takes addresses that have come back.
        let is_due =
            replays.graphs.is_empty() || (replays.graphs.len() < MAX_GRAPHS && replays.misses.contains(&addresses));
        if nearest.is_none_or(|(changed, _)| changed > 0) {
            replays.misses.truncate(2 * MAX_GRAPHS);
            replays.misses.push_front(addresses.clone());
        }
        let outcome = match nearest.filter(|(changed, _)| changed * if is_due { 16 } else { 2 } <= self.launches.len())
        {
            Some((_, at)) => self
                .patch(&mut replays.graphs[at], &addresses)
                .inspect_err(|_| drop(replays.graphs.remove(at)))
                .map(|()| at),
            None if !is_due => return None,
            None => self.capture().map(|replay| (replays.graphs.len(), replays.graphs.push(replay)).0),
        };
        if let Err(error) = &outcome {
            tracing::debug!(%error, "a plan could not be replayed as a graph, so it is launched directly");
            replays.failures += 1;
        }
        Some(&replays.graphs[outcome.ok()?].graph)
    }

    fn capture(&self) -> Result<Replay> {
        // Nothing can be allocated during a capture.
        for launch in self.launches.iter().filter(|launch| matches!(work(launch), Work::Library(_))) {
            self.lanes.libraries(FORKED + launch.lane)?;
        }
        let (mut kernels, mut calls) = (Vec::new(), Vec::new());
        let start = |at: usize| {
            let (launch, stream) = (&self.launches[at], self.lanes.stream(self.lanes.current.get())?);
            match work(launch) {
                Work::Nothing => Ok(()),
                Work::Generated(program) => program.start(&launch.arguments, self.post_of(at), |stream, words| {
                    KernelNode::last(stream, words).map(|node| kernels.push(node))
                }),
                Work::Library(product) => {
                    let addresses = product.addresses(&launch.arguments)?;
                    call_nodes(stream, || product.start(addresses)).map(|nodes| calls.push((nodes, addresses)))
                }
            }
        };
        let (capture, ()) =
            Capture::of(self.lanes.stream(FORKED)?, || self.lanes.spread(FORKED, self.count, self.launches, start))?;
        Ok(Replay { graph: Graph::new(capture)?, programs: self.programs().collect(), kernels, calls })
    }

    fn patch(&self, Replay { graph, kernels, calls, .. }: &mut Replay, addresses: &[[u64; 3]]) -> Result<()> {
        let (mut kernels, mut calls) = (kernels.iter_mut(), calls.iter_mut().zip(addresses));
        let outcome = self.launches.iter().enumerate().try_for_each(|(at, launch)| {
            self.lanes.current.set(FORKED + launch.lane);
            match work(launch) {
                Work::Nothing => Ok(()),
                Work::Generated(program) => program.each(&launch.arguments, self.post_of(at), |_, words| {
                    graph.set_words(kernels.next().expect("the programs are the same"), words)
                }),
                Work::Library(product) => match calls.next().expect("the programs are the same") {
                    ((_, old), new) if old == new => Ok(()),
                    ((nodes, old), &new) => graph
                        .set_call(nodes, self.lanes.stream(FORKED + launch.lane)?, || product.start(new))
                        .map(|()| *old = new),
                },
            }
        });
        self.lanes.current.set(MAIN);
        outcome
    }
}
