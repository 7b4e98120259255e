//! The kernels that a loop will want if its sizes go on changing as they do.
//!
//! A kernel's code depends on the class of each size, and on its alignment. Compiling for the next classes in the
//! background spares the loop a wait at each.

use latens_ir::kernel::{Access, Bundle, Kernel, MAX_RESIDENT_ROW, VECTOR};

/// Sizes that have changed this often are taken for a loop's.
const MIN_CHANGES: usize = 4;
/// No length is followed further than to this many times what it is.
const MAX_GROWTH: usize = 4;

/// Whether to look ahead after so many changes of size. Each look reaches further than the next.
pub fn is_due(changes: usize) -> bool {
    changes >= MIN_CHANGES && changes.is_power_of_two()
}

/// The bundles that follow `old` and `new`, at each alignment, for up to four times the `changes` so far.
pub fn ahead<'a>(old: &'a Bundle, new: &'a Bundle, changes: usize) -> impl Iterator<Item = Bundle> + 'a {
    let steps = [1, changes, 2 * changes, 4 * changes].into_iter().flat_map(|first| first..first + VECTOR);
    steps.filter(move |_| old.kernels.len() == new.kernels.len()).filter_map(move |steps| {
        let kernels = old.kernels.iter().zip(&new.kernels).map(|(old, new)| extrapolate(old, new, steps as isize));
        Some(Bundle { kernels: kernels.collect::<Option<_>>()? })
    })
}

/// `new`, after `steps` more changes like that from `old`. It is only good for its code, and must never run.
fn extrapolate(old: &Kernel, new: &Kernel, steps: isize) -> Option<Kernel> {
    let outline = |kernel: &Kernel| (kernel.rows.len(), kernel.columns.len(), kernel.accesses.len());
    if outline(old) != outline(new) {
        return None;
    }
    let next = |old: isize, new: isize| new.checked_add(steps.checked_mul(new - old)?);
    let len = |(&old, &new): (&usize, &usize)| {
        usize::try_from(next(old as isize, new as isize)?).ok().filter(|len| (2..=MAX_GROWTH * new).contains(len))
    };
    let lens = |old: &[usize], new: &[usize]| old.iter().zip(new).map(len).collect::<Option<_>>();
    let strides = |old: &[isize], new: &[isize]| old.iter().zip(new).map(|(&a, &b)| next(a, b)).collect::<Option<_>>();
    let access = |(old, new): (&Access, &Access)| {
        Some(Access { rows: strides(&old.rows, &new.rows)?, columns: strides(&old.columns, &new.columns)?, ..*new })
    };
    let kernel = Kernel {
        rows: lens(&old.rows, &new.rows)?,
        columns: lens(&old.columns, &new.columns)?,
        accesses: old.accesses.iter().zip(&new.accesses).map(access).collect::<Option<_>>()?,
        instructions: new.instructions.clone(),
    };
    (!kernel.keeps_rows() || kernel.row_len() <= MAX_RESIDENT_ROW).then_some(kernel)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A kernel over 32 rows of `len`.
    fn rows_of(len: usize) -> Bundle {
        let access = Access { rows: [len as isize][..].into(), columns: [1][..].into(), aligned: true };
        Kernel { rows: [32][..].into(), columns: [len][..].into(), accesses: vec![access], ..Kernel::default() }.into()
    }

    #[test]
    fn a_growing_loop_is_followed_at_each_alignment() {
        let lens = [101, 102, 103, 104, 164, 165, 166, 167, 228, 229, 230, 231, 356, 357, 358, 359];
        assert!(ahead(&rows_of(99), &rows_of(100), 64).eq(lens.map(rows_of)));
    }

    #[test]
    fn a_shrinking_loop_is_followed_only_while_it_has_elements() {
        assert!(ahead(&rows_of(70), &rows_of(60), 4).eq([50, 40, 30, 20, 20, 10].map(rows_of)));
    }
}
