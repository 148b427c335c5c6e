//! Answers HTTP requests until Ctrl-C.
//!
//! It has a runtime of its own on the calling thread, because `os::runtime` exists only on Linux.

use std::future;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
#[cfg(unix)]
use tokio::signal::unix::{Signal as CtrlC, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC, ctrl_c};
use tokio::time;

use super::routes::Routes;

const MAX_REQUEST_BYTES: usize = 64 << 10;
/// The time that a client has to send its request. A download may take as long as it needs.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a connection that could not be accepted, as when no file can be opened.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A server that listens already. Requests and Ctrl-C wait until it runs.
pub struct Server {
    ctrl_c: CtrlC,
    runtime: Runtime,
}

impl Server {
    pub(super) fn new(listener: std::net::TcpListener, routes: Routes) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let context = runtime.enter();
        listener.set_nonblocking(true)?;
        runtime.spawn(accept_clients(TcpListener::from_std(listener)?, Arc::new(routes)));
        #[cfg(unix)]
        let ctrl_c = signal(SignalKind::interrupt())?;
        #[cfg(windows)]
        let ctrl_c = ctrl_c()?;
        drop(context);
        Ok(Self { ctrl_c, runtime })
    }

    pub fn run_until_ctrl_c(mut self) {
        self.runtime.block_on(self.ctrl_c.recv());
    }
}

async fn accept_clients(listener: TcpListener, routes: Arc<Routes>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve_client(stream, routes.clone()))),
            Err(_) => time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// Answers one request, and closes the connection. So a client without the token cannot hold it for long.
async fn serve_client(stream: TcpStream, routes: Arc<Routes>) {
    let service = service_fn(|request| future::ready(routes.respond(&request)));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST_BYTES)
        .keep_alive(false)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = connection.await {
        log::info!("a request failed: {error}");
    }
}
