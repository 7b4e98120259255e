//! Finding NVIDIA's libraries, and what becomes of their failures. Most tests run on mocks.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use latens::nn::{self, ConvOptions};
use latens::{DType, Device, ErrorKind, Result, Tensor};

use super::mock::Machine;
use crate::support::*;

/// In a child, prints the survey, what `auto` takes, and how an upload and a product on the GPU go.
fn report() -> Result<()> {
    // The harness has begun a line.
    println!();
    for finding in latens::survey() {
        println!("{}: {}", finding.name, finding.outcome.unwrap_or_else(|error| error.to_string()));
    }
    println!("auto: {}", Device::auto()?);
    let product = || {
        let a = Tensor::from_vec(vec![1_f32; 512 * 512], [512, 512], &Device::cuda(0)?)?;
        a.matmul(&a)?.to_vec::<f32>()
    };
    match product() {
        Ok(_) => println!("product: done"),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Device, "{error}");
            println!("product: {error}");
        }
    }
    Ok(())
}

/// Checks that the line of a report about `subject` has each of `words`.
#[track_caller]
fn assert_says(report: &str, subject: &str, words: &[&str]) {
    let line = report.lines().find(|line| line.starts_with(&format!("{subject}: ")));
    let line = line.unwrap_or_else(|| panic!("nothing about {subject} in:\n{report}"));
    for word in words {
        assert!(line.contains(word), "{word:?} is not in: {line}");
    }
}

#[test]
fn a_status_that_the_bindings_lack_is_an_error() -> Result<()> {
    if is_child() {
        return report();
    }
    let machine = Machine::working();
    let cases = [
        ("cuInit", "47"),
        ("nvrtcCompileProgram", "99"),
        ("cuModuleLoadData", "917"),
        ("cuEventQuery", "-5"),
        ("cublasCreate_v2", "2"),
        ("cublasGemmStridedBatchedEx", "1234"),
    ];
    for (function, status) in cases {
        let name = "process::libraries::a_status_that_the_bindings_lack_is_an_error";
        let report = machine.run(name, &[(&format!("MOCK_{function}"), status)]);
        assert_says(&report, "product", &[function, &format!("status {status}")]);
    }
    Ok(())
}

#[test]
fn a_gpu_that_can_load_no_kernel_is_passed_over_with_a_remedy_for_its_driver() -> Result<()> {
    if is_child() {
        return report();
    }
    let check = |file, version, variables: &[_], words: &[_]| {
        let machine = Machine::bare();
        machine.install(file, version, &[]);
        let name = "process::libraries::a_gpu_that_can_load_no_kernel_is_passed_over_with_a_remedy_for_its_driver";
        let report = machine.run(name, variables);
        assert_says(&report, "auto", &["cpu"]);
        assert_says(&report, "cuda:0", words);
        assert_says(&report, "product", words);
        machine.take_log()
    };
    let log = check(
        "lib/libnvrtc.so.12",
        "NVRTC=1200",
        &[("MOCK_NEWEST_ARCHITECTURE", "89"), ("MOCK_nvrtcCompileProgram", "5")],
        &["NVRTC 12.0", "too old", "sm_90", "nvidia-cuda-nvrtc<13.1", "the log"],
    );
    assert_eq!(log, "compiled\ncontext released\n", "it is tried once, and leaves nothing on the card");
    check(
        "lib/libnvrtc.so.12",
        "NVRTC=1209",
        &[("MOCK_DRIVER_VERSION", "12040"), ("MOCK_cuModuleLoadData", "200")],
        &["NVRTC 12.9", "too new", "CUDA 12.4", "nvidia-cuda-nvrtc-cu12<12.5"],
    );
    check(
        "lib/libnvrtc.so.13",
        "NVRTC=1300",
        &[("MOCK_DRIVER_VERSION", "12080")],
        &["libnvrtc.so.13", "too new", "CUDA 12.8", "nvidia-cuda-nvrtc-cu12<12.9"],
    );
    Ok(())
}

#[test]
fn opening_a_gpu_compiles_one_kernel_and_with_a_warm_cache_none() -> Result<()> {
    if is_child() {
        assert!(Device::auto()?.is_cuda());
        return Ok(());
    }
    let machine = Machine::working();
    for expected in ["compiled\n", ""] {
        machine.run("process::libraries::opening_a_gpu_compiles_one_kernel_and_with_a_warm_cache_none", &[]);
        assert_eq!(machine.take_log(), expected);
    }
    Ok(())
}

