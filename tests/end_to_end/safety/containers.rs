//! Jobs in containers: namespaces of their own, another user, a read-only root, old C libraries, and files that
//! have changed since they started.

use std::fs;
use std::path::{Path, PathBuf};

use harness::{Comparison, Job, Outcome, StandIn, Stream, Trace, Tracer, require, settings};

use super::kernels::{assert_correct_capture, assert_steps_and_kernels};
use super::support::{CONFINE, expect_notice, maps, small_trainer, status_field, variant};

/// A trainer in a container, and its pid on the host.
struct Container {
    job: Job,
    pid: u32,
}

impl Container {
    /// Starts a container on the machine's own C library. A tracer inside needs its binary, and `/sys` for perf
    /// events.
    fn start(stand_in: &StandIn) -> Self {
        let system = ["/lib", "/lib64", "/sys", "/usr"]
            .map(PathBuf::from)
            .into_iter()
            .filter(|path| path.exists());
        Self::with_shared_paths(stand_in, system.chain([settings::tracer()]).collect())
    }

    fn with_shared_paths(stand_in: &StandIn, paths: Vec<PathBuf>) -> Self {
        let wrapper = [vec![CONFINE.into(), "container".into()], paths, vec!["--".into()]].concat();
        let job = small_trainer("--fork-every 2")
            .on(stand_in)
            .under(&wrapper)
            .start();
        let announced = |lines: &[String]| {
            lines
                .iter()
                .find_map(|line| line.strip_prefix("pid ")?.parse().ok())
        };
        let pid = job.process().wait_for(Stream::Stdout, "its pid", announced);

        for name in ["user", "mnt", "pid", "net"] {
            let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/{name}")).unwrap();
            assert_ne!(namespace(&format!("{pid}")), namespace("self"));
        }
        assert!(!status_field(pid, "Uid").unwrap().starts_with('0'));
        assert!(
            fs::write(format!("/proc/{pid}/root/file"), "").is_err(),
            "the root is writable"
        );
        assert!(maps(pid).contains(" /opt/job/Ascend/"));
        assert!(!Path::new("/opt/job").exists());
        Self { job, pid }
    }

    /// The second capture finds the agent resident.
    fn assert_two_captures_are_correct(self) {
        let traces = [(); 2].map(|()| Tracer::attach_to(self.pid, "").run().expect_status(0).trace());
        let truth = self.job.finish();
        for trace in &traces {
            assert_correct_capture(trace, &truth);
        }
    }

    /// Asserts that probes give the host's side, and that libmspti stays out.
    fn assert_only_the_host_side_is_captured(self) {
        let trace = expect_notice(Tracer::attach_to(self.pid, "").run(), "no_device_data").trace();
        assert!(!maps(self.pid).contains("libmspti"));
        Comparison::new(&trace, &self.job.finish()).assert_host_side();
    }

    /// The tracer, in the container's namespaces that `options` name. It writes to the job's `/output`.
    fn trace_from_inside(&self, options: &str) -> (Outcome, Trace) {
        let wrapper = format!("nsenter -t {} {options}", self.pid);
        let tracer = Tracer::attach_to(1, "-o /output/inside.pftrace");
        let outcome = tracer.under(&wrapper.split(' ').collect::<Vec<_>>()).run();
        let file = PathBuf::from(format!("/proc/{}/root/output/inside.pftrace", self.pid));
        assert!(file.exists(), "there is no trace:\n{}", outcome.stderr);
        (outcome, Trace::load(&file))
    }
}

fn on_old_glibc(version: &str) {
    let stand_in = variant(&format!("glibc-{version}"));
    let sysroot = fs::read_link(stand_in.root().join("sysroot")).unwrap();
    let container = Container::with_shared_paths(&stand_in.copy(), vec![sysroot]);
    assert!(maps(container.pid).contains(&format!("/libc-{version}.so")));
    container.assert_two_captures_are_correct();
}

#[test]
fn a_job_in_its_own_namespaces_is_traced_from_the_host() {
    require!(Root);
    Container::start(&StandIn::private()).assert_two_captures_are_correct();
}

#[test]
fn a_job_in_its_own_namespaces_is_traced_from_inside_them() {
    require!(Root, Program("nsenter"));
    let container = Container::start(&StandIn::private());
    let (outcome, trace) = container.trace_from_inside("-m -p -n -i");
    outcome.expect_status(0);
    Comparison::new(&trace, &container.job.finish()).assert_everything();
}

#[test]
fn a_tracer_with_only_the_containers_privileges_works_through_the_agent() {
    require!(Root, Program("nsenter"));
    let container = Container::start(&StandIn::private());
    let (outcome, trace) = container.trace_from_inside("-U -m -p -n -i");
    outcome.expect_status(3);
    assert_eq!(trace.notice_kinds().first(), Some(&"no_probes"));
    assert_steps_and_kernels(&trace, &container.job.finish());
}

#[test]
fn the_agent_loads_into_glibc_2_17() {
    require!(Root, StandInMspti);
    on_old_glibc("2.17");
}

#[test]
fn the_agent_loads_into_glibc_2_28() {
    require!(Root, StandInMspti);
    on_old_glibc("2.28");
}

#[test]
fn libraries_that_were_deleted_are_still_probed() {
    require!(Root);
    let stand_in = StandIn::private();
    let container = Container::start(&stand_in);
    for part in ["Ascend", "site-packages"] {
        fs::remove_dir_all(stand_in.root().join(part)).unwrap();
    }
    container.assert_only_the_host_side_is_captured();
}

#[test]
fn the_libmspti_of_an_install_that_replaced_the_mapped_one_is_not_loaded() {
    require!(Root);
    let stand_in = StandIn::private();
    let upgrade = StandIn::private();
    let container = Container::start(&stand_in);
    fs::remove_dir_all(stand_in.root().join("Ascend")).unwrap();
    fs::rename(upgrade.root().join("Ascend"), stand_in.root().join("Ascend")).unwrap();
    container.assert_only_the_host_side_is_captured();
}

#[test]
fn a_framework_that_was_replaced_is_probed_as_it_is_mapped() {
    require!(Root);
    let stand_in = StandIn::private();
    let container = Container::start(&stand_in);
    let library = stand_in.root().join("site-packages/torch/lib/libtorch_cpu.so");
    fs::remove_file(&library).unwrap();
    fs::copy(stand_in.libmspti(), library).unwrap();
    container.assert_two_captures_are_correct();
}
