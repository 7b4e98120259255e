//! DLPack, out and in. The example `smooth` meets NumPy's own.

use std::sync::Arc;

use latens::dlpack::Dlpack;
use latens::dlpack::ffi::*;
use latens::{DType, Device, ErrorKind, Result, Tensor, s};

use crate::support::*;

fn imported(tensor: Dlpack, device: &Device) -> Result<Tensor> {
    // SAFETY: the tests change the memory only after a sync, and their deleters may run on any thread.
    unsafe { Tensor::from_dlpack(tensor, device) }
}

fn address(tensor: &Dlpack) -> usize {
    tensor.validate().unwrap().data_ptr().addr()
}

/// A C library's tensor: the `F32` elements at `start`, of which the `owner` is let go by the deleter.
fn foreign(start: *mut f32, shape: &[i64], strides: &[i64], owner: &Arc<()>) -> Dlpack {
    type Context = (Arc<()>, Vec<i64>, Vec<i64>);
    unsafe extern "C" fn delete(tensor: *mut DLManagedTensorVersioned) {
        // SAFETY: both came from boxes.
        drop(unsafe { Box::from_raw(Box::from_raw(tensor).manager_ctx.cast::<Context>()) });
    }
    let mut context: Box<Context> = Box::new((owner.clone(), shape.to_vec(), strides.to_vec()));
    let dl_tensor = DLTensor {
        data: start.cast(),
        device: DLDevice::CPU,
        ndim: shape.len() as i32,
        dtype: DLDataType { code: DLDataTypeCode::FLOAT, bits: 32, lanes: 1 },
        shape: context.1.as_mut_ptr(),
        strides: context.2.as_mut_ptr(),
        byte_offset: 0,
    };
    let tensor = DLManagedTensorVersioned {
        version: DLPackVersion { major: 1, minor: 0 },
        manager_ctx: Box::into_raw(context).cast(),
        deleter: Some(delete),
        flags: latens::dlpack::DlpackFlags::empty(),
        dl_tensor,
    };
    // SAFETY: it is whole, and nothing else owns it.
    unsafe { Dlpack::from_raw(Box::into_raw(Box::new(tensor))) }.unwrap()
}

#[test]
fn every_dtype_and_view_goes_out_and_comes_back_in_the_same_memory() -> Result<()> {
    everywhere(|device| {
        for dtype in DType::ALL {
            let x = (noise(&[4, 5], DType::F32, 0, device)? * 2 + 2).floor()?.cast(dtype)?;
            let views = [x.clone(), x.slice(s![1.., ..;2])?.transpose(0, 1)?, x.slice(s![2, 3])?.broadcast_to([3])?];
            for view in views {
                let out = view.to_dlpack()?;
                let place = address(&out);
                let back = imported(out, device)?;
                assert_eq!((back.dtype(), back.shape()?, bits(&back)?), (dtype, view.shape()?, bits(&view)?));
                assert_eq!((address(&back.to_dlpack()?), address(&view.to_dlpack()?)), (place, place));
            }
        }
        let x = noise(&[4, 5], DType::F32, 0, device)?;
        for copied in [Tensor::complex(&x, &x.exp()?)?, x.flip(0)?, x.slice(s![..0])?, Tensor::new(3, device)?] {
            let back = imported(copied.to_dlpack()?, device)?;
            assert_eq!(
                (back.dtype(), back.shape()?, back.to_string()),
                (copied.dtype(), copied.shape()?, copied.to_string())
            );
        }
        Ok(())
    })
}

#[test]
fn memory_that_is_lent_is_not_donated() -> Result<()> {
    let device = device();
    let mut x = noise(&[1000], DType::F32, 0, &device)?;
    let (expected, out) = (bits(&x)?, x.to_dlpack()?);
    x += 1.0;
    x.wait()?;
    assert_eq!(bits(&imported(out, &device)?)?, expected);
    eventually(|| device.stats().bytes_in_use == 4000);
    Ok(())
}

#[test]
fn borrowed_memory_is_never_written_nor_read_again_and_is_given_back() -> Result<()> {
    const LEN: usize = 1 << 17;
    for keeps_recipes in [false, true] {
        let (device, owner) = (Device::cpu()?.isolated()?, Arc::new(()));
        device.set_drop_enabled(keeps_recipes);
        let mut memory = vec![1.0_f32; LEN + 1];
        let start = memory[1..].as_mut_ptr();
        let mut x = imported(foreign(start, &[LEN as i64], &[1], &owner), &device)?;
        // With its reader in the same kernel, a large map like this is usually left to its recipe.
        let held = &x * 2.0;
        let total = held.sum(..)?;
        x += 1.0;
        device.sync()?;
        assert!(memory.iter().all(|&element| element == 1.0));
        memory.fill(f32::NAN);
        if keeps_recipes {
            held.drop_storage()?;
        }
        assert_eq!([held.max(..)?.item::<f32>()?, x.max(..)?.item()?, total.item()?], [2.0, 2.0, 2.0 * LEN as f32]);
        eventually(|| Arc::strong_count(&owner) == 1);
    }
    Ok(())
}

#[test]
fn strides_may_run_backwards_and_what_cannot_be_used_is_refused_and_given_back() -> Result<()> {
    let (device, owner) = (Device::cpu()?.isolated()?, Arc::new(()));
    let mut memory = [0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0];
    let start = memory.as_mut_ptr();
    let reversed = imported(foreign(start.wrapping_add(3), &[2, 3], &[-3, 1], &owner), &device)?;
    assert_eq!(reversed.to_vec::<f32>()?, [3.0, 4.0, 5.0, 0.0, 1.0, 2.0]);
    drop(reversed);

    let refused = |start, shape: &[i64], strides: &[i64]| imported(foreign(start, shape, strides, &owner), &device);
    fails(refused(start.wrapping_byte_add(1), &[2], &[1]), ErrorKind::InvalidArgument, &["not aligned"]);
    fails(refused(std::ptr::null_mut(), &[2], &[1]), ErrorKind::InvalidArgument, &[]);
    fails(refused(start, &[2], &[i64::MIN]), ErrorKind::InvalidArgument, &["address space"]);
    fails(refused(start, &[-2], &[1]), ErrorKind::InvalidArgument, &["no DLPack tensor"]);
    let changed = |change: fn(&mut DLTensor)| {
        let tensor = foreign(start, &[2], &[1], &owner);
        // SAFETY: nothing else refers to it.
        change(unsafe { &mut (*tensor.as_ptr()).dl_tensor });
        imported(tensor, &device)
    };
    fails(changed(|tensor| tensor.dtype.lanes = 2), ErrorKind::DType, &["2 lanes"]);
    fails(changed(|tensor| tensor.device = DLDevice::cuda(1)), ErrorKind::Device, &["cuda:1"]);
    eventually(|| Arc::strong_count(&owner) == 1);
    Ok(())
}

#[test]
fn no_deleter_runs_once_releasing_has_stopped() -> Result<()> {
    if !is_child() {
        rerun("extending::dlpack::no_deleter_runs_once_releasing_has_stopped", 1, &[]);
        return Ok(());
    }
    let (device, owner, mut memory) = (Device::cpu()?, Arc::new(()), [1.0_f32; 4]);
    let mut import = || imported(foreign(memory.as_mut_ptr(), &[4], &[1], &owner), &device);
    drop(import()?);
    eventually(|| Arc::strong_count(&owner) == 1);
    latens::dlpack::stop_releasing();
    drop(import()?);
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert_eq!(Arc::strong_count(&owner), 2);
    Ok(())
}