#[test]
fn a_named_library_wins_and_then_one_that_fits_the_driver() -> Result<()> {
    if is_child() {
        return report();
    }
    let name = "process::libraries::a_named_library_wins_and_then_one_that_fits_the_driver";
    let machine = Machine::working();
    machine.install("loader/libnvrtc.so", "NVRTC=1301", &[]);
    machine.install("loader/libnvrtc.so.13", "NVRTC=1302", &[]);
    machine.install("loader/libnvrtc.so.12", "NVRTC=1206", &[]);
    let loader = machine.path("loader");
    let report = machine.run(name, &[("LD_LIBRARY_PATH", &loader)]);
    assert_says(&report, "NVRTC", &["version 13.0", &machine.path("lib/libnvrtc.so.13")]);
    assert_says(&report, "product", &["done"]);

    let named = machine.path("lib/libnvrtc.so.13");
    std::fs::write(&named, "a download that broke off")?;
    assert_says(&machine.run(name, &[("LD_LIBRARY_PATH", &loader)]), "NVRTC", &[&named, "cannot be opened"]);

    std::fs::remove_file(&named)?;
    for (driver, version) in [("13020", "version 13.2"), ("12080", "version 12.6")] {
        let report = machine.run(name, &[("LD_LIBRARY_PATH", &loader), ("MOCK_DRIVER_VERSION", driver)]);
        assert_says(&report, "NVRTC", &[version]);
    }
    Ok(())
}

#[test]
fn cusolver_is_found_among_the_wheels_of_cuda_12() -> Result<()> {
    if is_child() {
        return report();
    }
    let machine = Machine::bare();
    let linker = "nvidia/nvjitlink/lib/libnvJitLink.so.12";
    let sparse = "nvidia/cusparse/lib/libcusparse.so.12";
    let blas = "nvidia/cublas/lib/libcublas.so.12";
    let solver = "nvidia/cusolver/lib/libcusolver.so.11";
    machine.install(linker, "EMPTY", &[]);
    machine.install(sparse, "EMPTY", &[linker]);
    machine.install(blas, "CUBLAS", &[]);
    machine.install(solver, "CUSOLVER", &[linker, sparse, blas]);
    let each = ["nvidia/cusolver/lib", "nvidia/cusparse/lib", "nvidia/nvjitlink/lib", "nvidia/cublas/lib"];
    for folders in [&each[..], &["nvidia"], &["nvidia/cublas/lib"]] {
        let list: Vec<_> = folders.iter().chain(&["lib"]).map(|folder| machine.path(folder)).collect();
        let variables = [("LATENS_CUDA_LIBRARY_PATH", &*list.join(":")), ("MOCK_DRIVER_VERSION", "12080")];
        let report = machine.run("process::libraries::cusolver_is_found_among_the_wheels_of_cuda_12", &variables);
        assert!(report.contains(&format!("cuSOLVER: {}\n", machine.path(solver))), "{report}");
    }
    Ok(())
}

#[test]
fn cublas_is_never_told_to_use_tf32() -> Result<()> {
    if is_child() {
        return report();
    }
    let machine = Machine::working();
    machine.run("process::libraries::cublas_is_never_told_to_use_tf32", &[("NVIDIA_TF32_OVERRIDE", "1")]);
    assert!(machine.take_log().contains("NVIDIA_TF32_OVERRIDE=0\n"));
    Ok(())
}

#[test]
fn nvidias_precision_variables_change_no_bit() -> Result<()> {
    if !is_child() {
        let hashes = |variables: &[_]| {
            let output = rerun("process::libraries::nvidias_precision_variables_change_no_bit", 1, variables);
            let printed = String::from_utf8(output.stdout).unwrap();
            printed.split_once("hashes: ").unwrap().1.lines().next().unwrap().to_owned()
        };
        let variables = [
            ("NVIDIA_TF32_OVERRIDE", "1"),
            ("CUBLAS_EMULATE_SINGLE_PRECISION", "1"),
            ("CUBLAS_EMULATE_DOUBLE_PRECISION", "1"),
            ("CUBLAS_EMULATION_STRATEGY", "eager"),
        ];
        assert_eq!(hashes(&variables), hashes(&[]));
        return Ok(());
    }
    let device = device();
    // Large enough that cuSOLVER works in blocks, with products.
    let side = if device.is_cuda() { 512 } else { 64 };
    let a = noise(&[side, side], DType::F32, 0, &device)?;
    let mut results = vec![a.polar()?.u, a.qr()?.q, a.inv()?];
    for dtype in FLOATS {
        let a = a.cast(dtype)?;
        results.push(a.matmul(&a)?);
    }
    let hash = |x| Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one(bits(x)?));
    println!("hashes: {:x?}", results.iter().map(hash).collect::<Result<Vec<_>>>()?);
    Ok(())
}

/// Puts a mock of cuDNN and its parts into `folder`. With `CUDNN=0` it lacks a function.
fn install_cudnn(machine: &Machine, folder: &str, definition: &str) -> Result<()> {
    std::fs::write(machine.path("mock.c"), concat!(include_str!("mock.c"), include_str!("mock_cudnn.c")))?;
    machine.install(&format!("{folder}/libcudnn.so.9"), definition, &[]);
    for part in ["graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"] {
        machine.install(&format!("{folder}/libcudnn_{part}.so.9"), "EMPTY", &[]);
    }
    Ok(())
}

