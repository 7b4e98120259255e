//! The AVX2 instructions for each load, store, op and cast.

use iced_x86::Code::{self, *};
use iced_x86::{MemoryOperand, Register};
use latens_ir::DType::{self, BF16, Bool, F16, F32, F64, I32, I64, U32, U64};
use latens_ir::MapOp;

use super::assembler::predicate::{self, GREATER_OR_EQUAL, ORDERED, UNORDERED};
use super::assembler::rounding::{DOWN, NEAREST, TOWARD_ZERO, UP};
use super::assembler::{Assembler, by_size, emit, one, sign_bit};
use super::pass::Ops;

/// The scratch registers.
const S: Register = Register::YMM14;
const T: Register = Register::YMM15;

const AND: Code = VEX_Vpand_ymm_ymm_ymmm256;
const AND_NOT: Code = VEX_Vpandn_ymm_ymm_ymmm256;
const OR: Code = VEX_Vpor_ymm_ymm_ymmm256;
const XOR: Code = VEX_Vpxor_ymm_ymm_ymmm256;

/// Whether a routine can do `op` on operands of `dtype`.
pub fn has_map(op: MapOp, dtype: DType) -> bool {
    use MapOp::*;
    let is_float = matches!(dtype, F32 | F64);
    let is_integer = matches!(dtype, I32 | U32 | I64 | U64);
    match op {
        Copy | Select => is_float || is_integer || dtype == Bool,
        Add | Sub | Mul | MulAdd | Neg | Maximum | Minimum | Eq | Ne | Lt | Le => is_float || is_integer,
        Div | Sqrt | Floor | Ceil | Round | Trunc | CopySign | ToBits => is_float,
        Abs => is_float || dtype == I32,
        And | Or | Xor | Not => is_integer || dtype == Bool,
        ShiftLeft | ShiftRight | FromBits => is_integer,
        _ => false,
    }
}

pub fn has_cast(from: DType, to: DType) -> bool {
    matches!(
        (from, to),
        (Bool | I32 | U32 | I64 | U64, I32 | U32 | I64 | U64)
            | (I32 | U32 | I64 | U64 | F32 | F64, Bool)
            | (Bool | I32 | F64 | F16 | BF16, F32)
            | (Bool | I32 | I64 | F32, F64)
            | (F32, F16 | BF16)
            | (F32 | F64, I32)
    )
}

/// The lower half of a register.
fn low(register: Register) -> Register {
    Register::XMM0 + (register as u32 - Register::YMM0 as u32)
}

fn compare_floats(size: usize) -> Code {
    by_size(size, [VEX_Vcmpps_ymm_ymm_ymmm256_imm8, VEX_Vcmppd_ymm_ymm_ymmm256_imm8])
}

fn blend(size: usize) -> Code {
    by_size(size, [VEX_Vblendvps_ymm_ymm_ymmm256_ymm, VEX_Vblendvpd_ymm_ymm_ymmm256_ymm])
}

fn greater(size: usize) -> Code {
    by_size(size, [VEX_Vpcmpgtd_ymm_ymm_ymmm256, VEX_Vpcmpgtq_ymm_ymm_ymmm256])
}

pub struct Avx2<'a> {
    to: &'a mut Assembler,
    /// The bytes in each element of a mask.
    mask_size: usize,
    /// The elements that a vector is loaded with: a power of two.
    elements: usize,
}

impl<'a> Avx2<'a> {
    pub fn new(to: &'a mut Assembler, lanes: usize, elements: usize) -> Avx2<'a> {
        Avx2 { to, mask_size: Self::BYTES / lanes, elements }
    }
}

impl Ops for Avx2<'_> {
    const BYTES: usize = 32;
    const FIRST: Register = Register::YMM0;
    const REGISTERS: usize = 14;
    const LOAD: Code = VEX_Vmovups_ymm_ymmm256;
    const STORE: Code = VEX_Vmovups_ymmm256_ymm;

    fn assembler(&mut self) -> &mut Assembler {
        self.to
    }

