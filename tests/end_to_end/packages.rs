//! What `cargo xtask dist` made, installed outside the checkout.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use harness::{Process, Tracer, require, scratch_directory, settings};

use crate::support::{Capture, light_trainer};

/// The path of the built package whose name ends like this.
fn package(suffix: &str) -> String {
    let directory = settings::repository().join("target/dist");
    let paths = fs::read_dir(directory)
        .expect("`cargo xtask dist` has run")
        .map(|entry| entry.unwrap().path());
    paths
        .map(|path| path.display().to_string())
        .find(|path| path.ends_with(suffix))
        .unwrap()
}

fn shell(directory: &Path, script: &str) -> String {
    Process::output_of(Command::new("sh").args(["-ec", script]).current_dir(directory))
}

#[track_caller]
fn assert_traces(program: PathBuf, wrapper: &[String]) {
    let job = light_trainer("").start();
    let outcome = Tracer::attach(&job, "--iterations 2")
        .with_binary(program)
        .under(wrapper)
        .run()
        .expect_status(0);
    Capture::of(outcome, job).compare().assert_everything();
}

#[test]
#[ignore = "slow tier"]
fn the_tarball_traces_on_glibc_2_17_and_has_manual_pages_and_completions() {
    require!(Root, Program("zsh"), Program("fish"), Program("man"));
    let directory = scratch_directory();
    let sums = shell(
        &settings::repository().join("target/dist"),
        "sha256sum --check SHA256SUMS",
    );
    assert_eq!(sums.matches(": OK").count(), 10);
    let run = |script: &str| shell(directory.path(), script);
    run(&format!(
        "tar --strip-components 1 -xf '{}'",
        package(&format!("{ARCH}.tar.gz"))
    ));

    let old = settings::stand_in()
        .join("variants/glibc-2.17/sysroot/lib64")
        .display()
        .to_string();
    let loader = [
        format!("{old}/ld-2.17.so"),
        "--inhibit-cache".into(),
        "--library-path".into(),
        old,
    ];
    assert_traces(directory.path().join("bin/npu-trace"), &loader);

    assert!(run("MANPATH=share/man man npu-trace-attach").contains("--start-step"));
    let bash = ". share/bash-completion/completions/npu-trace; COMP_WORDS=(npu-trace att) COMP_CWORD=1; \
                $(complete -p npu-trace | grep -o \"_npu[a-z_-]*\") npu-trace att npu-trace; echo $COMPREPLY";
    assert_eq!(run(&format!("bash -c '{bash}'")).trim(), "attach");
    let fish =
        "source share/fish/vendor_completions.d/npu-trace.fish; complete -C \"npu-trace attach --iter\"";
    assert!(run(&format!("fish -c '{fish}'")).starts_with("--iterations"));
    run("zsh -n share/zsh/site-functions/_npu-trace");
}

#[test]
#[ignore = "slow tier"]
fn the_deb_and_the_rpm_install_and_trace() {
    require!(Root, Program("rpm"));
    let deb = package(if ARCH == "x86_64" {
        "amd64.deb"
    } else {
        "arm64.deb"
    });
    // The C library is in neither of those empty databases.
    for install in [
        format!("mkdir -p var/lib/dpkg; dpkg --root \"$PWD\" --force-depends --install '{deb}'"),
        format!(
            "rpm --root \"$PWD\" --nodeps --install '{}'",
            package(&format!("{ARCH}.rpm"))
        ),
    ] {
        let root = scratch_directory();
        shell(root.path(), &install);
        assert_traces(root.path().join("usr/bin/npu-trace"), &[]);
        for file in [
            "lib/systemd/system/npu-trace-monitor.service",
            "share/man/man1/npu-trace.1.gz",
        ] {
            assert!(root.path().join("usr").join(file).exists(), "{file}");
        }
    }
}

#[test]
#[ignore = "slow tier"]
fn the_wheel_installs_and_traces() {
    require!(Root, Pythons);
    let directory = scratch_directory();
    let python = settings::tool("pythons/3.8/bin/python");
    let wheel = package(&format!("{ARCH}.whl"));
    shell(
        directory.path(),
        &format!(
            "'{}' -m venv .; bin/pip install --no-index '{wheel}'",
            python.display()
        ),
    );
    assert_traces(directory.path().join("bin/npu-trace"), &[]);
}

/// The Kubernetes tests run an image that differs from this one only in its binary.
#[test]
#[ignore = "slow tier"]
fn the_image_traces_with_its_own_libraries() {
    require!(Root);
    let directory = scratch_directory();
    let unpack = format!(
        "tar -xf '{}'; mkdir root
         for layer in $(grep -o 'blobs/[^\"]*' manifest.json | tail -n +2); do tar -xf $layer -C root; done
         chroot root /bin/sh -c 'PATH=/usr/bin; npu-trace --version'",
        package(&format!("{ARCH}.oci.tar"))
    );
    assert!(shell(directory.path(), &unpack).starts_with("npu-trace "));

    let libraries = format!("{}/root/usr/lib/{ARCH}-linux-gnu", directory.path().display());
    let loader = [
        shell(directory.path(), &format!("printf %s {libraries}/ld-linux*"))
            .trim()
            .into(),
        "--inhibit-cache".into(),
        "--library-path".into(),
        libraries,
    ];
    assert_traces(directory.path().join("root/usr/bin/npu-trace"), &loader);
}

/// This test builds what is committed.
#[test]
#[ignore = "slow tier"]
fn cargo_installs_it_from_git_with_no_bpf_toolchain() {
    require!(Root, Program("git"));
    let directory = scratch_directory();
    let script = r#"mkdir shadow; ln -s /bin/false shadow/bpf-linker
        PATH="$PWD/shadow:$PATH" cargo install --quiet --locked --root . --git "file://$0" npu-trace"#;
    let mut install = Command::new("sh");
    install
        .args(["-ec", script])
        .arg(settings::repository())
        .current_dir(&directory)
        .env_remove("RUSTC_BOOTSTRAP");
    assert!(install.status().unwrap().success());
    assert_traces(directory.path().join("bin/npu-trace"), &[]);
}