/// In a child, prints what the survey says of cuDNN, and how the same convolution goes on two devices of the GPU.
fn report_convolution() -> Result<()> {
    println!();
    let cudnn = latens::survey().into_iter().find(|finding| finding.name == "cuDNN").unwrap();
    println!("cuDNN: {}", cudnn.outcome.unwrap_or_else(|error| error.to_string()));
    let convolve = || {
        let x = Tensor::ones([8, 8, 8, 8], DType::BF16, &Device::cuda(0)?.isolated()?)?;
        let y = nn::conv(&x, &x, &ConvOptions::default())?;
        let route = if y.explain()?.to_string().contains("convolution of") { "primitive" } else { "product" };
        y.wait().map(|()| route)
    };
    match convolve().and_then(|_| convolve()) {
        Ok(route) => println!("convolution: done by a {route}"),
        Err(error) => println!("convolution: {error}"),
    }
    Ok(())
}

#[test]
fn a_convolution_takes_the_first_engine_that_is_exact_and_plans_once() -> Result<()> {
    if is_child() {
        return report_convolution();
    }
    let machine = Machine::working();
    machine.install("lib/libcublasLt.so.13", "EMPTY", &[]);
    install_cudnn(&machine, "lib", "CUDNN=1")?;
    let run = |variables: &[(&str, &str)]| {
        let name = "process::libraries::a_convolution_takes_the_first_engine_that_is_exact_and_plans_once";
        let report = machine.run(name, variables);
        let log = machine.take_log();
        (report, Vec::from_iter(log.lines().filter(|line| !["compiled", "torn down"].contains(line))).join(", "))
    };
    let logs = [("11", "heuristics, engine 9, engine 9"), ("9", "heuristics, engine 8, engine 8")];
    // With no fit engine, the fallback is asked too, and then a kernel of our own runs.
    for (engines, expected) in logs.into_iter().chain([("8", "heuristics, heuristics")]) {
        let (report, log) = run(&[("MOCK_ENGINES", engines)]);
        assert_says(&report, "cuDNN", &["version 9.14"]);
        assert_says(&report, "convolution", &["done by a primitive"]);
        assert_eq!(log, expected);
    }
    // Another engine would give other bits.
    for function in ["cudnnCreate", "cudnnBackendFinalize", "cudnnBackendExecute"] {
        let (report, log) = run(&[("MOCK_ENGINES", "11"), (&format!("MOCK_{function}"), "5003")]);
        assert_says(&report, "convolution", &[function, "the reason", "status 5003"]);
        assert!(!log.contains("engine 10") && !log.contains("engine 8"), "{log}");
    }
    Ok(())
}

#[test]
fn without_a_whole_cudnn_a_convolution_is_a_product() -> Result<()> {
    if is_child() {
        return report_convolution();
    }
    let machine = Machine::working();
    machine.install("lib/libcublasLt.so.13", "EMPTY", &[]);
    let check = |variables: &[_], words: &[_]| {
        let report = machine.run("process::libraries::without_a_whole_cudnn_a_convolution_is_a_product", variables);
        assert_says(&report, "cuDNN", &[words, &["nvidia-cudnn-cu13"]].concat());
        assert_says(&report, "convolution", &["done by a product"]);
    };
    install_cudnn(&machine, "lib", "CUDNN=0")?;
    check(&[], &["too old", "cudnnSetStream"]);
    machine.install("lib/libcudnn.so.9", "CUDNN=1", &[]);
    check(&[("MOCK_CUDART", "14000")], &["too new", "CUDA 14"]);
    check(&[("MOCK_CUDART", "7000")], &["needs libcublasLt.so.7"]);
    std::fs::remove_file(machine.path("lib/libcudnn_heuristic.so.9"))?;
    check(&[], &["libcudnn_heuristic.so.9", "cannot be opened"]);
    Ok(())
}

/// The GPU is the real one. A cuDNN that lacks a function leads to products, and one with no engine to our own kernel.
#[test]
fn a_gpu_convolves_rightly_on_the_routes_without_cudnn() -> Result<()> {
    if !device().is_cuda() {
        return Ok(());
    }
    let machine = Machine::bare();
    for (folder, definition) in [("old", "CUDNN=0"), ("refusing", "CUDNN=1")] {
        install_cudnn(&machine, folder, definition)?;
        let folders =
            format!("{}:{}", machine.path(folder), std::env::var("LATENS_CUDA_LIBRARY_PATH").unwrap_or_default());
        let name = "networks::channel_last::sixteen_bit_layers_take_the_route_that_the_survey_says_and_agree";
        let output = rerun(name, 1, &[("LATENS_CUDA_LIBRARY_PATH", &folders)]);
        let has_primitive = String::from_utf8_lossy(&output.stdout).contains("has the primitive: true");
        assert_eq!(has_primitive, folder == "refusing");
    }
    Ok(())
}
