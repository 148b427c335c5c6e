//! A server on a host of its own: real vLLM on the CPU, or a tree of processes like vLLM's on the stand-in.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use crate::{Host, Job, JobBuilder, Process, Stream, Tracer, settings, wait_until};

const MODEL: &str = "/var/tmp/model";
const SERVE: &str = "--served-model-name tiny --host 127.0.0.1 --skip-tokenizer-init --enforce-eager \
    --max-model-len 128 --max-num-batched-tokens 128 --max-num-seqs 4 --kv-cache-memory-bytes 50000000 \
    --gpu-memory-utilization 0.1 --worker-extension-cls vllm_faults.Faults";
/// vLLM takes minutes to start on a loaded machine, which is longer than one wait.
const START_WAITS: u32 = 6;

/// A running server. Dropping it ends all of its processes.
pub struct Server {
    pub job: Job,
    // The host is dropped last.
    pub host: Host,
}

fn stacks() -> PathBuf {
    settings::repository().join("tests/stacks")
}

fn vllm_python(script: &str, arguments: &str) -> JobBuilder {
    with_vllm_variables(Job::script(
        "vllm/bin/python",
        &format!("../stacks/{script}"),
        arguments,
    ))
}

/// Sets what vLLM needs to run on the CPU.
pub fn with_vllm_variables(job: JobBuilder) -> JobBuilder {
    let search_path = env::join_paths([stacks(), stacks().join("cpu_only")]).unwrap();
    job.offline(false)
        // OpenCV changes this variable. If it is the first in the environment, setproctitle then sets no title.
        .without_env("LD_LIBRARY_PATH")
        .env("PYTHONPATH", search_path)
        .env("STEP_SLEEP", "0")
        .env("TORCHDYNAMO_DISABLE", "1")
        .env("VLLM_NO_USAGE_STATS", "1")
        .env("VLLM_HOST_IP", "127.0.0.1")
        .env("VLLM_CPU_OMP_THREADS_BIND", "nobind")
}

impl Server {
    /// Starts `vllm serve` with a tiny model and further arguments, such as `-tp 2`, and waits until it listens.
    pub fn vllm(arguments: &str) -> Self {
        let host = Host::boot("node");
        vllm_python("vllm_model.py", MODEL).inside(&host).spawn().wait();
        let command = Job::program(
            settings::tool("vllm/bin/vllm"),
            &format!("serve {MODEL} {SERVE} {arguments}"),
        );
        let job = with_vllm_variables(command).inside(&host).spawn();
        let is_ready = || {
            let texts = [Stream::Stdout, Stream::Stderr].map(|stream| job.process().text(stream));
            assert_eq!(job.process().status(), None, "vLLM has ended");
            texts.concat().contains("Application startup complete")
        };
        let deadline = Instant::now() + START_WAITS * settings::wait_timeout();
        while !is_ready() {
            assert!(Instant::now() < deadline, "vLLM did not start");
            thread::sleep(Duration::from_millis(200));
        }
        Self { job, host }
    }

    /// Starts serving_tree.py, and waits for some steps. The variables are inherited by all its processes.
    pub fn tree(variables: &[(&str, &str)]) -> Self {
        let mut job = Job::titled("serving_tree.py", "");
        for (name, value) in variables {
            job = job.env(name, value);
        }
        Self::start(job)
    }

    /// Starts serving_graphs.py with these arguments, and waits for some steps.
    pub fn with_graphs(arguments: &str) -> Self {
        Self::start(Job::titled("serving_graphs.py", arguments).env("STEP_SLEEP", "0.002"))
    }

    fn start(job: JobBuilder) -> Self {
        let host = Host::boot("node");
        let job = job.inside(&host).spawn();
        job.wait_until_steps(4);
        Self { job, host }
    }

    /// Starts vllm_client.py with these arguments.
    pub fn client(&self, arguments: &str) -> Job {
        vllm_python("vllm_client.py", arguments)
            .inside(&self.host)
            .spawn()
    }

    /// The client's lines for the first requests, which are the same in every run.
    pub fn answers(&self, requests: usize) -> String {
        let client = self.client(&format!("--requests {requests}"));
        assert!(client.process().wait().success(), "a request failed");
        client.process().text(Stream::Stdout)
    }

    /// The pid of the API server, as this machine sees it.
    pub fn pid(&self) -> u32 {
        self.job.process().child()
    }

    /// The pid of the process that has this title, as this machine sees it.
    #[track_caller]
    pub fn pid_of(&self, title: &str) -> u32 {
        wait_until(&format!("a process is called {title}"), || {
            Process::descendants_of(self.job.pid()).into_iter().find(|pid| {
                fs::read_to_string(format!("/proc/{pid}/cmdline"))
                    .is_ok_and(|line| line.trim_end_matches(['\0', ' ']) == title)
            })
        })
    }

    /// A command of npu-trace on the API server.
    pub fn tracer(&self, command: &str, arguments: &str) -> Tracer {
        Tracer::on(self.pid(), command, arguments)
    }

    /// Plants a fault of faults.py, such as `stuck 1`, and waits until a step has met it.
    #[track_caller]
    pub fn plant(&self, fault: &str) {
        let count = |lines: &[String]| lines.iter().filter(|line| line.contains("planted in ")).count();
        let process = self.job.process();
        let known = process.wait_for(Stream::Stdout, "any line", |lines| Some(count(lines)));
        let draft = self.job.directory().join("faults.new");
        fs::write(&draft, fault).unwrap();
        fs::rename(draft, self.job.directory().join("faults")).unwrap();
        process.wait_for(Stream::Stdout, "the fault", |lines| {
            (count(lines) > known).then_some(())
        });
    }

    pub fn remove_fault(&self) {
        fs::remove_file(self.job.directory().join("faults")).unwrap();
    }
}
