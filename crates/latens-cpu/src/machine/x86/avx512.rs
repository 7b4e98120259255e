//! The AVX-512 instructions for each load, store, op and cast.
//!
//! A `Bool` is a vector here too, so that there is one kind of register to give out. It passes through an opmask
//! register where it is made and where it is used.

use iced_x86::Code::{self, *};
use iced_x86::{MemoryOperand, Register};
use latens_ir::DType::{self, BF16, Bool, F16, F32, F64, I32, I64, U32, U64};
use latens_ir::MapOp;

use super::assembler::predicate::{self, EQUAL, GREATER_OR_EQUAL, ORDERED, UNORDERED};
use super::assembler::rounding::{DOWN, NEAREST, TOWARD_ZERO, UP};
use super::assembler::{Assembler, by_size, emit, one, sign_bit};
use super::pass::Ops;

/// The lanes that have elements, in a partial vector.
pub const ACTIVE: Register = Register::K7;
/// The scratch registers.
const K: Register = Register::K1;
const S: Register = Register::ZMM30;
const T: Register = Register::ZMM31;

const AND: Code = EVEX_Vpandq_zmm_k1z_zmm_zmmm512b64;
const OR: Code = EVEX_Vporq_zmm_k1z_zmm_zmmm512b64;
const XOR: Code = EVEX_Vpxorq_zmm_k1z_zmm_zmmm512b64;
const ADD: [Code; 2] = [EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64];
const SUBTRACT: [Code; 2] = [EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64];
const MULTIPLY: [Code; 2] = [EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32, EVEX_Vpmullq_zmm_k1z_zmm_zmmm512b64];
const BLEND: [Code; 2] = [EVEX_Vpblendmd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpblendmq_zmm_k1z_zmm_zmmm512b64];
const MOVE: [Code; 2] = [EVEX_Vmovdqu32_zmm_k1z_zmmm512, EVEX_Vmovdqu64_zmm_k1z_zmmm512];
const COMPARE_FLOATS: [Code; 2] =
    [EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae, EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae];

pub fn is_supported() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("bmi2")
}

/// Whether it has `op` on `dtype`, beside those of AVX2.
pub fn has_more_map(op: MapOp, dtype: DType) -> bool {
    (op, dtype) == (MapOp::Abs, I64)
}

/// The same for a cast.
pub fn has_more_cast(from: DType, to: DType) -> bool {
    matches!((from, to), (U32 | I64, F32) | (U32 | U64, F64) | (F64, I64))
}

/// The low bytes of a register, from 16.
fn low(register: Register, bytes: usize) -> Register {
    let first = match bytes {
        ..=16 => Register::XMM0,
        32 => Register::YMM0,
        _ => Register::ZMM0,
    };
    first + (register as u32 - Register::ZMM0 as u32)
}

fn half(register: Register) -> Register {
    low(register, 32)
}

/// The instructions that load and that store a vector of `bytes`, whose elements have `size`.
fn moves(size: usize, bytes: usize, is_masked: bool) -> [Code; 2] {
    match (size, bytes) {
        (1, 8) if !is_masked => [EVEX_Vmovq_xmm_xmmm64, EVEX_Vmovq_xmmm64_xmm],
        (1, _) => [EVEX_Vmovdqu8_xmm_k1z_xmmm128, EVEX_Vmovdqu8_xmmm128_k1z_xmm],
        (2, 16) => [EVEX_Vmovdqu16_xmm_k1z_xmmm128, EVEX_Vmovdqu16_xmmm128_k1z_xmm],
        (2, _) => [EVEX_Vmovdqu16_ymm_k1z_ymmm256, EVEX_Vmovdqu16_ymmm256_k1z_ymm],
        (4, 32) => [EVEX_Vmovdqu32_ymm_k1z_ymmm256, EVEX_Vmovdqu32_ymmm256_k1z_ymm],
        (4, _) => [EVEX_Vmovdqu32_zmm_k1z_zmmm512, EVEX_Vmovdqu32_zmmm512_k1z_zmm],
        _ => [EVEX_Vmovdqu64_zmm_k1z_zmmm512, EVEX_Vmovdqu64_zmmm512_k1z_zmm],
    }
}

pub struct Avx512<'a> {
    to: &'a mut Assembler,
    lanes: usize,
    /// Whether some lanes may have no element.
    is_partial: bool,
}

