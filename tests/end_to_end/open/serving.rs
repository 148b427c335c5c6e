//! What the server gives, and to whom.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::symlink;

use harness::{require, scratch_directory};
use tempfile::TempDir;

use super::*;

const LOOPBACK: &str = "Host: 127.0.0.1:9001";
const SSH_LOGIN: &str = "192.0.2.7 50000 192.0.2.1 2222";

struct Reply {
    status: u16,
    /// In lower case.
    headers: String,
    body: Vec<u8>,
}

impl Served {
    /// `TOKEN` in the request's line stands for the token.
    fn ask(&self, line: &str, headers: &[&str]) -> Reply {
        let token = self.url().split('/').nth(3).unwrap();
        let port = self.result["port"].as_u64().unwrap() as u16;
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let line = line.replace("TOKEN", token);
        write!(stream, "{line} HTTP/1.1\r\n{}\r\n\r\n", headers.join("\r\n")).unwrap();
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).unwrap();
        let head_length = bytes.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4;
        Reply {
            body: bytes.split_off(head_length),
            status: String::from_utf8_lossy(&bytes[9..12]).parse().unwrap(),
            headers: String::from_utf8_lossy(&bytes).to_lowercase(),
        }
    }

    #[track_caller]
    fn assert_refuses(&self, line: &str, headers: &[&str], status: u16) {
        let reply = self.ask(line, headers);
        assert_eq!(
            (reply.status, reply.body.len()),
            (status, 0),
            "{line} {headers:?}"
        );
        assert!(!reply.headers.contains("access-control"), "{}", reply.headers);
    }
}

/// Holds the folder `ui`, and a file beside it.
fn small_ui() -> TempDir {
    let directory = scratch_directory();
    fs::create_dir_all(directory.path().join("ui/v1")).unwrap();
    for name in ["ui/index.html", "ui/v1/engine.wasm", "ui/.hidden", "private"] {
        fs::write(directory.path().join(name), name).unwrap();
    }
    symlink("../private", directory.path().join("ui/link")).unwrap();
    directory
}

#[test]
fn the_trace_is_given_only_with_the_token_on_loopback_and_to_the_uis_origin() {
    require!(Root, Program("ip"));
    in_own_network(|| {
        let served = Served::start(open("").arg(released_trace()));
        assert!(served.url().starts_with("http://127.0.0.1:9001/"));
        assert_eq!(served.result["ssh"], Value::Null);
        let entry = served.ask("GET /TOKEN/", &[LOOPBACK]);
        assert_eq!(entry.status, 302);
        let location = "location: https://ui.perfetto.dev/#!/?url=http%3a%2f%2f127.0.0.1%3a9001%2f";
        assert!(entry.headers.contains(location), "{}", entry.headers);

        let get_trace = "GET /TOKEN/trace/1.pftrace";
        for _reload in 0..2 {
            let trace = served.ask(get_trace, &[LOOPBACK, "Origin: https://ui.perfetto.dev"]);
            assert_eq!(trace.body, fs::read(released_trace()).unwrap());
            assert!(
                trace
                    .headers
                    .contains("access-control-allow-origin: https://ui.perfetto.dev\r")
            );
        }

        for path in [
            "/",
            "/1.pftrace",
            "//trace/1.pftrace",
            "/TOKEN0/",
            "/TOKEN/trace/1.json",
            "/TOKEN/ui/",
        ] {
            served.assert_refuses(&format!("GET {path}"), &[LOOPBACK], 404);
        }
        served.assert_refuses(
            "POST /status",
            &[LOOPBACK, "Origin: https://ui.perfetto.dev"],
            404,
        );
        served.assert_refuses("DELETE /TOKEN/trace/1.pftrace", &[LOOPBACK], 405);
        for origin in ["Origin: https://ui.perfetto.dev.example.org", "Origin: null"] {
            served.assert_refuses(get_trace, &[LOOPBACK, origin], 403);
        }
        for host in [
            "Host: example.org:9001",
            "Host: 127.0.0.1.example.org",
            "Accept: */*",
        ] {
            served.assert_refuses(get_trace, &[host], 403);
        }
        assert!(
            TcpStream::connect("127.0.0.2:9001").is_err(),
            "it listens on one address"
        );

        let first_url = served.url().to_owned();
        served.stop();
        assert_ne!(Served::start(open("").arg(released_trace())).url(), first_url);
    });
}

