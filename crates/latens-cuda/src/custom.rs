//! The launches of a user's own kernel: one that clears its results, and its own.

use latens_ir::custom::{Custom, MAX_AXES};
use latens_ir::layout::numel;
use latens_ir::task::Call;
use latens_ir::{DType, Error, ErrorKind, Result, ensure, err};

use crate::codegen::{Generated, Word, type_of};

const LAUNCH: &str = include_str!("kernels/custom.cu");
const CLEAR: &str = include_str!("kernels/clear.cu");

const MAX_THREADS: usize = 1024;
const CLEARING_THREADS: usize = 256;
/// A thread clears this many bytes, in four stores.
const CLEARED_BYTES: usize = 64;

pub fn kernels(custom: Custom, call: &Call) -> Result<Vec<Generated>> {
    let definition = custom.definition();
    let name = &definition.name;
    let (source, grid) = definition.cuda.as_ref().ok_or_else(|| err!(Device, "kernel {name:?} has no CUDA source"))?;
    let shapes = Vec::from_iter(call.operands.iter().map(|(layout, _)| &layout.shape[..]));
    let [blocks, threads] = definition.guarded(|| Ok(grid(&shapes)))?;
    ensure!(
        (1..=MAX_THREADS).contains(&threads),
        InvalidArgument,
        "kernel {name:?} asks for blocks of {threads} threads; a block has from 1 to {MAX_THREADS}"
    );
    let mut launches = vec![clear(call)];
    if blocks > 0 {
        launches.push(launch(
            own_source(source, call, definition.scalars),
            own_words(call, definition.scalars),
            blocks,
            threads,
        ));
    }
    Ok(launches)
}

/// A failure to compile is the user's, and not an internal one.
pub fn blame(custom: Custom, error: Error) -> Error {
    if error.kind() != ErrorKind::Internal {
        return error;
    }
    let text = error.to_string();
    let log = text.split_once('\n').map_or(&text[..], |(_, log)| log);
    err!(InvalidArgument, "the CUDA source of kernel {:?} does not compile:\n{log}", custom.definition().name)
}

fn launch(source: String, words: Vec<Word>, blocks: usize, threads: usize) -> Generated {
    Generated { source, words, blocks, threads, workspace: 0, starts_early: false, cluster: 1 }
}

fn address(at: usize, dtype: DType) -> Word {
    Word::Address { buffer: at, access: at, size: dtype.size() }
}

fn constant(value: usize) -> Word {
    Word::Constant(value as u64)
}

fn clear(call: &Call) -> Generated {
    let starts = (call.operands.len()..).zip(&call.results).map(|(at, (_, dtype))| address(at, *dtype));
    let bytes = Vec::from_iter(call.results.iter().map(|(shape, dtype)| numel(shape) * dtype.size()));
    let blocks = bytes.iter().max().expect("the status is a result").div_ceil(CLEARING_THREADS * CLEARED_BYTES);
    let source = format!("#define RESULTS {}\n{CLEAR}", call.results.len());
    launch(source, starts.chain(bytes.into_iter().map(constant)).collect(), blocks, CLEARING_THREADS)
}

/// The inputs and then the outputs, without the status.
fn tensors(call: &Call) -> Vec<(&[usize], DType)> {
    let inputs = call.operands.iter().map(|(layout, dtype)| (&layout.shape[..], *dtype));
    inputs.chain(call.results[..call.results.len() - 1].iter().map(|(shape, dtype)| (&shape[..], *dtype))).collect()
}

/// The user's source has its own namespace and its own line numbers.
fn own_source(source: &str, call: &Call, scalars: usize) -> String {
    let tensors = tensors(call);
    let pointer = |(at, (_, dtype)): (usize, &(_, DType))| {
        let qualifier = if at < call.operands.len() { "const " } else { "" };
        format!("({qualifier}{}*)p.address[{at}], ", type_of(*dtype))
    };
    let pointers = String::from_iter(tensors.iter().enumerate().map(pointer));
    format!(
        "enum {{ TENSORS = {}, AXES = {MAX_AXES}, SCALARS = {} }};\n{LAUNCH}\
         namespace user {{\n#line 1 \"source\"\n{source}\n#line 1 \"the call of run\"\n}}\n\
         extern \"C\" __global__ void kernel(const Arguments p) {{ user::run({pointers}p.launch); }}\n",
        tensors.len(),
        scalars.max(1),
    )
}

/// The fields of `Arguments`, in order.
fn own_words(call: &Call, scalars: usize) -> Vec<Word> {
    let tensors = tensors(call);
    let mut words = Vec::from_iter(tensors.iter().enumerate().map(|(at, (_, dtype))| address(at, *dtype)));
    for (shape, _) in &tensors {
        words.extend((0..MAX_AXES).map(|axis| constant(shape.get(axis).copied().unwrap_or(1))));
    }
    words.extend(tensors.iter().map(|(shape, _)| constant(shape.len())));
    words.extend(tensors.iter().map(|(shape, _)| constant(numel(shape))));
    words.extend((0..scalars).map(Word::Scalar).chain((scalars == 0).then_some(constant(0))));
    words.push(address(tensors.len(), DType::I64));
    words
}

#[cfg(test)]
mod tests {
    use latens_ir::custom::Definition;
    use latens_ir::{Layout, Primitive};

    use super::*;

    fn compiled(source: &str) -> Result<()> {
        let definition = Definition {
            name: "scale */ \"".into(),
            inputs: vec![DType::F32],
            outputs: vec![DType::F64],
            scalars: 1,
            shapes: |shapes| Ok(vec![shapes[0].to_vec()]),
            cpu: None,
            cuda: Some((source.into(), |_| [1, 32])),
            is_batched: false,
        };
        let custom = definition.register()?;
        let primitive = Primitive::Custom(custom);
        let results = primitive.results(DType::F32, &[&[5]], None)?;
        let operands = [(Layout::contiguous(&[5]), DType::F32)].into_iter().collect();
        for kernel in kernels(custom, &Call { primitive, dtype: DType::F32, operands, results })? {
            let check = format!("\nstatic_assert(sizeof(Arguments) == {});", 8 * kernel.words.len());
            crate::nvrtc::compile(&(kernel.source + &check), 90).map_err(|error| blame(custom, error))?;
        }
        Ok(())
    }

    #[test]
    #[ignore = "it needs NVRTC"]
    fn every_kind_of_kernel_compiles_if_it_is_a_users_own() {
        let good = "__device__ void run(const float* x, double* y, const Launch& launch) {
            const int at = threadIdx.x;
            if (at < launch.size[0]) y[at] = x[at] * launch.scalar[0] + launch.shape[1][0];
            else launch.fail(at);
        } // The last line has no end.";
        compiled(good).unwrap();
        let error = compiled(&good.replace("threadIdx", "threadId")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(["scale", "source(2)", "threadId"].iter().all(|word| error.to_string().contains(word)), "{error}");
    }
}
