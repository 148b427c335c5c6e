//! Decides what each request gets.
//!
//! A trace can be private, and loopback is open to every user of the host and every page in the browser. So:
//!
//! - Every path begins with a random token, which only the printed address has.
//! - The `Host` must be a name of loopback. A site that makes its own name resolve to loopback gets nothing.
//! - Of other origins, only that of the UI may read, and only the trace.
//!
//! | Path | Answer |
//! |---|---|
//! | `/TOKEN/` | A redirection to the UI, with the view as its parameters. |
//! | `/TOKEN/trace/NAME` | The trace. |
//! | `/TOKEN/ui/...` | The files of a local UI. |

use std::fs::File;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use hyper::http::response::Builder;
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode, header};
use tracer_analysis::merge::TraceOverview;

use super::file_body::FileBody;
use super::link::View;
use super::ui::{self, UI_PORT, Ui};

const LOOPBACK_NAMES: [&str; 2] = ["127.0.0.1", "localhost"];
/// A local UI may reach nothing but this server. It would otherwise ask Google's hosts, and port 9001.
const LOCAL_UI_POLICY: &str =
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'none'";

/// All that is served.
pub(super) struct Routes {
    token: String,
    /// It stays open, so the trace is the one that was read even if its name is given to another file.
    trace: Arc<Mutex<File>>,
    /// The UI shows this name.
    trace_name: String,
    ui: Ui,
    view: View,
}

impl Routes {
    pub fn new(trace: &TraceOverview, ui: Ui, view: View) -> Result<Self> {
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| anyhow!("cannot get random numbers: {error}"))?;
        let name = trace.path.file_name().unwrap_or_default().to_string_lossy();
        let is_plain = |character: char| character.is_ascii_alphanumeric() || "._-".contains(character);
        Ok(Self {
            token: u128::from_le_bytes(random).to_string(),
            trace: Arc::new(Mutex::new(trace.file.try_clone()?)),
            trace_name: name.replace(|character| !is_plain(character), "_"),
            ui,
            view,
        })
    }

    /// The address to give to a browser that reaches this server at `port`.
    pub fn entry_url(&self, port: u16) -> String {
        format!("http://127.0.0.1:{port}/{}/", self.token)
    }

    pub fn respond<B>(&self, request: &Request<B>) -> Result<Response<FileBody>> {
        let response = Response::builder()
            .header(header::CACHE_CONTROL, "no-store")
            .header(header::REFERRER_POLICY, "no-referrer")
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff");
        let Some(host) = loopback_host(request) else {
            return empty(response, StatusCode::FORBIDDEN);
        };
        let Some(path) = self.after_token(request.uri().path()) else {
            return empty(response, StatusCode::NOT_FOUND);
        };
        let is_trace = path.strip_prefix("trace/") == Some(&self.trace_name);
        let response = match (request.headers().get(header::ORIGIN), &self.ui) {
            (None, _) => response,
            (Some(origin), _) if *origin == format!("http://{host}") => response,
            (Some(origin), Ui::Hosted { origin: allowed, .. }) if is_trace && origin == allowed => response
                .header(header::ACCESS_CONTROL_ALLOW_ORIGIN, allowed)
                // Some browsers ask for this before a public site may read from loopback.
                .header("access-control-allow-private-network", "true"),
            (Some(_), _) => return empty(response, StatusCode::FORBIDDEN),
        };
        match *request.method() {
            Method::GET | Method::HEAD if is_trace => {
                let response = response.header(header::CONTENT_TYPE, "application/octet-stream");
                Ok(response.body(FileBody::of(self.trace.clone())?)?)
            }
            Method::GET | Method::HEAD if path.is_empty() => empty(
                response.header(header::LOCATION, self.ui_url(&host)),
                StatusCode::FOUND,
            ),
            Method::GET | Method::HEAD => self.respond_with_ui_file(response, path),
            Method::OPTIONS => empty(response, StatusCode::NO_CONTENT),
            _ => empty(response, StatusCode::METHOD_NOT_ALLOWED),
        }
    }

    fn respond_with_ui_file(&self, response: Builder, path: &str) -> Result<Response<FileBody>> {
        let (Ui::Local(folder), Some(name)) = (&self.ui, path.strip_prefix("ui/")) else {
            return empty(response, StatusCode::NOT_FOUND);
        };
        let name = if name.is_empty() { ui::FIRST_PAGE } else { name };
        let Some(file) = ui::open_inside(folder, name) else {
            return empty(response, StatusCode::NOT_FOUND);
        };
        let response = response
            .header(header::CONTENT_TYPE, ui::content_type(name))
            .header(header::CONTENT_SECURITY_POLICY, LOCAL_UI_POLICY);
        Ok(response.body(FileBody::of(Arc::new(Mutex::new(file)))?)?)
    }

    /// The rest of a path that begins with the token. How long this takes does not tell how much of a guess is right.
    fn after_token<'a>(&self, path: &'a str) -> Option<&'a str> {
        let path = path.strip_prefix('/')?;
        let (guess, rest) = path.split_once('/').unwrap_or((path, ""));
        let pairs = guess.bytes().zip(self.token.bytes());
        let difference = pairs.fold(0, |difference, (guessed, right)| difference | (guessed ^ right));
        (guess.len() == self.token.len() && difference == 0).then_some(rest)
    }

    /// `host` is how the browser reaches this server, which may be through another port.
    fn ui_url(&self, host: &Authority) -> String {
        let Self {
            token, trace_name, ..
        } = self;
        let fragment = |host: &str| {
            self.view
                .fragment(&format!("http://{host}/{token}/trace/{trace_name}"))
        };
        match &self.ui {
            Ui::Hosted { origin, path } => {
                format!("{origin}{path}{}", fragment(&format!("127.0.0.1:{UI_PORT}")))
            }
            Ui::Local(_) => format!("/{token}/ui/{}", fragment(host.as_str())),
        }
    }
}

/// The request's `Host`, if that is a name of loopback.
fn loopback_host<B>(request: &Request<B>) -> Option<Authority> {
    let host = Authority::try_from(request.headers().get(header::HOST)?.as_bytes()).ok()?;
    (LOOPBACK_NAMES.contains(&host.host()) && !host.as_str().contains('@')).then_some(host)
}

fn empty(response: Builder, status: StatusCode) -> Result<Response<FileBody>> {
    Ok(response.status(status).body(FileBody::default())?)
}
