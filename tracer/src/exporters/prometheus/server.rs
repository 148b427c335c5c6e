//! An HTTP/1 server with one page. Slow or numerous clients can hold only a few connections, and only for a short time.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::{task, time};

use crate::os::runtime;

/// A client beyond this number is disconnected at once.
const MAX_CLIENTS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// The time that a client has to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// The time that a client has in all. By default, Prometheus itself gives up after this long.
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a connection that failed or was refused, so that neither can keep the runtime busy.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Makes the text of the page. It may block.
type RenderPage = Arc<dyn Fn() -> String + Send + Sync>;

/// Serves the page on the runtime, until the process ends.
pub(super) fn start(
    listener: std::net::TcpListener,
    render_page: impl Fn() -> String + Send + Sync + 'static,
) -> io::Result<()> {
    let runtime = runtime::handle()?;
    let _context = runtime.enter();
    listener.set_nonblocking(true)?;
    runtime.spawn(accept_clients(
        TcpListener::from_std(listener)?,
        Arc::new(render_page),
    ));
    Ok(())
}

async fn accept_clients(listener: TcpListener, render_page: RenderPage) {
    let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        if let Ok((stream, _)) = listener.accept().await
            && let Ok(permit) = permits.clone().try_acquire_owned()
        {
            let render_page = render_page.clone();
            tokio::spawn(async move {
                serve_client(stream, render_page).await;
                drop(permit);
            });
        } else {
            time::sleep(ACCEPT_PAUSE).await;
        }
    }
}

/// Answers one request, and closes the connection.
async fn serve_client(stream: TcpStream, render_page: RenderPage) {
    let service = service_fn(move |request| respond(request, render_page.clone()));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST_BYTES)
        .keep_alive(false)
        // `nc` closes its sending side as soon as it has sent the request.
        .half_close(true)
        .title_case_headers(true)
        .serve_connection(TokioIo::new(stream), service);
    // A failure concerns this client alone.
    let _ = time::timeout(SCRAPE_TIMEOUT, connection).await;
}

async fn respond(request: Request<Incoming>, render_page: RenderPage) -> anyhow::Result<Response<String>> {
    let response = Response::builder().header(CONTENT_TYPE, TEXT_FORMAT);
    if request.method() != Method::GET || !matches!(request.uri().path(), "/metrics" | "/") {
        return Ok(response
            .status(StatusCode::NOT_FOUND)
            .body("Try /metrics\n".into())?);
    }
    // The page of a large job takes long to make, and the runtime also serves the connections to its hosts.
    let page = task::spawn_blocking(move || render_page()).await?;
    Ok(response.body(page)?)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{SocketAddr, TcpListener, TcpStream};

    use super::*;

    fn start_server() -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        start(listener, || "the page\n".into()).unwrap();
        address
    }

    /// Returns an empty string if the server hangs up.
    fn get(mut stream: &TcpStream, path: &str) -> String {
        let mut response = String::new();
        let _ = stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes());
        let _ = stream.read_to_string(&mut response);
        response
    }

    #[test]
    fn the_page_is_served_at_its_paths_and_nowhere_else() {
        let address = start_server();
        for path in ["/metrics", "/metrics?name=a", "/"] {
            let response = get(&TcpStream::connect(address).unwrap(), path);
            assert!(response.starts_with("HTTP/1.1 200 OK\r\n"), "{response}");
            assert!(response.contains(&format!("Content-Type: {TEXT_FORMAT}\r\n")));
            assert!(response.ends_with("\r\n\r\nthe page\n"));
        }
        let response = get(&TcpStream::connect(address).unwrap(), "/other");
        assert!(response.starts_with("HTTP/1.1 404 Not Found\r\n"), "{response}");
    }

    #[test]
    fn silent_clients_delay_nobody_and_one_too_many_is_disconnected() {
        let address = start_server();
        let clients: Vec<TcpStream> = (0..=MAX_CLIENTS)
            .map(|_| TcpStream::connect(address).unwrap())
            .collect();

        assert_eq!(get(&clients[MAX_CLIENTS], "/metrics"), "");
        assert!(get(&clients[MAX_CLIENTS - 1], "/metrics").ends_with("the page\n"));
    }
}
