//! The commands that the README and the docs show, run in their order on a host of the test's own.
//!
//! Only pids, a step's number and a function's name are replaced. Commands for other hosts find none there, so of
//! those this shows only that they are accepted; `fleet` runs their like.

use std::fs;

use harness::{Host, Job, Process, Stream, require, settings, wait_until};

use crate::support::light_trainer;

/// With the page that each is on.
fn commands() -> Vec<(String, String)> {
    let docs = fs::read_dir(settings::repository().join("docs"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let mut pages: Vec<_> = docs.filter(|it| it.extension().unwrap() == "md").collect();
    pages.push(settings::repository().join("README.md"));
    pages.sort();
    let mut commands = Vec::new();
    for page in pages {
        let (text, name) = (
            fs::read_to_string(&page).unwrap(),
            page.file_stem().unwrap().to_string_lossy(),
        );
        let blocks = text
            .split("```sh\n")
            .skip(1)
            .map(|it| it.split("```").next().unwrap());
        let lines = blocks
            .flat_map(str::lines)
            .map(|it| it.trim_start_matches("sudo "));
        let own = lines.filter(|it| it.starts_with("npu-trace "));
        commands.extend(own.map(|it| {
            (
                name.to_string(),
                it.split(['#', '|']).next().unwrap().trim().into(),
            )
        }));
    }
    commands
}

fn needs_torch((page, command): &(String, String)) -> bool {
    page == "inside" || command.starts_with("npu-trace tensors")
}

struct Reader {
    host: Host,
    job: Job,
}

impl Reader {
    /// In a fresh copy of the folder /run/files for each page.
    fn type_in(&self, page: &str, command: &str) -> Process {
        let status = fs::read_to_string(format!("/proc/{}/status", self.job.process().child())).unwrap();
        let pid = status
            .lines()
            .find(|it| it.starts_with("NSpid"))
            .unwrap()
            .rsplit('\t')
            .next()
            .unwrap();
        let command = command
            .replace("--pid 1234", &format!("--pid {pid}"))
            .replace("--pid 4102", &format!("--pid {pid}"))
            .replace(
                "--at-step 5000",
                &format!("--at-step {}", self.job.step_lines().len() + 250),
            )
            .replace("py:execute_model", "py:Job.train");
        let binary = settings::tracer();
        self.host.spawn(&format!(
            "[ -d /run/{page} ] || cp -r /run/files /run/{page}; cd /run/{page}; ln -sf '{}' /run/home/npu-trace
             PATH=/run/home:$PATH; exec {command}",
            binary.display()
        ))
    }

    fn follow(&self, commands: impl Iterator<Item = (String, String)>) -> usize {
        let has = |command: &str, words: &[&str]| words.iter().any(|it| command.contains(it));
        let (mut endless, mut count) = (None, 0);
        for (page, command) in commands {
            if !has(&command, &["--status", "--update", "--stop"]) {
                endless.take().inspect(interrupt);
            }
            let process = self.type_in(&page, &command);
            if has(&command, &["monitor --pid", "monitor --all", "--until-alert"]) {
                wait_until("it has begun", || {
                    has(
                        &process.text(Stream::Stderr),
                        &["Attached", "Monitoring", "sampled step"],
                    )
                    .then_some(())
                });
                endless = Some(process);
            } else {
                let is_remote = has(&command, &["--hosts", "--slurm-job", "--kube"]);
                let allowed: &[i32] = if is_remote { &[1] } else { &[0, 3] };
                assert!(
                    allowed.contains(&process.wait().code().unwrap()),
                    "{page}: {command}"
                );
                if command.ends_with("--stop") {
                    assert!(endless.take().unwrap().wait().success());
                }
            }
            count += 1;
        }
        endless.inspect(interrupt);
        count
    }
}

fn interrupt(process: &Process) {
    process.signal_child(libc::SIGINT);
    assert!(matches!(process.wait().code(), Some(0 | 3)));
}

#[test]
fn the_commands_for_any_job_work() {
    require!(Root, Cluster);
    let host = Host::boot("node");
    let job = light_trainer("--ranks 8").inside(&host).start();
    let trainer = job.stand_in().trainer();
    for name in ["python", "torchrun"] {
        host.write(
            format!("/run/home/{name}"),
            &format!(
                "#!/bin/sh\nexec '{}' --steps 30 --step-ms 20\n",
                trainer.display()
            ),
        );
    }
    host.run("mkdir /run/files; chmod +x /run/home/*");
    let reader = Reader { host, job };
    let files = "npu-trace attach --all --start-step 10 --iterations 2 -o job.pftrace
        cp job.pftrace yesterday.pftrace; cp job.pftrace today.pftrace
        npu-trace convert job.pftrace --ranks 0-3 -o node1.pftrace; npu-trace convert job.pftrace --ranks 4-7 -o node2.pftrace
        npu-trace convert job.pftrace --to text -o profiling/; cp -r $(ls -d profiling/*_ascend_pt | head -1) rank0_ascend_pt
        gzip -c rank0_ascend_pt/*/trace_view.json >gpu.pt.trace.json.gz";
    assert!(
        reader
            .type_in("files", &format!("sh -ec '{files}'"))
            .wait()
            .success()
    );
    assert!(reader.follow(commands().into_iter().filter(|it| !needs_torch(it))) > 40);
    reader.job.stop();
}

#[test]
fn the_commands_for_torch_work() {
    require!(Root, Torch);
    let host = Host::boot("node");
    let job = Job::torch("--step-ms 15").inside(&host).start();
    host.run(r#"mkdir /run/files; echo '{"wg_distribution": true, "collect_times": 2}' >/run/files/monitor_config.json"#);
    let reader = Reader { host, job };
    assert!(reader.follow(commands().into_iter().filter(needs_torch)) > 8);
    reader.job.stop();
}
