//! QR of matrices that are not wide. A very tall one is cut into blocks of rows, whose Rs are stacked and factorised
//! again (TSQR, Demmel et al. 2012). That keeps sums short, fills a device with few columns, and stays within the
//! rows that cuSOLVER can count.

use latens_ir::factor::{Factor, Factoring};

use super::dither::lower_dithered;
use super::scaling::power_of_two;
use super::stack::{ROWS, factorise, is_on_gpu};
use crate::{Result, Tensor};

/// The elements of a block that a GPU keeps in shared memory, in either dtype.
const SHARED_ELEMENTS: usize = 4096;
/// Its rows, at most: each thread adds up a 32nd of them one by one.
const MAX_SHARED_ROWS: usize = 1024;
/// The size of cuSOLVER's workspace overflows from about 2^24 rows.
const MAX_LIBRARY_ROWS: usize = 1 << 21;
/// A panel of this many rows fits in a core's cache.
const CACHED_ROWS: usize = 4096;
/// On the CPU, a sum of so many equal terms stays well within the bound on the error.
const MAX_UNDITHERED_ROWS: usize = 128;

/// Q and R of a stack of finite matrices, given the largest size in each column. Scaling a column changes no bit of Q.
pub fn qr_of_tall(x: &Tensor, column_peaks: &Tensor) -> Result<[Tensor; 2]> {
    let units = power_of_two(column_peaks)?;
    let [q, r] = by_blocks(&(x / &units).checked()?)?;
    Ok([q, (r * units).checked()?])
}

/// The most rows in a block. It is at least 4 times the columns, so that each round leaves fewer rows.
fn block_rows(x: &Tensor, columns: usize) -> usize {
    let shared_rows = (SHARED_ELEMENTS / columns).min(MAX_SHARED_ROWS);
    match is_on_gpu(x) {
        true if shared_rows >= 4 * columns => shared_rows,
        true => MAX_LIBRARY_ROWS,
        // The later rounds then add at most an eighth.
        false => CACHED_ROWS.max(16 * columns),
    }
}

fn by_blocks(x: &Tensor) -> Result<[Tensor; 2]> {
    let [batch, rows, columns] = x.dims()?;
    let blocks = if x.size()? == 0 { 1 } else { rows.div_ceil(block_rows(x, columns)) };
    if blocks == 1 {
        let task = Factoring { factor: Factor::Qr, dtype: x.dtype(), batch, rows, columns };
        return match is_on_gpu(x) {
            true if !task.is_small() => by_cusolver(x),
            false if rows > MAX_UNDITHERED_ROWS => reflected(&lower_dithered(x)?),
            _ => reflected(x),
        };
    }
    // The rows that are left over join the next round as they are.
    let height = rows / blocks;
    let spare = rows % blocks;
    let stacked = blocks * columns;
    let [block_qs, block_rs] =
        by_blocks(&x.narrow(ROWS, 0, rows - spare)?.reshaped(&[batch * blocks, height, columns])?)?;
    let next = [block_rs.reshaped(&[batch, stacked, columns])?, x.narrow(ROWS, rows - spare, spare)?];
    let [next_q, r] = by_blocks(&joined(next)?)?;
    let shares = next_q.narrow(ROWS, 0, stacked)?.reshaped(&[batch * blocks, columns, columns])?;
    let q =
        [block_qs.matmul(&shares)?.reshaped(&[batch, rows - spare, columns])?, next_q.narrow(ROWS, stacked, spare)?];
    Ok([joined(q)?, r])
}

fn reflected(x: &Tensor) -> Result<[Tensor; 2]> {
    let [q, r] = factorise(Factor::Qr, &[&x.matrix_transpose()?.contiguous()?])?.parts;
    Ok([q, r.triu(0)?])
}

/// cuSOLVER adds a column's terms one by one. Equal terms all round the same way, so R's error grows with the rows.
/// One step of refinement removes it.
fn by_cusolver(x: &Tensor) -> Result<[Tensor; 2]> {
    let [q, r] = reflected(&lower_dithered(x)?)?;
    let residual = x - q.matmul(&r)?;
    let correction = q.matrix_transpose()?.matmul(&residual)?.triu(0)?;
    Ok([q, (r + correction).checked()?])
}

fn joined([most, spare]: [Tensor; 2]) -> Result<Tensor> {
    if spare.size()? == 0 { Ok(most) } else { Tensor::concat([most, spare], ROWS) }
}
