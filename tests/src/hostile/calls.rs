//! A call of every public function.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};

use latens::io::*;
use latens::linalg::{Polar, PolarMethod, PolarOptions, Triangle};
use latens::random::{Replacement, Rng};
use latens::shard::{Mesh, World};
use latens::testing::{Fault, Injected, inject, pause, simulate_error};
use latens::*;
use pollster::FutureExt;

use super::arguments::Arguments;

pub struct Call {
    pub text: &'static str,
    pub run: fn(&Arguments) -> Result<Vec<Tensor>>,
}

impl Call {
    /// The path of its function, such as `Tensor::sum`.
    pub fn name(&self) -> String {
        let path: String =
            self.text.chars().take_while(|c| !"(<".contains(*c)).filter(|c| !c.is_whitespace()).collect();
        path.trim_end_matches(':').into()
    }
}

const FILES: [&str; 3] = ["npy", "npz", "safetensors"];
const TARGETS: [&str; 3] = ["out", "out.npy", "é \n"];

/// A tensor with no axis that `unstack` would spend seconds on. One that is past its limit is refused at once.
fn with_no_long_list(a: &Arguments) -> Tensor {
    let is_quick = |x: &Tensor| x.shape().unwrap_or_default().iter().all(|len| !(1 << 15..=1 << 20).contains(len));
    std::iter::repeat_with(|| a.tensor()).find(is_quick).unwrap()
}

fn failure(a: &Arguments) -> Error {
    a.device().with_async_level(AsyncLevel::Deferred, || simulate_error(a.device())?.wait()).unwrap_err()
}

macro_rules! calls {
    ($a:ident; $($GROUP:ident { $($call:expr;)* })*) => {
        $(
            #[allow(unused_variables, reason = "some functions take no arguments")]
            pub const $GROUP: &[super::calls::Call] =
                &[$(super::calls::Call { text: stringify!($call), run: |$a| super::outcome::Outcome::tensors(&$call) }),*];
        )*
        pub const GROUPS: &[&[super::calls::Call]] = &[$($GROUP),*];
    };
}
pub(super) use calls;

