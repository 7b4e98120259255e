//! Rows that are too long for one block of a GPU, or for one pass of the CPU's fold.

use latens::{AsyncLevel, DType, Keep, Result, Tensor, grad};

use super::launches;
use crate::support::*;

/// Two, four and eight blocks to a row, aligned or not, and the longest that is kept.
const LENS: [usize; 5] = [8193, 20_000, 50_257, 70_002, 1 << 17];
const ROWS: usize = 16;

#[test]
fn a_long_softmax_is_one_kernel_with_the_bits_of_one_op_at_a_time() -> Result<()> {
    for (len, dtype) in LENS.into_iter().zip([DType::F64, DType::F32, DType::BF16, DType::F32, DType::F16]) {
        let [fused, alone] = [device(), at_level(AsyncLevel::Sync)];
        let x = noise(&[ROWS, len], dtype, 0, &fused)?;
        x.wait()?;
        let mut y = x.clone();
        let count = launches(&fused, || x.softmax(-1).inspect(|result| y = result.clone()))?;
        // A GPU without clusters of blocks needs a kernel for each pass.
        assert!(count == 1 || (count == 3 && fused.is_cuda()), "{count} launches for {len}");
        assert_eq!(bits(&y)?, bits(&x.to_device(&alone)?.softmax(-1)?)?, "{len}");
    }
    Ok(())
}

#[test]
fn a_long_row_is_centred_by_its_own_mean_and_peak() -> Result<()> {
    let device = device();
    let len = 40_001;
    let x =
        Tensor::from_vec(Vec::from_iter((0..ROWS * len).map(|at| (at * 7919 % 1009) as i32)), [ROWS, len], &device)?;
    let spread = &x - x.min(Keep(1))?;
    let y = &spread * x.max(Keep(1))? - spread.sum(Keep(1))?;
    let expected = x
        .to_vec::<i32>()?
        .chunks(len)
        .flat_map(|row| {
            let (least, most) = (*row.iter().min().unwrap(), *row.iter().max().unwrap());
            let sum: i64 = row.iter().map(|x| i64::from(x - least)).sum();
            Vec::from_iter(row.iter().map(|x| i64::from((x - least) * most) - sum))
        })
        .collect::<Vec<_>>();
    assert!(y.to_vec::<i64>()? == expected);
    Ok(())
}

#[test]
fn the_gradient_of_a_long_loss_has_the_bits_of_one_op_at_a_time() -> Result<()> {
    let [fused, alone] = [device(), at_level(AsyncLevel::Sync)].map(|device| {
        let logits = noise(&[ROWS, 9001], DType::BF16, 0, &device)?;
        let labels = Tensor::arange(0..ROWS, DType::I64, &device)? * 500;
        bits(&grad(&logits, |l| (-l.cast(DType::F32)?.log_softmax(-1)?.index_one_hot(&labels, 1)?).mean(..))?)
    });
    assert!(fused? == alone?);
    Ok(())
}