impl Ops for Avx512<'_> {
    const BYTES: usize = 64;
    const FIRST: Register = Register::ZMM0;
    const REGISTERS: usize = 30;
    const LOAD: Code = EVEX_Vmovdqu64_zmm_k1z_zmmm512;
    const STORE: Code = EVEX_Vmovdqu64_zmmm512_k1z_zmm;

    fn assembler(&mut self) -> &mut Assembler {
        self.to
    }

    fn load(&mut self, out: Register, from: MemoryOperand, dtype: DType, is_splat: bool) {
        let bytes = self.lanes * dtype.size();
        match (is_splat, dtype.size()) {
            (true, 1) => emit!(self.to, EVEX_Vpbroadcastb_zmm_k1z_xmmm8, out, from),
            (true, 2) => emit!(self.to, EVEX_Vpbroadcastw_zmm_k1z_xmmm16, out, from),
            (true, 4) => emit!(self.to, EVEX_Vpbroadcastd_zmm_k1z_xmmm32, out, from),
            (true, _) => emit!(self.to, EVEX_Vpbroadcastq_zmm_k1z_xmmm64, out, from),
            (false, size) => {
                self.mask_access(true);
                emit!(self.to, [moves(size, bytes, self.is_partial)[0]], low(out, bytes), from);
            }
        }
        if dtype == Bool {
            emit!(self.to, EVEX_Vptestmb_kr_k1_xmm_xmmm128, K, low(out, 16), low(out, 16));
            self.mask_to_vector(out);
        }
    }

    fn store(&mut self, into: MemoryOperand, mut value: Register, dtype: DType) {
        if dtype == Bool {
            self.vector_to_mask(value);
            let ones = self.to.constant(u64::MAX / 0xFF, 8);
            self.to.mask_next(K, true);
            emit!(self.to, EVEX_Vmovdqu8_xmm_k1z_xmmm128, low(S, 16), ones);
            value = S;
        }
        let bytes = self.lanes * dtype.size();
        self.mask_access(false);
        emit!(self.to, [moves(dtype.size(), bytes, self.is_partial)[1]], into, low(value, bytes));
    }

    fn map(&mut self, op: MapOp, dtype: DType, out: Register, [a, b, c]: [Register; 3]) {
        match op {
            MapOp::Copy | MapOp::ToBits | MapOp::FromBits => self.copy(out, a),
            MapOp::Select => {
                self.vector_to_mask(a);
                self.to.mask_next(K, false);
                emit!(
                    self.to,
                    [by_size(if dtype == Bool { self.mask_size() } else { dtype.size() }, BLEND)],
                    out,
                    c,
                    b
                );
            }
            MapOp::And => emit!(self.to, [AND], out, a, b),
            MapOp::Or => emit!(self.to, [OR], out, a, b),
            MapOp::Xor => emit!(self.to, [XOR], out, a, b),
            MapOp::Not => emit!(self.to, [XOR], out, a, self.to.constant(u64::MAX, 8)),
            MapOp::Eq | MapOp::Ne | MapOp::Lt | MapOp::Le => self.compare(op, dtype, out, [a, b]),
            _ if dtype.is_float() => self.float_map(op, dtype.size(), out, [a, b, c]),
            _ => self.integer_map(op, dtype, out, [a, b, c]),
        }
    }

    fn cast(&mut self, from: DType, into: DType, out: Register, a: Register) {
        let to = &mut *self.to;
        match (from, into) {
            (Bool, _) => {
                self.vector_to_mask(a);
                let one = self.to.constant(one(into), into.size());
                self.to.mask_next(K, true);
                emit!(self.to, [by_size(into.size(), MOVE)], out, one);
            }
            (_, Bool) => {
                emit!(to, [XOR], S, S, S);
                self.compare(MapOp::Ne, from, out, [a, S]);
            }
            (F32, F64) => emit!(to, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae, out, half(a)),
            (F64, F32) => emit!(to, EVEX_Vcvtpd2ps_ymm_k1z_zmmm512b64_er, half(out), a),
            (I32, F32) => emit!(to, EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er, out, a),
            (U32, F32) => emit!(to, EVEX_Vcvtudq2ps_zmm_k1z_zmmm512b32_er, out, a),
            (I64, F32) => emit!(to, EVEX_Vcvtqq2ps_ymm_k1z_zmmm512b64_er, half(out), a),
            (I32, F64) => emit!(to, EVEX_Vcvtdq2pd_zmm_k1z_ymmm256b32_er, out, half(a)),
            (U32, F64) => emit!(to, EVEX_Vcvtudq2pd_zmm_k1z_ymmm256b32_er, out, half(a)),
            (I64, F64) => emit!(to, EVEX_Vcvtqq2pd_zmm_k1z_zmmm512b64_er, out, a),
            (U64, F64) => emit!(to, EVEX_Vcvtuqq2pd_zmm_k1z_zmmm512b64_er, out, a),
            (F32 | F64, I32 | I64) => self.float_to_integer(from, into, out, a),
            (F16, F32) => emit!(to, EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae, out, half(a)),
            (F32, F16) => emit!(to, EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae, half(out), a, NEAREST),
            (BF16, F32) => {
                emit!(to, EVEX_Vpmovzxwd_zmm_k1z_ymmm256, out, half(a));
                emit!(to, EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8, out, out, 16);
            }
            (F32, BF16) => self.single_to_bf16(out, a),
            (I32, I64 | U64) => emit!(to, EVEX_Vpmovsxdq_zmm_k1z_ymmm256, out, half(a)),
            (U32, I64 | U64) => emit!(to, EVEX_Vpmovzxdq_zmm_k1z_ymmm256, out, half(a)),
            (I64 | U64, I32 | U32) => emit!(to, EVEX_Vpmovqd_ymmm256_k1z_zmm, half(out), a),
            _ => self.copy(out, a),
        }
    }
}