    fn load(&mut self, out: Register, from: MemoryOperand, dtype: DType, is_splat: bool) {
        let elements = if is_splat { 1 } else { self.elements };
        match elements * dtype.size() {
            1 => emit!(self.to, VEX_Vpbroadcastb_ymm_xmmm8, out, from),
            2 => emit!(self.to, VEX_Vpbroadcastw_ymm_xmmm16, out, from),
            4 => emit!(self.to, VEX_Vbroadcastss_ymm_m32, out, from),
            8 => emit!(self.to, VEX_Vbroadcastsd_ymm_m64, out, from),
            16 => emit!(self.to, VEX_Vmovups_xmm_xmmm128, low(out), from),
            _ => emit!(self.to, VEX_Vmovups_ymm_ymmm256, out, from),
        }
        if dtype == Bool {
            let extend = by_size(self.mask_size, [VEX_Vpmovzxbd_ymm_xmmm64, VEX_Vpmovzxbq_ymm_xmmm32]);
            emit!(self.to, [extend], out, low(out));
            emit!(self.to, [greater(self.mask_size)], out, out, self.to.constant(0, 8));
        }
    }

    fn store(&mut self, into: MemoryOperand, mut value: Register, dtype: DType) {
        if dtype == Bool {
            let mask = self.mask_for(4, value);
            emit!(self.to, VEX_Vextracti128_xmmm128_ymm_imm8, low(T), mask, 1);
            emit!(self.to, VEX_Vpackssdw_xmm_xmm_xmmm128, low(S), low(mask), low(T));
            emit!(self.to, VEX_Vpacksswb_xmm_xmm_xmmm128, low(S), low(S), low(S));
            emit!(self.to, VEX_Vpabsb_xmm_xmmm128, low(S), low(S));
            value = S;
        }
        match self.elements * dtype.size() {
            1 => emit!(self.to, VEX_Vpextrb_r32m8_xmm_imm8, into, low(value), 0),
            2 => emit!(self.to, VEX_Vpextrw_r32m16_xmm_imm8, into, low(value), 0),
            4 => emit!(self.to, VEX_Vmovss_m32_xmm, into, low(value)),
            8 => emit!(self.to, VEX_Vmovsd_m64_xmm, into, low(value)),
            16 => emit!(self.to, VEX_Vmovups_xmmm128_xmm, into, low(value)),
            _ => emit!(self.to, VEX_Vmovups_ymmm256_ymm, into, value),
        }
    }

    fn map(&mut self, op: MapOp, dtype: DType, out: Register, [a, b, c]: [Register; 3]) {
        let size = if dtype == Bool { self.mask_size } else { dtype.size() };
        match op {
            MapOp::Copy | MapOp::ToBits | MapOp::FromBits => self.copy(out, a),
            MapOp::Select => {
                let mask = self.mask_for(size, a);
                emit!(self.to, [blend(size)], out, c, b, mask);
            }
            MapOp::And => emit!(self.to, [AND], out, a, b),
            MapOp::Or => emit!(self.to, [OR], out, a, b),
            MapOp::Xor => emit!(self.to, [XOR], out, a, b),
            MapOp::Not => self.not(out, a),
            MapOp::Eq | MapOp::Ne | MapOp::Lt | MapOp::Le => self.compare(op, dtype, out, [a, b]),
            _ if dtype.is_float() => self.float_map(op, size, out, [a, b, c]),
            _ => self.integer_map(op, dtype, out, [a, b, c]),
        }
    }

    fn cast(&mut self, from: DType, into: DType, out: Register, a: Register) {
        let to = &mut *self.to;
        match (from, into) {
            (Bool, _) => {
                let mask = self.mask_for(into.size(), a);
                emit!(self.to, [AND], out, mask, self.to.constant(one(into), into.size()));
            }
            (_, Bool) => {
                emit!(to, [XOR], S, S, S);
                self.compare(MapOp::Ne, from, out, [a, S]);
            }
            (F32, F64) => emit!(to, VEX_Vcvtps2pd_ymm_xmmm128, out, low(a)),
            (F64, F32) => emit!(to, VEX_Vcvtpd2ps_xmm_ymmm256, low(out), a),
            (I32, F32) => emit!(to, VEX_Vcvtdq2ps_ymm_ymmm256, out, a),
            (I32, F64) => emit!(to, VEX_Vcvtdq2pd_ymm_xmmm128, out, low(a)),
            (I64, F64) => self.long_to_double(out, a),
            (F32 | F64, I32) => self.float_to_integer(from, out, a),
            (F16, F32) => emit!(to, VEX_Vcvtph2ps_ymm_xmmm128, out, low(a)),
            (F32, F16) => emit!(to, VEX_Vcvtps2ph_xmmm128_ymm_imm8, low(out), a, NEAREST),
            (BF16, F32) => {
                emit!(to, VEX_Vpmovzxwd_ymm_xmmm128, out, low(a));
                emit!(to, VEX_Vpslld_ymm_ymm_imm8, out, out, 16);
            }
            (F32, BF16) => self.single_to_bf16(out, a),
            (I32, I64 | U64) => emit!(to, VEX_Vpmovsxdq_ymm_xmmm128, out, low(a)),
            (U32, I64 | U64) => emit!(to, VEX_Vpmovzxdq_ymm_xmmm128, out, low(a)),
            (I64 | U64, I32 | U32) => self.truncate(out, a),
            _ => self.copy(out, a),
        }
    }
}

