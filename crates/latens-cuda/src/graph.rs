//! A captured batch, and how its nodes are patched.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphNode};
use latens_ir::{Result, ensure};

use crate::blocking;
use crate::driver::{Gpu, Stream, call};
use crate::launch::KernelLaunch;
use crate::modules::Function;

/// Launches that have been recorded, and not run.
pub struct Capture {
    gpu: &'static Gpu,
    raw: sys::CUgraph,
}

/// The node that `stream` would run next after, and how many its capture has in all.
fn last_node(stream: &Stream) -> Result<(CUgraphNode, usize)> {
    let (mut status, mut graph) = (0_u32, null_mut());
    let (_entered, mut nodes, mut tails, mut total) = (stream.gpu.enter()?, std::ptr::null(), 0, 0);
    // SAFETY: each call fills what it is given, and the list is the stream's until its next call.
    unsafe {
        call!(cuStreamGetCaptureInfo_v3(
            stream.raw,
            (&raw mut status).cast(),
            null_mut(),
            &mut graph,
            &mut nodes,
            &mut std::ptr::null(),
            &mut tails
        ))?;
        ensure!(
            status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE as u32,
            Device,
            "a capture was cut short"
        );
        call!(cuGraphGetNodes(graph, null_mut(), &mut total))?;
        Ok((if tails == 1 { *nodes } else { null_mut() }, total))
    }
}

/// The kernels that `launch` adds to the capture of `stream`, last first, or none if they are no plain run.
pub fn call_nodes(stream: &Stream, launch: impl FnOnce() -> Result<()>) -> Result<Vec<CUgraphNode>> {
    let before = last_node(stream)?.1;
    let (last, after) = launch().and_then(|()| last_node(stream))?;
    let earlier = |&node: &CUgraphNode| {
        let (mut earlier, mut edges, mut count) =
            ([null_mut(); 2], std::mem::MaybeUninit::<[sys::CUgraphEdgeData; 2]>::uninit(), 2);
        // SAFETY: both lists have room for that many.
        let outcome = unsafe {
            call!(cuGraphNodeGetDependencies_v2(node, earlier.as_mut_ptr(), edges.as_mut_ptr().cast(), &mut count))
        };
        (outcome.is_ok() && count == 1).then_some(earlier[0])
    };
    let nodes: Vec<_> =
        std::iter::successors(Some(last).filter(|last| !last.is_null()), earlier).take(after - before).collect();
    let is_plain = nodes.len() == after - before && nodes.iter().all(|&node| parameters(node).is_ok());
    Ok(if is_plain { nodes } else { Vec::new() })
}

/// The parameters of a kernel's node. They point into that node.
fn parameters(node: CUgraphNode) -> Result<sys::CUDA_KERNEL_NODE_PARAMS> {
    let mut parameters = std::mem::MaybeUninit::zeroed();
    // SAFETY: the call fills them, or refuses a node of another kind.
    unsafe { call!(cuGraphKernelNodeGetParams_v2(node, parameters.as_mut_ptr())).map(|()| parameters.assume_init()) }
}

impl Capture {
    /// Records what `launch` puts on `stream`, and on the streams that it forks and joins.
    pub fn of<T>(stream: &Stream, launch: impl FnOnce() -> Result<T>) -> Result<(Capture, T)> {
        let _turn = stream.gpu.captures.read();
        let (_entered, mut capture) = (stream.gpu.enter()?, Capture { gpu: stream.gpu, raw: null_mut() });
        // SAFETY: the context is current, and the capture is ended whatever happens in it.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream.raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?;
            let outcome = launch();
            call!(cuStreamEndCapture(stream.raw, &mut capture.raw)).and(outcome).map(|outcome| (capture, outcome))
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if let (false, Ok(_entered)) = (self.raw.is_null(), self.gpu.enter()) {
            // SAFETY: this is its last use.
            _ = unsafe { call!(cuGraphDestroy(self.raw)) };
        }
    }
}

/// One call of a library, captured to learn the arguments of its kernels.
pub struct CapturedCall {
    _capture: Capture,
    nodes: Vec<CUgraphNode>,
}