impl<'a> Avx512<'a> {
    pub fn new(to: &'a mut Assembler, lanes: usize, is_partial: bool) -> Avx512<'a> {
        Avx512 { to, lanes, is_partial }
    }

    fn float_map(&mut self, op: MapOp, size: usize, out: Register, [a, b, c]: [Register; 3]) {
        let pick = |single, double| by_size(size, [single, double]);
        let round = pick(EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae, EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae);
        let to = &mut *self.to;
        let mut binary = |single, double| emit!(to, [pick(single, double)], out, a, b);
        match op {
            MapOp::Add => binary(EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er),
            MapOp::Sub => binary(EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er),
            MapOp::Mul => binary(EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er),
            MapOp::Div => binary(EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er),
            MapOp::Sqrt => {
                emit!(to, [pick(EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er, EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er)], out, a);
            }
            MapOp::Round => emit!(to, [round], out, a, NEAREST),
            MapOp::Floor => emit!(to, [round], out, a, DOWN),
            MapOp::Ceil => emit!(to, [round], out, a, UP),
            MapOp::Trunc => emit!(to, [round], out, a, TOWARD_ZERO),
            MapOp::Neg => emit!(to, [XOR], out, a, to.constant(sign_bit(size), size)),
            MapOp::Abs => emit!(to, [AND], out, a, to.constant(!sign_bit(size), size)),
            MapOp::CopySign => {
                emit!(to, [AND], S, a, to.constant(!sign_bit(size), size));
                emit!(to, [AND], T, b, to.constant(sign_bit(size), size));
                emit!(to, [OR], out, S, T);
            }
            MapOp::MulAdd if out == a || out == b => {
                let code = pick(EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er);
                emit!(to, [code], out, if out == a { b } else { a }, c);
            }
            MapOp::MulAdd => {
                let code = pick(EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er);
                self.copy(out, c);
                emit!(self.to, [code], out, a, b);
            }
            // The instruction gives b if either is NaN or both are zeros, which is then put right.
            MapOp::Maximum | MapOp::Minimum => {
                let (code, tie) = match op {
                    MapOp::Maximum => (
                        pick(EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae, EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae),
                        pick(EVEX_Vpandd_zmm_k1z_zmm_zmmm512b32, AND),
                    ),
                    _ => (
                        pick(EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae, EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae),
                        pick(EVEX_Vpord_zmm_k1z_zmm_zmmm512b32, OR),
                    ),
                };
                emit!(to, [code], S, a, b);
                emit!(to, [by_size(size, COMPARE_FLOATS)], K, a, b, EQUAL);
                to.mask_next(K, false);
                emit!(to, [tie], S, a, b);
                emit!(to, [by_size(size, COMPARE_FLOATS)], K, a, a, UNORDERED);
                to.mask_next(K, false);
                emit!(to, [by_size(size, BLEND)], out, S, a);
            }
            _ => unreachable!("no routine has {op:?} for floats"),
        }
    }

    fn integer_map(&mut self, op: MapOp, dtype: DType, out: Register, [a, b, c]: [Register; 3]) {
        let (size, is_signed) = (dtype.size(), matches!(dtype, I32 | I64));
        let to = &mut *self.to;
        let codes = match op {
            MapOp::Add => ADD,
            MapOp::Sub => SUBTRACT,
            MapOp::Mul => MULTIPLY,
            MapOp::ShiftLeft => [EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpsllvq_zmm_k1z_zmm_zmmm512b64],
            MapOp::ShiftRight if is_signed => {
                [EVEX_Vpsravd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpsravq_zmm_k1z_zmm_zmmm512b64]
            }
            MapOp::ShiftRight => [EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpsrlvq_zmm_k1z_zmm_zmmm512b64],
            MapOp::Maximum if is_signed => [EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpmaxsq_zmm_k1z_zmm_zmmm512b64],
            MapOp::Maximum => [EVEX_Vpmaxud_zmm_k1z_zmm_zmmm512b32, EVEX_Vpmaxuq_zmm_k1z_zmm_zmmm512b64],
            MapOp::Minimum if is_signed => [EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpminsq_zmm_k1z_zmm_zmmm512b64],
            MapOp::Minimum => [EVEX_Vpminud_zmm_k1z_zmm_zmmm512b32, EVEX_Vpminuq_zmm_k1z_zmm_zmmm512b64],
            MapOp::MulAdd => {
                emit!(to, [by_size(size, MULTIPLY)], S, a, b);
                return emit!(to, [by_size(size, ADD)], out, S, c);
            }
            MapOp::Neg => {
                emit!(to, [XOR], S, S, S);
                return emit!(to, [by_size(size, SUBTRACT)], out, S, a);
            }
            MapOp::Abs => {
                let code = by_size(size, [EVEX_Vpabsd_zmm_k1z_zmmm512b32, EVEX_Vpabsq_zmm_k1z_zmmm512b64]);
                return emit!(to, [code], out, a);
            }
            _ => unreachable!("no routine has {op:?} for {dtype}"),
        };
        emit!(to, [by_size(size, codes)], out, a, b);
    }

    fn compare(&mut self, op: MapOp, dtype: DType, out: Register, [a, b]: [Register; 2]) {
        let codes = match dtype {
            F32 | F64 => COMPARE_FLOATS,
            I32 | I64 => [EVEX_Vpcmpd_kr_k1_zmm_zmmm512b32_imm8, EVEX_Vpcmpq_kr_k1_zmm_zmmm512b64_imm8],
            _ => [EVEX_Vpcmpud_kr_k1_zmm_zmmm512b32_imm8, EVEX_Vpcmpuq_kr_k1_zmm_zmmm512b64_imm8],
        };
        emit!(self.to, [by_size(dtype.size(), codes)], K, a, b, predicate::of(op));
        self.mask_to_vector(out);
    }

    /// The instruction gives the least integer for NaN and for any overflow. The cast gives 0, and saturates.
    fn float_to_integer(&mut self, from: DType, into: DType, out: Register, a: Register) {
        let (code, converted) = match (from, into) {
            (F32, _) => (EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae, S),
            (_, I32) => (EVEX_Vcvttpd2dq_ymm_k1z_zmmm512b64_sae, half(S)),
            _ => (EVEX_Vcvttpd2qq_zmm_k1z_zmmm512b64_sae, S),
        };
        let (to, compare) = (&mut *self.to, by_size(from.size(), COMPARE_FLOATS));
        let too_large = sign_bit(into.size()) as f64;
        let too_large = if from == F32 { (too_large as f32).to_bits().into() } else { too_large.to_bits() };
        emit!(to, [compare], K, a, a, ORDERED);
        to.mask_next(K, true);
        emit!(to, [code], converted, a);
        emit!(to, [compare], K, a, to.constant(too_large, from.size()), GREATER_OR_EQUAL);
        let greatest = to.constant(!sign_bit(into.size()), into.size());
        to.mask_next(K, false);
        emit!(to, [by_size(into.size(), BLEND)], out, S, greatest);
    }

    /// Adds just under half a unit, and the last bit that is kept, so that ties go to even. A NaN is made quiet instead.
    fn single_to_bf16(&mut self, out: Register, a: Register) {
        let to = &mut *self.to;
        emit!(to, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8, S, a, 16);
        emit!(to, [AND], S, S, to.constant(1, 4));
        emit!(to, [ADD[0]], S, S, to.constant(0x7FFF, 4));
        emit!(to, [ADD[0]], S, S, a);
        emit!(to, [COMPARE_FLOATS[0]], K, a, a, UNORDERED);
        let quiet = to.constant(1 << 22, 4);
        to.mask_next(K, false);
        emit!(to, EVEX_Vpord_zmm_k1z_zmm_zmmm512b32, S, a, quiet);
        emit!(to, EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8, S, S, 16);
        emit!(to, EVEX_Vpmovdw_ymmm256_k1z_zmm, half(out), S);
    }

    /// Keeps the next load or store to the lanes that have elements.
    fn mask_access(&mut self, is_load: bool) {
        if self.is_partial {
            self.to.mask_next(ACTIVE, is_load);
        }
    }

    /// The bytes in each element of a vector of `Bool`s.
    fn mask_size(&self) -> usize {
        Self::BYTES / self.lanes
    }

    fn mask_to_vector(&mut self, out: Register) {
        emit!(self.to, [by_size(self.mask_size(), [EVEX_Vpmovm2d_zmm_kr, EVEX_Vpmovm2q_zmm_kr])], out, K);
    }

    fn vector_to_mask(&mut self, bools: Register) {
        emit!(self.to, [by_size(self.mask_size(), [EVEX_Vpmovd2m_kr_zmm, EVEX_Vpmovq2m_kr_zmm])], K, bools);
    }

    fn copy(&mut self, out: Register, a: Register) {
        if out != a {
            emit!(self.to, EVEX_Vmovaps_zmm_k1z_zmmm512, out, a);
        }
    }
}
