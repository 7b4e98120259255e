//! Vector loops over chunks of [`LANES`] elements.
//!
//! A loop is plain scalar code over a fixed-size array, compiled once for each instruction set. It
//! reads a chunk before it writes one, so its output may be one of its inputs.

/// The elements in a chunk.
pub const LANES: usize = 16;

/// Room for one chunk of any dtype.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Chunk(pub [u64; LANES]);

impl Chunk {
    pub const ZERO: Chunk = Chunk([0; LANES]);

    /// A chunk whose elements of `size` bytes all have these bits.
    pub fn splat(bits: u64, size: usize) -> Chunk {
        let mask = u64::MAX >> (64 - 8 * size);
        Chunk([(bits & mask) * (u64::MAX / mask); LANES])
    }
}

/// An operand: consecutive elements, or one chunk of equal elements that stands for any number.
#[derive(Clone, Copy)]
pub struct Lane {
    pub at: *const u8,
    /// The bytes from one element to the next; 0 for a splat.
    pub step: usize,
}

impl Lane {
    /// The operand of a loop that takes fewer than three.
    pub const UNUSED: Lane = Lane::splat(&Chunk::ZERO);

    pub const fn splat(chunk: *const Chunk) -> Lane {
        Lane { at: chunk.cast(), step: 0 }
    }

    pub fn is_splat(self) -> bool {
        self.step == 0
    }

    /// Element number `index`.
    ///
    /// # Safety
    /// The lane must hold more than `index` elements of type `T`, or be a splat of them.
    #[inline(always)]
    pub unsafe fn get<T>(self, index: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { self.at.add(index * self.step).cast::<T>().read() }
    }
}

/// A vector loop, and the size of the elements that it makes.
#[derive(Clone, Copy)]
pub struct Loop {
    pub chunks: unsafe fn(out: *mut u8, operands: &[Lane; 3], chunks: usize),
    pub size: usize,
}

impl Loop {
    /// Makes `len` elements. A last, partial chunk goes through the same vector code.
    ///
    /// # Safety
    /// `out` and each operand must hold `len` elements of the types that the loop was made for.
    #[inline]
    pub unsafe fn run(self, out: *mut u8, operands: &[Lane; 3], len: usize) {
        let (full, tail) = (len / LANES * LANES, len % LANES);
        // SAFETY: the caller's promise covers the whole chunks, and the tail runs on padded copies.
        unsafe {
            (self.chunks)(out, operands, len / LANES);
            if tail != 0 {
                let mut copies = [Chunk::ZERO; 4];
                let mut padded = *operands;
                let [result, spare @ ..] = &mut copies;
                for (lane, copy) in padded.iter_mut().zip(spare).filter(|(lane, _)| !lane.is_splat()) {
                    let copy = (&raw mut *copy).cast::<u8>();
                    lane.at.add(full * lane.step).copy_to_nonoverlapping(copy, tail * lane.step);
                    lane.at = copy;
                }
                let result = (&raw mut *result).cast::<u8>();
                (self.chunks)(result, &padded, 1);
                result.copy_to_nonoverlapping(out.add(full * self.size), tail * self.size);
            }
        }
    }
}

/// Runs `body` with the widest vectors that the processor has. Only what is inlined into it is
/// compiled for them. The `FnOnce` bound matters: any other closure is called through a shim, which
/// is not inlined.
#[inline(always)]
pub fn vectorised(body: impl FnOnce()) {
    pulp::Arch::new().dispatch(body);
}

/// Goes in a loop over chunks. Left alone, the compiler vectorises across its passes, with gathers,
/// and not within each.
#[inline(always)]
pub fn one_pass_at_a_time() {
    std::hint::black_box(());
}

/// The body of a [`Loop`]: `each` turns three chunks into one.
///
/// # Safety
/// `out` and each operand must hold `chunks` chunks of their types, or be splats of them.
#[inline(always)]
pub unsafe fn each_chunk<A: Copy, B: Copy, R>(
    out: *mut u8,
    &[a, b, c]: &[Lane; 3],
    chunks: usize,
    each: impl Fn([A; LANES], [B; LANES], [B; LANES]) -> [R; LANES],
) {
    vectorised(
        #[inline(always)]
        move || {
            for chunk in 0..chunks {
                one_pass_at_a_time();
                let at = chunk * LANES;
                // SAFETY: the caller's promise.
                unsafe { out.cast::<[R; LANES]>().add(chunk).write(each(a.get(at), b.get(at), c.get(at))) };
            }
        },
    );
}

/// A [`Loop`] from a function of whole chunks. The first operand is an `$A`, the others are `$B`s.
macro_rules! chunk_loop {
    ($A:ty, $B:ty => $R:ty, |$a:pat_param, $b:pat_param, $c:pat_param| $body:expr) => {{
        unsafe fn chunks(out: *mut u8, operands: &[$crate::lanes::Lane; 3], chunks: usize) {
            // SAFETY: the contract of `Loop::run`.
            unsafe {
                $crate::lanes::each_chunk::<$A, $B, $R>(
                    out,
                    operands,
                    chunks,
                    #[inline(always)]
                    |$a, $b, $c| $body,
                )
            }
        }
        $crate::lanes::Loop { chunks, size: size_of::<$R>() }
    }};
}

/// A [`Loop`] from a function of one to three scalars.
macro_rules! scalar_loop {
    ($A:ty, $B:ty => $R:ty, |$a:ident $(, $b:ident $(, $c:ident)?)?| $body:expr) => {
        $crate::lanes::chunk_loop!($A, $B => $R, |first, _second, _third| {
            let mut out = [<$R>::default(); $crate::lanes::LANES];
            for (lane, out) in out.iter_mut().enumerate() {
                let $a = first[lane];
                $(let $b = _second[lane]; $(let $c = _third[lane];)?)?
                *out = $body;
            }
            out
        })
    };
}

/// Runs `$body` with `$T` as the unsigned integer of a [`Width`](latens_ir::Width).
macro_rules! by_width {
    ($width:expr, $T:ident => $body:expr) => {
        match $width {
            latens_ir::Width::One => {
                type $T = u8;
                $body
            }
            latens_ir::Width::Two => {
                type $T = u16;
                $body
            }
            latens_ir::Width::Four => {
                type $T = u32;
                $body
            }
            latens_ir::Width::Eight => {
                type $T = u64;
                $body
            }
        }
    };
}

pub(crate) use {by_width, chunk_loop, scalar_loop};