calls! {
    a;
    ELEMENTWISE {
        Tensor::sqrt(&a.tensor());
        Tensor::exp(&a.tensor());
        Tensor::log(&a.tensor());
        Tensor::tanh(&a.tensor());
        Tensor::erf(&a.tensor());
        Tensor::expm1(&a.tensor());
        Tensor::log1p(&a.tensor());
        Tensor::log2(&a.tensor());
        Tensor::log10(&a.tensor());
        Tensor::sin(&a.tensor());
        Tensor::cos(&a.tensor());
        Tensor::tan(&a.tensor());
        Tensor::asin(&a.tensor());
        Tensor::acos(&a.tensor());
        Tensor::atan(&a.tensor());
        Tensor::sinh(&a.tensor());
        Tensor::cosh(&a.tensor());
        Tensor::asinh(&a.tensor());
        Tensor::acosh(&a.tensor());
        Tensor::atanh(&a.tensor());
        Tensor::abs(&a.tensor());
        Tensor::floor(&a.tensor());
        Tensor::ceil(&a.tensor());
        Tensor::round(&a.tensor());
        Tensor::trunc(&a.tensor());
        Tensor::square(&a.tensor());
        Tensor::reciprocal(&a.tensor());
        Tensor::sign(&a.tensor());
        Tensor::signbit(&a.tensor());
        Tensor::isnan(&a.tensor());
        Tensor::isinf(&a.tensor());
        Tensor::isfinite(&a.tensor());
        Tensor::logical_not(&a.tensor());
        Tensor::relu(&a.tensor());
        Tensor::sigmoid(&a.tensor());
        Tensor::gelu(&a.tensor());
        Tensor::maximum(&a.tensor(), a.tensor());
        Tensor::minimum(&a.tensor(), a.tensor());
        Tensor::floor_div(&a.tensor(), a.tensor());
        Tensor::eq(&a.tensor(), a.tensor());
        Tensor::ne(&a.tensor(), a.tensor());
        Tensor::lt(&a.tensor(), a.tensor());
        Tensor::le(&a.tensor(), a.tensor());
        Tensor::gt(&a.tensor(), a.tensor());
        Tensor::ge(&a.tensor(), a.tensor());
        Tensor::atan2(&a.tensor(), a.tensor());
        Tensor::hypot(&a.tensor(), a.tensor());
        Tensor::copysign(&a.tensor(), a.tensor());
        Tensor::shift_left(&a.tensor(), a.tensor());
        Tensor::shift_right(&a.tensor(), a.tensor());
        Tensor::logical_and(&a.tensor(), a.tensor());
        Tensor::logical_or(&a.tensor(), a.tensor());
        Tensor::logical_xor(&a.tensor(), a.tensor());
        Tensor::pow(&a.tensor(), a.tensor());
        Tensor::logaddexp(&a.tensor(), a.tensor());
        Tensor::nextafter(&a.tensor(), a.tensor());
        Tensor::maximum(&a.tensor(), a.float());
        Tensor::lt(&a.tensor(), a.float());
        Tensor::pow(&a.tensor(), a.float());
        Tensor::logical_and(&a.tensor(), a.float());
        Tensor::logaddexp(&a.tensor(), a.float());
        Tensor::nextafter(&a.tensor(), a.float());
        Tensor::floor_div(&a.tensor(), a.integer());
        Tensor::eq(&a.tensor(), a.integer());
        Tensor::shift_left(&a.tensor(), a.integer());
        Tensor::pow(&a.tensor(), a.integer());
        Tensor::ge(&a.tensor(), a.count());
        Tensor::nextafter(&a.tensor(), a.count());
        Tensor::select(&a.tensor(), a.tensor(), a.float());
        Tensor::clip(&a.tensor(), a.tensor(), a.float());
        Tensor::select(&a.tensor(), a.integer(), a.count());
        Tensor::clip(&a.tensor(), a.integer(), a.count());
        Tensor::isclose(&a.tensor(), a.tensor(), a.float(), a.float());
        Tensor::allclose(&a.tensor(), a.tensor(), a.float(), a.float());
        Tensor::cast(&a.tensor(), a.dtype());
        Add::add(a.tensor(), a.tensor());
        Sub::sub(&a.tensor(), a.count());
        Mul::mul(a.float(), a.tensor());
        Div::div(a.tensor(), a.float());
        Rem::rem(a.integer(), &a.tensor());
        BitAnd::bitand(&a.tensor(), a.tensor());
        BitOr::bitor(a.tensor(), a.integer());
        BitXor::bitxor(a.tensor(), a.flag());
        Neg::neg(a.tensor());
        Not::not(&a.tensor());
    }
    MAKING {
        Tensor::new(a.array(), a.device());
        Tensor::from_vec(vec![1_u8; a.pick([0, 1, 9])], a.shape(), a.device());
        Tensor::zeros(a.shape(), a.dtype(), a.device());
        Tensor::ones(a.shape(), a.dtype(), a.device());
        Tensor::full(a.shape(), a.float(), a.dtype(), a.device());
        Tensor::zeros_like(&a.tensor());
        Tensor::ones_like(&a.tensor());
        Tensor::full_like(&a.tensor(), a.integer());
        Tensor::arange(a.count()..a.count(), a.dtype(), a.device());
        Tensor::arange_step(a.integer(), a.integer(), a.integer(), a.dtype(), a.device());
        Tensor::arange_step(a.float(), a.float(), a.float(), a.dtype(), a.device());
        Tensor::eye(a.count(), a.dtype(), a.device());
        Tensor::eye_with([a.count(), a.count()], a.integer(), a.dtype(), a.device());
        Tensor::linspace(a.float(), a.integer(), a.count(), a.dtype(), a.device());
        Tensor::meshgrid([&a.tensor(), &a.tensor()], a.pick([Indexing::Cartesian, Indexing::Matrix]));
        Tensor::meshgrid([], Indexing::Cartesian);
        Tensor::tril(&a.tensor(), a.integer());
        Tensor::triu(&a.tensor(), a.integer());
    }
    ARRANGING {
        Tensor::reshape(&a.tensor(), a.shape());
        Tensor::reshape(&a.tensor(), a.signed_shape());
        Tensor::reshape(&a.tensor(), a.tensor());
        Tensor::transpose(&a.tensor(), a.axis(), a.axis());
        Tensor::matrix_transpose(&a.tensor());
        Tensor::flatten(&a.tensor());
        Tensor::diagonal(&a.tensor());
        Tensor::contiguous(&a.tensor());
        Tensor::permute(&a.tensor(), a.axes());
        Tensor::squeeze(&a.tensor(), a.axes());
        Tensor::flip(&a.tensor(), a.axes());
        Tensor::moveaxis(&a.tensor(), a.axes(), a.axes());
        Tensor::slice(&a.tensor(), a.several(Arguments::item));
        Tensor::slice_set(&a.tensor(), a.several(Arguments::item), a.tensor());
        Tensor::slice_set(&a.tensor(), a.several(Arguments::item), a.float());
        SliceItem::of(a.integer()..);
        SliceItem::range(..=a.count(), a.axis());
        Tensor::split::<3>(&a.tensor(), a.axis());
        Tensor::expand_dims(&a.tensor(), a.axis());
        Tensor::unstack(&with_no_long_list(a), a.axis());
        Tensor::broadcast_shapes([a.shape(), a.shape()]);
        Tensor::broadcast_arrays([&a.tensor(), &a.tensor()]);
        Tensor::broadcast_to(&a.tensor(), a.shape());
        Tensor::tile(&a.tensor(), a.shape());
        Tensor::to_device(&a.tensor(), a.any_device());
        Tensor::concat(a.tensors(), a.axis());
        Tensor::stack(a.tensors(), a.axis());
        Tensor::pad(&a.tensor(), a.widths(), a.float());
        Tensor::pad_with(&a.tensor(), a.widths(), a.pick([PadMode::Edge, PadMode::Reflect, PadMode::Wrap]));
        Tensor::roll(&a.tensor(), a.integer(), a.axis());
        Tensor::repeat(&a.tensor(), a.count(), a.axis());
        Tensor::diff(&a.tensor(), a.count(), a.axis());
        Tensor::repeat_by(&a.tensor(), &a.tensor(), a.axis());
    }
    REDUCING {
        Tensor::sum(&a.tensor(), a.axes());
        Tensor::max(&a.tensor(), a.axes());
        Tensor::mean(&a.tensor(), a.axes());
        Tensor::prod(&a.tensor(), a.axes());
        Tensor::any(&a.tensor(), a.axes());
        Tensor::count_nonzero(&a.tensor(), a.axes());
        Tensor::var(&a.tensor(), a.axes());
        Tensor::std(&a.tensor(), a.axes());
        Tensor::argmax(&a.tensor(), a.axes());
        Tensor::softmax(&a.tensor(), a.axes());
        Tensor::logsumexp(&a.tensor(), a.axes());
        Tensor::min(&a.tensor(), a.kept_axes());
        Tensor::norm(&a.tensor(), a.kept_axes());
        Tensor::all(&a.tensor(), a.kept_axes());
        Tensor::argmin(&a.tensor(), a.kept_axes());
        Tensor::log_softmax(&a.tensor(), a.kept_axes());
        Tensor::var_with(&a.tensor(), a.axes(), a.float());
        Tensor::std_with(&a.tensor(), a.axes(), a.float());
        Tensor::layer_norm(&a.tensor(), a.axes(), a.float());
        Tensor::cumsum(&a.tensor(), a.axis());
        Tensor::cumprod(&a.tensor(), a.axis());
        Tensor::cummax(&a.tensor(), a.axis());
        Tensor::cummin(&a.tensor(), a.axis());
        Tensor::argsort(&a.tensor(), a.axis());
        Tensor::argsort_descending(&a.tensor(), a.axis());
        Tensor::sort(&a.tensor(), a.axis());
        Tensor::sort_descending(&a.tensor(), a.axis());
        Tensor::top_k(&a.tensor(), a.count(), a.axis());
        Tensor::matmul(&a.tensor(), a.tensor());
        Tensor::dot(&a.tensor(), &a.tensor());
        Tensor::vecdot(&a.tensor(), &a.tensor(), a.axis());
        Tensor::tensordot(&a.tensor(), &a.tensor(), a.axes(), a.axes());
        Tensor::einsum(a.equation(), a.tensors());
        einsum(a.equation(), [a.tensor(), a.tensor()]);
    }
    INDEXING {
        Tensor::take(&a.tensor(), &a.tensor(), a.axis());
        Tensor::take_along_axis(&a.tensor(), &a.tensor(), a.axis());
        Tensor::index_one_hot(&a.tensor(), &if a.flag() { a.tensor() } else { a.tensor().argmax(0)? }, a.axis());
        Tensor::scatter_add(&a.tensor(), &a.tensor(), &a.tensor(), a.axis());
        Tensor::one_hot(&a.tensor(), a.count(), a.dtype());
        Tensor::nonzero(&a.tensor());
        Tensor::unique(&a.tensor());
        Tensor::unique_all(&a.tensor());
        Tensor::masked_select(&a.tensor(), &a.tensor());
        Tensor::isin(&a.tensor(), &a.tensor());
        Tensor::searchsorted(&a.tensor(), &a.tensor(), a.pick([Side::Left, Side::Right]));
    }
    LINALG {
        Tensor::cholesky(&a.tensor());
        Tensor::qr(&a.tensor());
        Tensor::svd(&a.tensor());
        Tensor::eigh(&a.tensor());
        Tensor::polar(&a.tensor());
        Tensor::inv(&a.tensor());
        Tensor::det(&a.tensor());
        Tensor::slogdet(&a.tensor());
        Tensor::solve(&a.tensor(), &a.tensor());
        Tensor::lstsq(&a.tensor(), &a.tensor());
        Tensor::solve_triangular(&a.tensor(), &a.tensor(), a.pick([Triangle::Lower, Triangle::Upper]));
        Tensor::polar_with(&a.tensor(), PolarOptions::default().method(a.pick([PolarMethod::Qdwh, PolarMethod::Svd])));
        PolarOptions::method(PolarOptions::default(), PolarMethod::Auto);
        Polar::residual(&a.tensor().polar()?);
        Polar::residuals(&a.tensor().polar()?);
        Tensor::orthogonalize(&a.tensor(), a.count());
    }
    RANDOM {
        Rng::new(a.count() as u64);
        Rng::split(&mut a.rng());
        Rng::state(&a.rng());
        Rng::from_state(a.pick([vec![], vec![1, -1, i64::MIN], vec![i64::MAX; 3], vec![1; 4]]));
        Rng::sample(&mut a.rng(), a.distribution(), a.shape(), a.dtype(), a.device());
        Rng::sample_sharded(&mut a.rng(), a.distribution(), a.shape(), a.dtype(), a.mesh(), &a.placements());
        Rng::sample_like(&mut a.rng(), a.distribution(), &a.tensor());
        Rng::bits(&mut a.rng(), a.shape(), a.device());
        Rng::bernoulli(&mut a.rng(), &a.tensor());
        Rng::dropout(&mut a.rng(), &a.tensor(), a.float());
        Rng::permutation(&mut a.rng(), a.count(), a.device());
        Rng::multinomial(&mut a.rng(), &a.tensor(), a.count(), a.pick([Replacement::With, Replacement::Without]));
    }
    SHARDING_AND_GRADIENTS {
        Tensor::distribute(&a.tensor(), a.mesh(), &a.placements());
        Tensor::from_local(a.tensor().local_shards(), a.shape(), a.mesh(), &a.placements());
        Tensor::mesh(&a.tensor());
        Tensor::placements(&a.tensor());
        Tensor::local_shards(&a.tensor());
        Tensor::detach(&a.tensor());
        Mesh::local(&a.several(|a| a.any_device().clone()), a.pick([vec![], vec![1], vec![2], a.shape()]));
        Mesh::shape(a.mesh());
        Mesh::size(a.mesh());
        Mesh::rank(a.mesh());
        Mesh::devices(a.mesh());
        Mesh::stats(a.mesh());
        Mesh::sync(a.mesh());
        Mesh::set_timeout(a.mesh(), a.duration());
        Mesh::zeros(a.mesh(), a.shape(), a.dtype(), &a.placements());
        Mesh::full(a.mesh(), a.shape(), a.float(), a.dtype(), &a.placements());
        Mesh::positions(a.mesh(), a.shape(), &a.placements());
        Mesh::local_ranges(a.mesh(), a.shape(), &a.placements());
        grad(&a.tensor(), |x| Ok(x * a.tensor()));
        value_and_grad(&a.tensors(), |_| Ok(a.tensor()));
    }
    READING {
        Tensor::dtype(&a.tensor());
        Tensor::device(&a.tensor());
        Tensor::known_shape(&a.tensor());
        Tensor::shape(&a.tensor());
        Tensor::dims::<2>(&a.tensor());
        Tensor::ndim(&a.tensor());
        Tensor::size(&a.tensor());
        Tensor::drop_storage(&a.tensor());
        Tensor::is_resident(&a.tensor());
        Tensor::item::<u8>(&a.tensor());
        Tensor::item::<f64>(&a.tensor());
        Tensor::to_vec::<f32>(&a.tensor());
        Tensor::to_ndarray::<f32>(&a.tensor());
        Tensor::wait(&a.tensor());
        Tensor::to_vec_async::<f32>(&a.tensor()).block_on();
        Tensor::explain(&a.tensor()).map(|plan| format!("{plan} {plan:#} {plan:?}"));
        Explanation::launches(&a.tensor().explain()?);
        Explanation::bytes_moved(&a.tensor().explain()?);
        Explanation::graphviz(&a.tensor().explain()?);
        ToString::to_string(&a.tensor());
        format!("{:.65535} {0:#?}", a.tensor());
        load_npy(a.path(FILES), a.device());
        load_npz(a.path(FILES), a.device());
        load_safetensors(a.path(FILES), a.device());
        TensorFile::open(a.path(FILES)).map(|file| format!("{file:?}"));
        TensorFile::entries(&TensorFile::open(a.path(FILES))?).len();
        TensorFile::metadata(&TensorFile::open(a.path(FILES))?).len();
        TensorFile::load(&TensorFile::open(a.path(FILES))?, &a.pick([a.text(), "x".into(), "npy".into()]), a.device());
        save_safetensors_with(a.path(TARGETS), [(a.text(), a.tensor())], &[(a.text(), a.text())].into());
        save_npy(a.path(TARGETS), &a.tensor());
        save_npz(a.path(TARGETS), a.tensors().into_iter().map(|x| (a.text(), x)));
        save_safetensors(a.path(TARGETS), a.tensors().into_iter().map(|x| (a.text(), x)));
    }
    OTHERS {
        Device::auto();
        Device::cpu();
        Device::cuda(a.count());
        Device::cuda_count();
        Device::isolated(&Device::cpu()?);
        Device::is_cuda(a.device());
        Device::async_level(a.device());
        Device::host_compute(a.device());
        Device::drop_enabled(a.device());
        Device::memory_limit(a.device());
        Device::flush(a.device());
        Device::sync(a.device());
        Device::stats(a.device());
        Device::set_async_level(a.device(), a.level());
        Device::with_async_level(a.device(), a.level(), || a.tensor().wait());
        Device::set_host_compute(a.device(), a.flag());
        Device::set_drop_enabled(a.device(), a.flag());
        Device::set_memory_limit(a.device(), a.pick([None, Some(0), Some(u64::MAX)]));
        simulate_error(a.device()).map(drop);
        pause(a.device());
        inject(&a.device().isolated()?, Fault::Launch, a.count() as u64..a.count() as u64).has_fired();
        Injected::has_fired(&inject(&a.device().isolated()?, Fault::Allocation, 0..u64::MAX));
        survey().len();
        parse_size(&a.text());
        AsyncLevel::try_from(a.pick([0_u8, 3, 255]));
        DType::size(a.dtype());
        DType::is_float(a.dtype());
        DType::is_integer(a.dtype());
        DType::promote(a.dtype(), a.dtype());
        Error::new(ErrorKind::Other, a.text());
        Error::other(a.text());
        Error::kind(&failure(a));
        Error::location(&failure(a));
        Error::as_async(&failure(a));
        AsyncError::op(failure(a).as_async().unwrap());
        AsyncError::location(failure(a).as_async().unwrap());
        AsyncError::cause(failure(a).as_async().unwrap());
    }
    JOINING {
        World::get();
        Mesh::join(a.device(), a.pick([vec![1], a.shape()]));
    }
}
