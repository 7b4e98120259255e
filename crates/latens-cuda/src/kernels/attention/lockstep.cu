// The pipeline of the kernels that use `mma.sync`. A block does one unit of work, and all its warps both copy and compute.
//
// A `Job` is one unit. It has resident tiles, and for each of its `steps` a stage of other tiles. There is room for
// STAGES of those, so the copies run ahead of the arithmetic. A warp's `compute` says how many stages it has taken, and
// the pipeline passes over the rest. Unless that is none, it has released the resident tiles.

constexpr int THREADS = 32 * WARPS;

template <class Job> struct Pipeline {
  static_assert(TILE_ALIGNMENT + Job::RESIDENT_BYTES + STAGES * Job::STAGE_BYTES <= SHARED_BYTES, "the launch has room for it");
  const Job& job;
  const u32 resident = shared_start();
  u32 step = 0;

  METHOD u32 stage_of(u32 step) const { return resident + Job::RESIDENT_BYTES + step % STAGES * Job::STAGE_BYTES; }

  METHOD void load(u32 step) const {
    if (step < job.steps) job.load_stage(step, stage_of(step));
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Waits for the next stage, and gives its address. Every warp is then done with the one before, which is refilled.
  METHOD u32 await_stage() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    // Warps come here from different places, which `__syncthreads` does not allow.
    asm volatile("barrier.sync 0;" ::: "memory");
    load(step + STAGES - 1);
    return stage_of(step++);
  }

  // The barrier above does the work of these.
  METHOD void release_stage() {}
  METHOD void release_resident() {}
};

template <class Job> INLINE void run(const Arguments& p) {
  const Job job(p, blockIdx.x);
  job.prefetch_stages();
  await_earlier_kernel();
  start_next();
  Pipeline<Job> pipeline{job};
  job.load_resident(pipeline.resident);
  _Pragma("unroll 1") for (u32 step = 0; step < STAGES - 1; step++) pipeline.load(step);
  _Pragma("unroll 1") for (u32 step = job.compute(pipeline); step < job.steps; step++) pipeline.await_stage();
}