impl Avx2<'_> {
    fn float_map(&mut self, op: MapOp, size: usize, out: Register, [a, b, c]: [Register; 3]) {
        let pick = |single, double| by_size(size, [single, double]);
        let round = pick(VEX_Vroundps_ymm_ymmm256_imm8, VEX_Vroundpd_ymm_ymmm256_imm8);
        let to = &mut *self.to;
        match op {
            MapOp::Add => emit!(to, [pick(VEX_Vaddps_ymm_ymm_ymmm256, VEX_Vaddpd_ymm_ymm_ymmm256)], out, a, b),
            MapOp::Sub => emit!(to, [pick(VEX_Vsubps_ymm_ymm_ymmm256, VEX_Vsubpd_ymm_ymm_ymmm256)], out, a, b),
            MapOp::Mul => emit!(to, [pick(VEX_Vmulps_ymm_ymm_ymmm256, VEX_Vmulpd_ymm_ymm_ymmm256)], out, a, b),
            MapOp::Div => emit!(to, [pick(VEX_Vdivps_ymm_ymm_ymmm256, VEX_Vdivpd_ymm_ymm_ymmm256)], out, a, b),
            MapOp::Sqrt => emit!(to, [pick(VEX_Vsqrtps_ymm_ymmm256, VEX_Vsqrtpd_ymm_ymmm256)], out, a),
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
                let code = pick(VEX_Vfmadd213ps_ymm_ymm_ymmm256, VEX_Vfmadd213pd_ymm_ymm_ymmm256);
                emit!(to, [code], out, if out == a { b } else { a }, c);
            }
            MapOp::MulAdd => {
                self.copy(out, c);
                emit!(self.to, [pick(VEX_Vfmadd231ps_ymm_ymm_ymmm256, VEX_Vfmadd231pd_ymm_ymm_ymmm256)], out, a, b);
            }
            // The instruction gives its second operand if either is NaN or both are zeros, so it is done both ways.
            MapOp::Minimum => {
                let min = pick(VEX_Vminps_ymm_ymm_ymmm256, VEX_Vminpd_ymm_ymm_ymmm256);
                emit!(to, [min], S, a, b);
                emit!(to, [min], T, b, a);
                emit!(to, [OR], out, S, T);
            }
            MapOp::Maximum => {
                let max = pick(VEX_Vmaxps_ymm_ymm_ymmm256, VEX_Vmaxpd_ymm_ymm_ymmm256);
                emit!(to, [max], S, a, b);
                emit!(to, [max], T, b, a);
                emit!(to, [AND], S, S, T);
                emit!(to, [compare_floats(size)], T, a, b, UNORDERED);
                emit!(to, [OR], out, S, T);
            }
            _ => unreachable!("no routine has {op:?} for floats"),
        }
    }

    fn integer_map(&mut self, op: MapOp, dtype: DType, out: Register, [a, b, c]: [Register; 3]) {
        let size = dtype.size();
        let pick = |narrow, wide| by_size(size, [narrow, wide]);
        let add = pick(VEX_Vpaddd_ymm_ymm_ymmm256, VEX_Vpaddq_ymm_ymm_ymmm256);
        let subtract = pick(VEX_Vpsubd_ymm_ymm_ymmm256, VEX_Vpsubq_ymm_ymm_ymmm256);
        let to = &mut *self.to;
        match op {
            MapOp::Add => emit!(to, [add], out, a, b),
            MapOp::Sub => emit!(to, [subtract], out, a, b),
            MapOp::Mul => self.multiply_integers(size, out, [a, b]),
            MapOp::MulAdd => {
                self.multiply_integers(size, S, [a, b]);
                emit!(self.to, [add], out, S, c);
            }
            MapOp::Neg => {
                emit!(to, [XOR], S, S, S);
                emit!(to, [subtract], out, S, a);
            }
            MapOp::Abs => emit!(to, VEX_Vpabsd_ymm_ymmm256, out, a),
            MapOp::ShiftLeft => emit!(to, [pick(VEX_Vpsllvd_ymm_ymm_ymmm256, VEX_Vpsllvq_ymm_ymm_ymmm256)], out, a, b),
            MapOp::ShiftRight if dtype == I32 => emit!(to, VEX_Vpsravd_ymm_ymm_ymmm256, out, a, b),
            // Only an unsigned shift exists, so a negative number is inverted before it and after it.
            MapOp::ShiftRight if dtype == I64 => {
                emit!(to, [XOR], S, S, S);
                emit!(to, [greater(size)], S, S, a);
                emit!(to, [XOR], T, a, S);
                emit!(to, VEX_Vpsrlvq_ymm_ymm_ymmm256, T, T, b);
                emit!(to, [XOR], out, T, S);
            }
            MapOp::ShiftRight => emit!(to, [pick(VEX_Vpsrlvd_ymm_ymm_ymmm256, VEX_Vpsrlvq_ymm_ymm_ymmm256)], out, a, b),
            MapOp::Maximum | MapOp::Minimum => {
                self.is_greater(dtype, S, [a, b]);
                let [if_not, if_so] = if op == MapOp::Maximum { [b, a] } else { [a, b] };
                emit!(self.to, [blend(size)], out, if_not, if_so, S);
            }
            _ => unreachable!("no routine has {op:?} for {dtype}"),
        }
    }

    fn multiply_integers(&mut self, size: usize, out: Register, [a, b]: [Register; 2]) {
        let to = &mut *self.to;
        if size == 4 {
            return emit!(to, VEX_Vpmulld_ymm_ymm_ymmm256, out, a, b);
        }
        // From the three products of halves that reach the low 64 bits.
        for (product, high, other) in [(S, a, b), (T, b, a)] {
            emit!(to, VEX_Vpsrlq_ymm_ymm_imm8, product, high, 32);
            emit!(to, VEX_Vpmuludq_ymm_ymm_ymmm256, product, product, other);
        }
        emit!(to, VEX_Vpaddq_ymm_ymm_ymmm256, S, S, T);
        emit!(to, VEX_Vpsllq_ymm_ymm_imm8, S, S, 32);
        emit!(to, VEX_Vpmuludq_ymm_ymm_ymmm256, T, a, b);
        emit!(to, VEX_Vpaddq_ymm_ymm_ymmm256, out, S, T);
    }

    fn compare(&mut self, op: MapOp, dtype: DType, out: Register, [a, b]: [Register; 2]) {
        let size = dtype.size();
        if dtype.is_float() {
            emit!(self.to, [compare_floats(size)], out, a, b, predicate::of(op));
        } else {
            let equal = by_size(size, [VEX_Vpcmpeqd_ymm_ymm_ymmm256, VEX_Vpcmpeqq_ymm_ymm_ymmm256]);
            match op {
                MapOp::Eq | MapOp::Ne => emit!(self.to, [equal], out, a, b),
                MapOp::Lt => self.is_greater(dtype, out, [b, a]),
                _ => self.is_greater(dtype, out, [a, b]),
            }
            if matches!(op, MapOp::Ne | MapOp::Le) {
                self.not(out, out);
            }
        }
        if size < self.mask_size {
            emit!(self.to, VEX_Vpmovsxdq_ymm_xmmm128, out, low(out));
        }
    }

    /// A mask as wide as the integers. The instruction is for signed ones, so the others have their top bits flipped.
    fn is_greater(&mut self, dtype: DType, out: Register, [a, b]: [Register; 2]) {
        let size = dtype.size();
        if matches!(dtype, I32 | I64) {
            return emit!(self.to, [greater(size)], out, a, b);
        }
        let top = self.to.constant(sign_bit(size), size);
        emit!(self.to, [XOR], S, a, top);
        emit!(self.to, [XOR], T, b, top);
        emit!(self.to, [greater(size)], out, S, T);
    }

    /// Each half becomes the low bits of a float. Taking away their offsets is exact, and their sum rounds once.
    fn long_to_double(&mut self, out: Register, a: Register) {
        let to = &mut *self.to;
        let [low_offset, high_offset, bias] = [52, 84, 63].map(|exponent| (1_u128 << exponent) as f64);
        emit!(to, VEX_Vpblendd_ymm_ymm_ymmm256_imm8, S, a, to.constant(low_offset.to_bits(), 8), 0b1010_1010);
        emit!(to, VEX_Vpsrlq_ymm_ymm_imm8, T, a, 32);
        emit!(to, [XOR], T, T, to.constant(high_offset.to_bits() | sign_bit(4), 8));
        emit!(to, VEX_Vsubpd_ymm_ymm_ymmm256, T, T, to.constant((high_offset + bias + low_offset).to_bits(), 8));
        emit!(to, VEX_Vaddpd_ymm_ymm_ymmm256, out, T, S);
    }

    /// The instruction gives the least integer for NaN and for any overflow. The cast gives 0, and saturates.
    fn float_to_integer(&mut self, from: DType, out: Register, a: Register) {
        let to = &mut *self.to;
        emit!(to, [compare_floats(from.size())], S, a, a, ORDERED);
        emit!(to, [AND], S, S, a);
        if from == F64 {
            emit!(to, VEX_Vminpd_ymm_ymm_ymmm256, S, S, to.constant(f64::from(i32::MAX).to_bits(), 8));
            return emit!(to, VEX_Vcvttpd2dq_xmm_ymmm256, low(out), S);
        }
        let too_large = to.constant((-(i32::MIN as f32)).to_bits().into(), 4);
        emit!(to, [compare_floats(4)], T, S, too_large, GREATER_OR_EQUAL);
        emit!(to, VEX_Vcvttps2dq_ymm_ymmm256, S, S);
        emit!(to, [XOR], out, S, T);
    }

    /// Adds just under half a unit, and the last bit that is kept, so that ties go to even. A NaN is made quiet instead.
    fn single_to_bf16(&mut self, out: Register, a: Register) {
        let to = &mut *self.to;
        emit!(to, VEX_Vpsrld_ymm_ymm_imm8, S, a, 16);
        emit!(to, [AND], S, S, to.constant(1, 4));
        emit!(to, VEX_Vpaddd_ymm_ymm_ymmm256, S, S, to.constant(0x7FFF, 4));
        emit!(to, [compare_floats(4)], T, a, a, UNORDERED);
        emit!(to, [AND_NOT], S, T, S);
        emit!(to, VEX_Vpaddd_ymm_ymm_ymmm256, S, S, a);
        emit!(to, [AND], T, T, to.constant(1 << 22, 4));
        emit!(to, [OR], S, S, T);
        emit!(to, VEX_Vpsrld_ymm_ymm_imm8, S, S, 16);
        emit!(to, VEX_Vextracti128_xmmm128_ymm_imm8, low(T), S, 1);
        emit!(to, VEX_Vpackusdw_xmm_xmm_xmmm128, low(out), low(S), low(T));
    }

    /// A mask for elements of `size` bytes. It may be in a scratch register.
    fn mask_for(&mut self, size: usize, mask: Register) -> Register {
        if size == self.mask_size {
            return mask;
        }
        self.truncate(S, mask);
        S
    }

    /// The low halves of four 64-bit elements.
    fn truncate(&mut self, out: Register, a: Register) {
        emit!(self.to, VEX_Vextracti128_xmmm128_ymm_imm8, low(T), a, 1);
        emit!(self.to, VEX_Vshufps_xmm_xmm_xmmm128_imm8, low(out), low(a), low(T), 0b1000_1000);
    }

    fn not(&mut self, out: Register, a: Register) {
        emit!(self.to, [XOR], out, a, self.to.constant(u64::MAX, 8));
    }

    fn copy(&mut self, out: Register, a: Register) {
        if out != a {
            emit!(self.to, VEX_Vmovaps_ymm_ymmm256, out, a);
        }
    }
}
