//! What this machine has.

use crate::{Device, Result};

/// A device or a library that [`survey`] has looked for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// Its name, such as `cuda:0` or `cuBLAS`.
    pub name: String,
    /// What needs it.
    pub purpose: &'static str,
    /// What was found, or an error that says how to get it.
    pub outcome: Result<String>,
}

/// Looks for every device and library that `latens` can use. The example `doctor` prints this.
pub fn survey() -> Vec<Finding> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let cpu = Device::cpu().map(|_| format!("{}, {cores} cores", std::env::consts::ARCH));
    let mpi = match cfg!(feature = "mpi") {
        true => Ok("built in".into()),
        false => Err(latens_ir::err!(
            Device,
            "MPI is not built in. Install Open MPI and libclang, and turn on the feature `mpi`."
        )),
    };
    let all = [("cpu".into(), "runs everything", cpu)].into_iter().chain(latens_cuda::survey());
    let all = all.chain([("MPI".into(), "for Mesh::join", mpi)]);
    all.map(|(name, purpose, outcome)| Finding { name, purpose, outcome }).collect()
}