#[test]
fn a_local_ui_is_served_with_no_way_out_of_its_folder() {
    require!(Root, Program("ip"));
    in_own_network(|| {
        let directory = small_ui();
        let served = Served::start(
            open("--ui")
                .arg(directory.path().join("ui"))
                .arg(released_trace()),
        );

        assert_eq!(served.ask("GET /TOKEN/ui/", &[LOOPBACK]).body, b"ui/index.html");
        let engine = served.ask("GET /TOKEN/ui/v1/engine.wasm", &[LOOPBACK]);
        assert!(engine.headers.contains("content-type: application/wasm"));
        let forwarded = served.ask("GET /TOKEN/", &["Host: localhost:8000"]);
        assert!(
            forwarded
                .headers
                .contains("/ui/#!/?url=http%3a%2f%2flocalhost%3a8000%2f")
        );

        let absolute = directory.path().join("private").display().to_string();
        for name in [
            "../private",
            "%2e%2e/private",
            "v1/..%2f../private",
            "link",
            ".hidden",
            "v1",
            &absolute,
        ] {
            served.assert_refuses(&format!("GET /TOKEN/ui/{name}"), &[LOOPBACK], 404);
        }
        served.assert_refuses("GET /ui/index.html", &[LOOPBACK], 404);
        let from_public_ui = [LOOPBACK, "Origin: https://ui.perfetto.dev"];
        served.assert_refuses("GET /TOKEN/trace/1.pftrace", &from_public_ui, 403);
        served.stop();
    });
}

#[test]
fn if_port_9001_is_taken_another_is_used_where_the_ui_can_reach_it() {
    require!(Root, Program("ip"));
    in_own_network(|| {
        let _other_program = TcpListener::bind("127.0.0.1:9001").unwrap();
        let refused = open("").arg(released_trace()).run().expect_status(1);
        refused
            .expect_message("port 9001 is in use")
            .expect_message("--ui DIR");

        let directory = small_ui();
        let local = Served::start(
            open("--ui")
                .arg(directory.path().join("ui"))
                .arg(released_trace()),
        );
        assert!(
            local
                .url()
                .starts_with(&format!("http://127.0.0.1:{}/", local.result["port"]))
        );
        assert_eq!(local.ask("GET /TOKEN/ui/", &[LOOPBACK]).status, 200);

        let through_ssh = open("").env("SSH_CONNECTION", SSH_LOGIN).env("USER", "ada");
        let remote = Served::start(through_ssh.arg(released_trace()));
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let port = &remote.result["port"];
        let command = format!("ssh -N -L 9001:127.0.0.1:{port} -p 2222 ada@{}", host.trim());
        assert_eq!(remote.result["ssh"], command);
        assert!(remote.url().starts_with("http://127.0.0.1:9001/"));
        assert_eq!(remote.ask("GET /TOKEN/", &[LOOPBACK]).status, 302);
    });
}

#[test]
fn what_cannot_be_opened_is_refused_with_advice() {
    require!(Root, Program("ip"));
    in_own_network(|| {
        let run = |arguments| open(arguments).arg(released_trace()).run();
        run("--finding 5")
            .expect_status(2)
            .expect_message("the trace has 4 findings");
        run("--finding 0").expect_status(2);
        run("--ui missing")
            .expect_status(1)
            .expect_message("cannot read missing");
        run("--ui .").expect_status(1).expect_message("has no index.html");
        open("missing.pftrace")
            .run()
            .expect_status(1)
            .expect_message("cannot read missing.pftrace");
        let foreign = open("other.json")
            .with_file("other.json", r#"{"traceEvents": []}"#)
            .run();
        foreign
            .expect_status(1)
            .expect_message("npu-trace convert other.json -o job.pftrace");
    });
}
