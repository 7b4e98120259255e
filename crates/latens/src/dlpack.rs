//! Tensors that go to another library, or come from one, without a copy, by [DLPack](https://dmlc.github.io/dlpack).

#![allow(unsafe_code, reason = "the memory is foreign")]

/// The flags of a [`Dlpack`].
pub use dlpark::DlpackFlags;
/// DLPack's C types.
pub use dlpark::ffi;
use dlpark::ffi::{DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
/// An owned `DLManagedTensorVersioned`. `into_raw` and `from_raw` give and take its pointer.
pub use dlpark::versioned::Dlpack;
use latens_ir::layout::check_shape;
use latens_ir::{Dims, Layout, Strides, ensure, err};
pub use latens_runtime::stop_releasing;
use latens_runtime::{Hardware, Value};

use crate::record::call;
use crate::{DType, Device, Error, Result, Tensor};

const CODES: [(Code, &[DType]); 8] = [
    (Code::BOOL, &[DType::Bool]),
    (Code::INT, &[DType::I8, DType::I16, DType::I32, DType::I64]),
    (Code::UINT, &[DType::U8, DType::U16, DType::U32, DType::U64]),
    (Code::FLOAT, &[DType::F16, DType::F32, DType::F64]),
    (Code::BFLOAT, &[DType::BF16]),
    (Code::FLOAT8_E4M3FN, &[DType::F8E4M3]),
    (Code::FLOAT8_E5M2, &[DType::F8E5M2]),
    (Code::COMPLEX, &[DType::ComplexF32, DType::ComplexF64]),
];

/// A tensor of another library, which is only kept until it is dropped.
struct Foreign {
    _tensor: Dlpack,
}

// SAFETY: the caller of `from_dlpack` has promised that any thread may run the deleter.
unsafe impl Send for Foreign {}
// SAFETY: a shared reference to it gives access to nothing.
unsafe impl Sync for Foreign {}

impl Tensor {
    /// Computes the tensor, waits for it, and lends its memory out as read-only. Any stream may then read it.
    ///
    /// A complex tensor is copied, since its parts lie apart. So is a view that runs backwards, which PyTorch refuses.
    #[track_caller]
    pub fn to_dlpack(&self) -> Result<Dlpack> {
        call("to_dlpack", || {
            let (shape, dtype) = (self.shape()?, self.dtype());
            ensure!(self.mesh().is_none(), InvalidArgument, "a sharded tensor is in several places; use local_shards");
            let real = match self.parts() {
                Some(parts) => Tensor::stack(parts, -1)?.contiguous()?,
                None if self.whole()?.layout()?.strides.iter().any(|&stride| stride < 0) => self.copy()?,
                None => self.clone(),
            };
            let loan = real.whole()?.lend()?;
            let strides =
                if dtype.is_complex() { Layout::contiguous(shape).strides } else { loan.layout.strides.clone() };
            let address = std::ptr::with_exposed_provenance_mut(loan.address as usize);
            let mut tensor = Dynamic::new(shape, &strides[..]).initialize(Box::new(loan)).map_err(Error::other)?;
            tensor.set_data(address).set_device(place(self.device())).set_dtype(code_of(dtype));
            tensor.set_flags(DlpackFlags::READ_ONLY).map_err(Error::other)?;
            // SAFETY: the fields describe the loan, which the tensor owns.
            Ok(unsafe { tensor.finish() })
        })
    }

    /// A tensor on `device` in another library's memory, with any strides. On a GPU this first waits for all streams.
    ///
    /// `latens` never writes to that memory, and recomputes nothing from it. It runs the deleter once the tensor and its
    /// views are gone and their ops have finished.
    ///
    /// # Safety
    /// `tensor` must describe valid elements, and any thread must be able to run its deleter. The elements must not
    /// change until every op that is recorded on them has run, which [`Device::sync`] waits for. To use them again
    /// after a change, import them again.
    #[track_caller]
    pub unsafe fn from_dlpack(tensor: Dlpack, device: &Device) -> Result<Tensor> {
        call("from_dlpack", || {
            let described =
                tensor.validate().map_err(|error| err!(InvalidArgument, "this is no DLPack tensor: {error}"))?;
            admit_place(described.device(), device)?;
            let dtype = dtype_of(described.dtype())?;
            let shape = Dims::from_iter(described.shape().iter().map(|&len| len as usize));
            check_shape(&shape)?;
            if shape.contains(&0) {
                return Tensor::zeros(shape, dtype, device);
            }
            let strides = described.strides_or_compact().map_err(Error::other)?;
            let address = (described.data_ptr().expose_provenance() as u64).saturating_add(described.byte_offset());
            let layout = real_layout(shape, &strides, dtype, address)?;
            let owner = Box::new(Foreign { _tensor: tensor });
            // SAFETY: the caller's promise, and the address is aligned.
            let real = Tensor::plain(unsafe { Value::borrow(&device.0, dtype.part(), address, layout, owner) }?);
            if !dtype.is_complex() {
                return Ok(real);
            }
            let [re, im] = real.split(-1)?;
            Tensor::complex(&re.squeeze(-1)?, &im.squeeze(-1)?)
        })
    }
}

/// The layout of the real numbers at `address`. Complex ones get a last axis for their parts.
fn real_layout(mut shape: Dims, strides: &[i64], dtype: DType, address: u64) -> Result<Layout> {
    let size = dtype.part().size();
    ensure!(address != 0, InvalidArgument, "the tensor has elements, but no address");
    ensure!(
        address.is_multiple_of(size as u64),
        InvalidArgument,
        "the elements are not aligned for {dtype}; copy them"
    );
    let reaches = shape.iter().zip(strides).map(|(&len, &stride)| (len as i128 - 1) * i128::from(stride));
    let ends = reaches.fold([0, 0], |[low, high], reach| [low + reach.min(0), high + reach.max(0)]);
    let is_addressable =
        |end: i128| (1..=isize::MAX as i128).contains(&(i128::from(address) + end * dtype.size() as i128));
    ensure!(ends.into_iter().all(is_addressable), InvalidArgument, "strides {strides:?} lead out of the address space");

    let parts = (dtype.size() / size) as isize;
    let stride = |(&len, &stride): (&usize, &i64)| if len == 1 { 0 } else { stride as isize * parts };
    let mut strides = Strides::from_iter(shape.iter().zip(strides).map(stride));
    if dtype.is_complex() {
        shape.push(2);
        strides.push(1);
    }
    check_shape(&shape).map(|()| Layout { shape, strides, offset: 0 })
}

fn place(device: &Device) -> DLDevice {
    match device.0.hardware() {
        Hardware::Cpu => DLDevice::CPU,
        Hardware::Cuda(ordinal) => DLDevice::cuda(ordinal as i32),
    }
}

fn admit_place(given: DLDevice, device: &Device) -> Result<()> {
    let hardware = match given.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => Hardware::Cpu,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Hardware::Cuda(given.device_id as usize),
        DLDeviceType(other) => return Err(err!(Device, "DLPack's device type {other} is neither the CPU nor CUDA")),
    };
    ensure!(hardware == device.0.hardware(), Device, "the memory is on {hardware}, not on {device}");
    Ok(())
}

fn code_of(dtype: DType) -> DLDataType {
    let (code, _) = CODES.iter().find(|(_, dtypes)| dtypes.contains(&dtype)).expect("every dtype has a code");
    DLDataType::scalar(*code, 8 * dtype.size() as u8)
}

fn dtype_of(given: DLDataType) -> Result<DType> {
    let DLDataType { code: Code(code), bits, lanes } = given;
    let mut all = CODES.iter().flat_map(|(_, dtypes)| dtypes.iter().copied());
    all.find(|&dtype| code_of(dtype).matches(given))
        .ok_or_else(|| err!(DType, "no dtype has DLPack's code {code}, with {bits} bits and {lanes} lanes"))
}
