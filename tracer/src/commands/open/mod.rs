//! `open`: serves one trace on loopback, behind an address that opens the Perfetto UI at a finding.
//!
//! - `ui` says which copy of the UI is used, and finds the files of a local one.
//! - `link` makes the UI's parameters: the span of time and the pinned tracks.
//! - `routes` decides who may read what, and `server` and `file_body` carry that over HTTP.
//! - `ssh` and `browser` get the user to the address.

mod browser;
mod file_body;
mod link;
mod routes;
mod server;
mod ssh;
mod ui;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result, bail};
use tracer_analysis::formats::perfetto::StoredFinding;
use tracer_analysis::merge::TraceOverview;
use tracer_analysis::model::text::counted;
use tracer_analysis::model::{Diagnostic, RangeSet, Usage};

pub use self::browser::{LaunchPage, start_browser};
use self::link::View;
use self::routes::Routes;
pub use self::server::Server;
use self::ssh::SshLogin;
pub use self::ui::PUBLIC_UI;
use self::ui::{UI_PORT, Ui};

/// A trace whose address is known, and whose server has yet to run.
pub struct Opened {
    pub trace: TraceOverview,
    /// The finding at which the UI opens.
    pub finding: Option<StoredFinding>,
    /// The address for the browser.
    pub url: String,
    /// The port on this host.
    pub port: u16,
    /// The command that forwards the port, if the user is logged in through ssh.
    pub ssh: Option<String>,
    pub server: Server,
}

/// `finding` counts from 1. `ui` is the folder or the address of a Perfetto UI.
pub fn run(path: &Path, finding: Option<usize>, ui: &Path) -> Result<Opened> {
    let ui = Ui::find(ui)?;
    let login = SshLogin::find();
    // The port comes before the trace, because reading that can take long.
    let listener = listen(ui.is_local() || login.is_some())?;
    let port = listener.local_addr()?.port();
    let browser_port = if ui.is_local() { port } else { UI_PORT };

    let trace = TraceOverview::read(path)?;
    let finding = choose_finding(&trace.findings, finding)?.cloned();
    let view = View::of(&trace, finding.as_ref());
    let routes = Routes::new(&trace, ui, view)?;
    Ok(Opened {
        url: routes.entry_url(browser_port),
        port,
        ssh: login.map(|login| login.forwarding_command(browser_port, port)),
        server: Server::new(listener, routes).context("cannot start the server")?,
        trace,
        finding,
    })
}

/// Another port serves as well if the UI is our own copy, or if ssh can forward the UI's port to it.
fn listen(may_use_any_port: bool) -> Result<TcpListener> {
    let result = match TcpListener::bind((Ipv4Addr::LOCALHOST, UI_PORT)) {
        Err(_) if may_use_any_port => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)),
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let text =
                format!("port {UI_PORT} is in use, and the Perfetto UI can read a trace from no other");
            bail!(Diagnostic::new(text).with_advice(
                "Stop what has it: another `npu-trace open`, an `ssh -L`, or Perfetto's `trace_processor --httpd`. \
                 With --ui DIR, any port will do."
            ));
        }
        result => result,
    };
    result.context("cannot listen on 127.0.0.1")
}

/// With no number, this is the first finding that the trace can show.
fn choose_finding(findings: &[StoredFinding], number: Option<usize>) -> Result<Option<&StoredFinding>> {
    let Some(number) = number else {
        return Ok(findings.iter().find(|finding| finding.place.is_some()));
    };
    let Some(finding) = findings.iter().find(|finding| finding.number == number) else {
        bail!(Usage::new(
            format!(
                "there is no finding {number}: the trace has {}",
                counted(findings.len(), "finding")
            ),
            "Without --finding, they are listed with their numbers."
        ));
    };
    if finding.place.is_none() {
        let ranks: RangeSet = finding.ranks.iter().map(|&rank| u64::from(rank)).collect();
        let text = format!(
            "finding {number} is about {}, and the trace lacks the steps that show it",
            ranks.labelled("rank")
        );
        bail!(
            Diagnostic::new(text)
                .with_advice("Capture it with `npu-trace attach --ranks`, or choose another.")
        );
    }
    Ok(Some(finding))
}
