//! Kernels whose elements are picked, transposed or in short runs, against loops on the host.

use latens::{DType, ErrorKind, Result, Tensor, s};

use crate::support::*;

fn positions(shape: &[usize], device: &latens::Device) -> Result<Tensor> {
    Tensor::from_vec(Vec::from_iter(0..shape.iter().product::<usize>() as i32), shape, device)
}

#[test]
fn rows_of_any_width_are_picked_by_indices_of_any_dtype() -> Result<()> {
    const ROWS: i64 = 50;
    let device = device();
    for (dtype, least) in [(DType::I32, -ROWS), (DType::U32, 0), (DType::I64, -ROWS)] {
        let picks = Vec::from_iter((0..700).map(|at| least + at * 37 % (ROWS - least)));
        let index = Tensor::new(picks.clone(), &device)?.cast(dtype)?;
        index.wait()?;
        for width in [1, 3, 8, 33] {
            let picked = positions(&[ROWS as usize, width], &device)?.take(&index, 0)?;
            let row = |pick: &i64| {
                (0..width).map(|at| pick.rem_euclid(ROWS) as i32 * width as i32 + at as i32).collect::<Vec<_>>()
            };
            assert_eq!(picked.to_vec::<i32>()?, Vec::from_iter(picks.iter().flat_map(row)), "{dtype} {width}");
        }
    }
    Ok(())
}

#[test]
fn the_same_columns_are_picked_from_many_rows() -> Result<()> {
    const ROWS: i32 = 300;
    const COLUMNS: i32 = 150;
    let device = device();
    let table = positions(&[ROWS as usize, COLUMNS as usize], &device)?;
    // Neighbours, a short stretch of them, and scattered columns, some counted from the end.
    for (count, step) in [(100, 1), (3, 1), (128, 37), (129, 37), (7, -11)] {
        let picks = Vec::from_iter((0..count).map(|at| (at * step + 80) % (2 * COLUMNS) - COLUMNS));
        let row = |row: i32| picks.iter().map(move |pick| row * COLUMNS + pick.rem_euclid(COLUMNS));
        for dtype in [DType::I32, DType::I64] {
            let index = Tensor::new(picks.clone(), &device)?.cast(dtype)?;
            index.wait()?;
            assert!(table.take(&index, 1)?.to_vec::<i32>()?.into_iter().eq((0..ROWS).flat_map(row)), "{count} {dtype}");
        }
    }
    fails(table.take(&Tensor::new([0, COLUMNS], &device)?, 1).and_then(|x| x.wait()), ErrorKind::Index, &["150"]);
    Ok(())
}

#[test]
fn an_index_is_read_before_another_result_is_written_over_it() -> Result<()> {
    let device = device();
    let table = Tensor::new([10, 20, 30], &device)?;
    let index = positions(&[3000], &device)? % 3;
    index.wait()?;
    let wide = index.cast(DType::I64)?;
    let next = (index + 1) % 3;
    let picked = table.take(&wide, 0)? + &next;
    drop(wide);
    assert_eq!(picked.to_vec::<i32>()?, [11, 22, 30].repeat(1000));
    assert_eq!(next.to_vec::<i32>()?, [1, 2, 0].repeat(1000));
    Ok(())
}

#[test]
fn a_matrix_of_any_shape_meets_a_transposed_one() -> Result<()> {
    let device = device();
    for [rows, columns] in [[5, 9], [37, 131], [70, 1100], [35, 2117], [48, 256]] {
        let sum = 3 * positions(&[rows, columns], &device)? + positions(&[columns, rows], &device)?.transpose(0, 1)?;
        let element = |at: usize| (3 * at + at % columns * rows + at / columns) as i32;
        let expected = Vec::from_iter((0..rows * columns).map(element));
        let totals = expected.chunks(columns).map(|row| row.iter().copied().map(i64::from).sum::<i64>());
        assert_eq!(sum.sum(1)?.to_vec::<i64>()?, Vec::from_iter(totals), "{rows} by {columns}");
        let again =
            3 * positions(&[rows, columns], &device)? + positions(&[columns, rows], &device)?.transpose(0, 1)?;
        assert_eq!(again.to_vec::<i32>()?, expected, "{rows} by {columns}");
    }
    Ok(())
}

#[test]
fn a_short_row_is_folded_without_its_neighbours() -> Result<()> {
    let device = device();
    for len in 1..=33 {
        let table = positions(&[77, len + 2], &device)?;
        let inner = table.slice(s![.., 1..len + 1])?;
        let firsts = || (0..77).map(|row| (row * (len + 2) + 1) as i64);
        let count = len as i64;
        let sums = Vec::from_iter(firsts().map(|first| count * first + count * (count - 1) / 2));
        for rows in [inner.contiguous()?, inner] {
            rows.wait()?;
            assert_eq!(rows.sum(1)?.to_vec::<i64>()?, sums, "{len}");
            assert_eq!(rows.max(1)?.to_vec::<i32>()?, Vec::from_iter(firsts().map(|first| (first + count - 1) as i32)));
        }
    }
    Ok(())
}
