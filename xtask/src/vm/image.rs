//! A machine's initramfs: the tracer, the stand-in and the tests, built for its architecture, on busybox.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;
use crate::shell::{Run, cargo, command, heading};
use crate::{build, debian, install, paths};

const LIBRARIES: [&str; 4] = ["libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"];
/// About how much slower emulation is, for the tests' time-outs and tolerances.
const TIME_SCALE: u32 = 3;

/// The tracer and the tree of the stand-in, built for one architecture.
struct Product {
    tracer: PathBuf,
    stand_in: PathBuf,
}

fn directory(arch: Arch) -> PathBuf {
    paths::target().join("vm").join(arch.name())
}

/// Makes a file system with the tracer and the stand-in, whose `/init` runs a `/run-tests.sh` that the caller adds.
pub fn fill_root(arch: Arch, root: &Path) -> Result<()> {
    let product = build_product(arch, &directory(arch))?;
    if root.exists() {
        fs::remove_dir_all(root)?;
    }

    copy_executable(&debian::busybox(arch)?, &root.join("bin/busybox"))?;
    copy_executable(
        &paths::repository().join("xtask/src/vm/init.sh"),
        &root.join("init"),
    )?;
    for name in LIBRARIES.into_iter().chain([arch.loader()]) {
        let library = command(arch.tool("gcc"), &format!("-print-file-name={name}")).read()?;
        copy_executable(Path::new(library.trim()), &root.join("lib").join(name))?;
    }
    symlink("lib", root.join("lib64"))?;
    copy_executable(&product.tracer, &root.join("bin/npu-trace"))?;
    fs::create_dir(root.join("stand-in"))?;
    let parts = ["Ascend", "bin", "site-packages", "spare"].map(|part| product.stand_in.join(part));
    command("cp", "-a").args(parts).arg(root.join("stand-in")).run()
}

/// Returns the archive, whose `/init` runs the tests that `filters` select.
pub fn assemble(arch: Arch, filters: &[&str]) -> Result<PathBuf> {
    let root = directory(arch).join("root");
    fill_root(arch, &root)?;

    // The tests know their helper programs by the paths at which they were built.
    let programs = build_tests(arch)?;
    for program in &programs {
        let copy = root.join(program.strip_prefix("/")?);
        copy_executable(program, &copy)?;
        command(arch.tool("strip"), "").arg(copy).run()?;
    }
    let tests = programs
        .iter()
        .find(|path| path.to_string_lossy().contains("/end_to_end-"));
    fs::write(
        root.join("run-tests.sh"),
        script(tests.context("the tests were not built")?, filters),
    )?;

    pack(&root)
}

/// Writes the archive beside `root`, and returns its path.
pub fn pack(root: &Path) -> Result<PathBuf> {
    let archive = root.with_file_name("initramfs");
    command("sh", "-c")
        .arg(r#"find . | "$0" cpio -o -H newc -R 0:0"#)
        .arg(debian::busybox(Arch::HOST)?)
        .current_dir(root)
        .stdout(File::create(&archive)?)
        .run()?;
    Ok(archive)
}

/// A filter that selects nothing fails the run, so that renaming a test cannot quietly drop it.
fn script(tests: &Path, filters: &[&str]) -> String {
    let tests = tests.display();
    let filters = filters.join(" ");
    format!(
        r#"export CI=true NPU_TRACE_BIN=/bin/npu-trace NPU_TRACE_STAND_IN=/stand-in
export NPU_TRACE_TEST_WITHOUT=trace-processor,torch,browser,gdb,perf,py-spy NPU_TRACE_TEST_TIME_SCALE={TIME_SCALE}
'{tests}' --list >/tmp/tests
for filter in {filters}; do
    grep -q "$filter" /tmp/tests || {{ echo "no test is named like $filter"; exit 1; }}
done
'{tests}' --color never --test-threads 1 {filters}
"#
    )
}

fn build_product(arch: Arch, directory: &Path) -> Result<Product> {
    if arch == Arch::HOST {
        build::run()?;
        return Ok(Product {
            tracer: paths::tracer(),
            stand_in: paths::stand_in(),
        });
    }
    install_cross_compilers(arch)?;
    heading(&format!(
        "Building npu-trace and the stand-in for {}",
        arch.name()
    ));
    let arguments = format!("build {} --package npu-trace", build::QUICK_RELEASE);
    let tracer = executables(arch, &arguments)?
        .pop()
        .context("npu-trace was not built")?;
    let stand_in = directory.join("stand-in");
    build::make_stand_in(&stand_in)
        .args([
            format!("CC={}", arch.tool("gcc")),
            format!("CXX={}", arch.tool("g++")),
        ])
        .run()?;
    Ok(Product { tracer, stand_in })
}

fn build_tests(arch: Arch) -> Result<Vec<PathBuf>> {
    heading(&format!("Building the tests for {}", arch.name()));
    executables(arch, "test --no-run --package npu-trace-tests --test end_to_end")
}

fn install_cross_compilers(arch: Arch) -> Result<()> {
    let package = format!("g++-{}-linux-gnu", arch.name().replace('_', "-"));
    install::programs(&[(&arch.tool("g++"), &package)])?;
    install::rust_target(&arch.triple())
}

/// Runs Cargo, and returns the programs that it names.
fn executables(arch: Arch, arguments: &str) -> Result<Vec<PathBuf>> {
    let mut cargo = cargo(&format!(
        "{arguments} --locked --message-format json-render-diagnostics"
    ));
    if arch != Arch::HOST {
        cargo
            .args(["--target", &arch.triple()])
            .env(arch.linker_variable(), arch.tool("gcc"));
    }
    let messages = cargo.read()?;
    let paths = messages
        .split(r#""executable":""#)
        .skip(1)
        .filter_map(|rest| rest.split('"').next());
    Ok(paths.map(PathBuf::from).collect())
}

pub fn copy_executable(from: &Path, to: &Path) -> Result<()> {
    ensure!(from.exists(), "{} is missing", from.display());
    fs::create_dir_all(to.parent().context("a file has a directory")?)?;
    fs::copy(from, to)?;
    Ok(fs::set_permissions(to, Permissions::from_mode(0o755))?)
}
