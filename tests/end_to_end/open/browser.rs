//! When a browser is started, and what it is told. A script stands in for `xdg-open`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use harness::{require, scratch_directory, wait_until};

use super::*;

const AS_NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

#[test]
fn a_browser_starts_only_for_a_user_at_a_display_and_its_command_line_has_no_token() {
    require!(Root, Program("ip"), Program("setpriv"));
    in_own_network(|| {
        let directory = scratch_directory();
        let path = |name| directory.path().join(name);
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        fs::write(path("opener"), "#!/bin/sh\necho \"$@\" >>\"$TMPDIR/started\"\n").unwrap();
        for (from, to) in [
            (path("opener"), "xdg-open"),
            (settings::tracer(), "npu-trace"),
            (released_trace(), "job"),
        ] {
            Process::output_of(Command::new("install").arg(from).arg(path(to)));
        }
        let at_display = || {
            let search_path = format!("{}:/usr/bin:/bin", directory.path().display());
            let tracer = open("").with_binary(path("npu-trace")).arg(path("job"));
            tracer
                .env("PATH", search_path)
                .env("TMPDIR", directory.path())
                .env("DISPLAY", ":0")
        };
        let as_user = || at_display().under(&AS_NOBODY);
        let pages = || {
            let paths = fs::read_dir(&directory)
                .unwrap()
                .map(|entry| entry.unwrap().path());
            paths
                .filter(|path| path.extension().is_some())
                .collect::<Vec<_>>()
        };

        for without_browser in [
            at_display(),
            as_user().env("DISPLAY", ""),
            as_user().env("SSH_CONNECTION", "192.0.2.7 50000 192.0.2.1 22"),
            as_user().arg("--no-browser"),
            as_user().arg("--json"),
        ] {
            let tracer = without_browser.start();
            tracer.wait_for("Serving until");
            assert_eq!(pages().len(), 0);
        }

        let tracer = as_user().start();
        let started = wait_until("the browser has started", || {
            fs::read_to_string(path("started"))
                .ok()
                .filter(|text| text.ends_with('\n'))
        });
        let [page] = &pages()[..] else {
            panic!("{:?}", pages())
        };
        assert_eq!(started, format!("{}\n", page.display()));
        assert_eq!(page.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        let content = fs::read_to_string(page).unwrap();

        tracer.signal(libc::SIGINT);
        let outcome = tracer.wait().expect_status(0);
        let url = outcome.stdout.split_whitespace().last().unwrap();
        assert!(content.contains(&format!("url={url}\"")), "{content}");
        assert_eq!(pages().len(), 0);
    });
}