impl CapturedCall {
    pub fn of(stream: &Stream, launch: impl FnOnce() -> Result<()>) -> Result<CapturedCall> {
        let (_capture, nodes) = Capture::of(stream, || call_nodes(stream, launch))?;
        Ok(CapturedCall { _capture, nodes })
    }
}

/// A capture that can be launched. A patch changes only later launches.
pub struct Graph {
    /// Its nodes name those of the executable graph.
    capture: Capture,
    raw: sys::CUgraphExec,
}

/// The node of a generated kernel, with the function, the grid and the words that it has now.
pub struct KernelNode {
    node: CUgraphNode,
    parameters: sys::CUDA_KERNEL_NODE_PARAMS,
    words: Vec<u64>,
    function: Arc<Function>,
    /// The capture still refers to this one.
    _captured: Arc<Function>,
}

impl KernelNode {
    /// The node that `stream` has just captured.
    pub fn last(stream: &Stream, launch: &KernelLaunch, words: &[u64]) -> Result<KernelNode> {
        let node = last_node(stream)?.0;
        let function = launch.function.clone();
        Ok(KernelNode {
            node,
            parameters: parameters(node)?,
            words: words.to_vec(),
            _captured: function.clone(),
            function,
        })
    }
}

impl Graph {
    /// The context must be current, as it must for the other methods.
    pub fn new(capture: Capture) -> Result<Graph> {
        let mut raw = null_mut();
        // SAFETY: the capture is whole.
        unsafe { call!(cuGraphInstantiateWithFlags(&mut raw, capture.raw, 0))? };
        Ok(Graph { capture, raw })
    }

    /// Makes a node this launch with these words, unless it is.
    pub fn set_kernel(&self, kernel: &mut KernelNode, launch: &KernelLaunch, words: &[u64]) -> Result<()> {
        let has_function = Arc::ptr_eq(&kernel.function, &launch.function);
        let has_grid = [kernel.parameters.gridDimX, kernel.parameters.blockDimX] == [launch.blocks, launch.threads];
        if has_function && has_grid && kernel.words == words {
            return Ok(());
        }
        let mut argument = words.as_ptr().cast_mut().cast::<c_void>();
        let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
            func: launch.function.raw,
            kern: null_mut(),
            gridDimX: launch.blocks,
            blockDimX: launch.threads,
            sharedMemBytes: launch.function.shared_bytes,
            kernelParams: &mut argument,
            extra: null_mut(),
            ..kernel.parameters
        };
        // SAFETY: the words are the function's whole argument, which the driver copies during the call.
        unsafe { call!(cuGraphExecKernelNodeSetParams_v2(self.raw, kernel.node, &parameters))? };
        kernel.parameters = parameters;
        words.clone_into(&mut kernel.words);
        if !has_function {
            kernel.function = launch.function.clone();
        }
        Ok(())
    }

    /// Gives a library's `nodes` the arguments of a `call` of the same kernels.
    pub fn set_call(&self, nodes: &[CUgraphNode], call: &CapturedCall) -> Result<()> {
        ensure!(call.nodes.len() == nodes.len(), Device, "the call now has other kernels");
        nodes.iter().zip(&call.nodes).try_for_each(|(&node, &new)| {
            let (old, new) = (parameters(node)?, parameters(new)?);
            let shape = |of: &sys::CUDA_KERNEL_NODE_PARAMS| (of.func, of.kern, [of.gridDimX, of.gridDimY, of.gridDimZ]);
            ensure!(shape(&old) == shape(&new), Device, "the call now has other kernels");
            // SAFETY: they point into the capture, which is alive.
            unsafe { call!(cuGraphExecKernelNodeSetParams_v2(self.raw, node, &new)) }
        })
    }

    /// # Safety
    /// Every address that its nodes lead to must be valid.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let _turn = blocking::turn();
        // SAFETY: the caller's promise.
        unsafe { call!(cuGraphLaunch(self.raw, stream.raw)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(_entered) = self.capture.gpu.enter() {
            // SAFETY: this is its last use; the driver lets a running one finish.
            _ = unsafe { call!(cuGraphExecDestroy(self.raw)) };
        }
    }
}
