// The pipeline of the kernels that use `wgmma`, with warp specialisation. The last warpgroup is the producer: it only
// copies, and gives its registers to the consumers, which only compute. See lockstep.cu for what a `Job` is.
//
// Blocks are persistent. Each draws units of work until there are none, so the next unit's tiles arrive while this one's
// results are stored. A unit's result does not depend on which block draws it.

constexpr int WARPGROUP = 128, CONSUMERS = WARPS / 4, THREADS = (CONSUMERS + 1) * WARPGROUP;
// A multiprocessor has 512 registers for each thread of a warpgroup, which are given out in eights.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = (512 / (CONSUMERS + 1) / 8 * 8 * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;
// Barrier 0 is that of `__syncthreads`.
constexpr u32 PRODUCER_BARRIER = 1;

INLINE void await_phase(u32 barrier, u32 parity) {
  asm volatile("{\n.reg .pred is_over;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1;\n@!is_over bra again;\n}"
               ::"r"(barrier), "r"(parity) : "memory");
}

// A thread's place in a ring of buffers. Each has an `mbarrier` that says that it is full, and one that it is empty.
template <u32 COUNT, u32 BUFFER_BYTES> struct Ring {
  static constexpr u32 BYTES = COUNT * BUFFER_BYTES, BARRIER_BYTES = COUNT * 16;
  u32 buffers, barriers, slot = 0, lap = 0;

  METHOD u32 buffer() const { return buffers + slot * BUFFER_BYTES; }
  METHOD u32 full() const { return barriers + 16 * slot; }
  METHOD u32 empty() const { return full() + 8; }

  METHOD void initialise() const {
    UNROLLED(i, COUNT) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full() + 16 * i), "n"(WARPGROUP) : "memory");
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty() + 16 * i), "n"(WARPS) : "memory");
    }
  }

  METHOD void advance() {
    lap ^= slot == COUNT - 1;
    slot = slot == COUNT - 1 ? 0 : slot + 1;
  }

  // On the first lap this waits for the phase before the first, which counts as over.
  METHOD u32 await_empty() const {
    await_phase(empty(), lap ^ 1);
    return buffer();
  }

  // The first arrival holds the phase open until this thread's copies land. The second releases its plain stores.
  METHOD void fill() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];\nmbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(full()) : "memory");
    advance();
  }

  METHOD u32 await_full() const {
    await_phase(full(), lap);
    return buffer();
  }

  METHOD void release() {
    __syncwarp();
    if (lane() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty()) : "memory");
    advance();
  }
};

template <class Job> struct Pipeline {
  using Residents = Ring<RESIDENTS, Job::RESIDENT_BYTES>;
  using Stages = Ring<STAGES, Job::STAGE_BYTES>;
  static constexpr u32 TILE_BYTES = Residents::BYTES + Stages::BYTES, BARRIER_BYTES = Residents::BARRIER_BYTES + Stages::BARRIER_BYTES;
  static_assert(TILE_ALIGNMENT + TILE_BYTES + BARRIER_BYTES + 4 * (RESIDENTS + 1) <= SHARED_BYTES, "the launch has room for it");

  Residents residents{shared_start(), shared_start() + TILE_BYTES};
  Stages stages{residents.buffers + Residents::BYTES, residents.barriers + Residents::BARRIER_BYTES};
  // A consumer may wait for a stage before it releases the one before.
  Stages awaited_stages = stages;
  // The unit that each resident buffer is for, and then the one that the producer has just drawn.
  u32* const units = shared_pointer<u32>(residents.barriers + BARRIER_BYTES);
  u32 resident;

  METHOD u32 await_stage() {
    const u32 stage = awaited_stages.await_full();
    awaited_stages.advance();
    // The copies of this stage and of the resident tiles used the generic proxy, and `wgmma` reads by the async one.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    return stage;
  }
  METHOD void release_stage() { stages.release(); }
  METHOD void release_resident() { residents.release(); }

  // There is one draw after each unit, so the ticket ends at zero.
  METHOD u32 draw_unit(const Arguments& p) {
    const auto meet = [] { asm volatile("bar.sync %0, %1;" ::"n"(PRODUCER_BARRIER), "n"(WARPGROUP) : "memory"); };
    meet();
    if (threadIdx.x % WARPGROUP == 0) units[RESIDENTS] = gridDim.x + atomicInc(p.tickets, p.units - 1);
    meet();
    return uniform(units[RESIDENTS]);
  }

  METHOD void produce(const Arguments& p) {
    for (u32 unit = blockIdx.x;; unit = draw_unit(p)) {
      const u32 buffer = residents.await_empty();
      if (threadIdx.x % WARPGROUP == 0) units[residents.slot] = unit;
      if (unit >= p.units) break;
      const Job job(p, unit);
      job.load_resident(buffer);
      residents.fill();
      _Pragma("unroll 1") for (u32 step = 0; step < job.steps; step++) {
        job.load_stage(step, stages.await_empty());
        stages.fill();
      }
    }
    residents.fill();
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  METHOD void consume(const Arguments& p) {
    while (true) {
      resident = residents.await_full();
      const u32 unit = uniform(units[residents.slot]);
      if (unit >= p.units) break;
      const Job job(p, unit);
      const u32 taken = uniform(job.compute(*this));
      if (taken == 0) release_resident();
      _Pragma("unroll 1") for (u32 step = taken; step < job.steps; step++) {
        await_stage();
        release_stage();
      }
    }
  }
};

template <class Job> INLINE void run(const Arguments& p) {
  Pipeline<Job> pipeline;
  if (threadIdx.x == 0) {
    pipeline.residents.initialise();
    pipeline.stages.initialise();
  }
  __syncthreads();
  await_earlier_kernel();
  start_next();
  if (warp() >= WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    pipeline.produce(p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    pipeline.consume(p);
  }
}
