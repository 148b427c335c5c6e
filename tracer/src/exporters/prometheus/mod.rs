//! Serves the newest metrics to Prometheus. [`page`] has the metrics, and [`server`] speaks HTTP.

mod page;
mod server;
mod serving;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use tracer_analysis::model::metrics::MonitorMessage;
use tracer_analysis::model::{Diagnose, Diagnostic};

use self::page::MetricsPage;
use super::exporter::Exporter;

/// The exporter that keeps the page which Prometheus scrapes.
pub struct Prometheus {
    /// Where the server listens. If port 0 was asked for, this has the port that the system chose.
    pub address: SocketAddr,
    page: Arc<Mutex<MetricsPage>>,
}

impl Prometheus {
    /// Starts the server, which runs until the process ends.
    pub fn open(address: SocketAddr) -> Result<Self> {
        let listener = TcpListener::bind(address).diagnose(|| {
            Diagnostic::new(format!("cannot listen on {address}"))
                .with_advice("Give --prometheus another port or address.")
        })?;
        let address = listener.local_addr()?;
        let page = Arc::new(Mutex::new(MetricsPage::new()));
        let served_page = page.clone();
        server::start(listener, move || {
            served_page
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .render()
        })?;
        Ok(Self { address, page })
    }
}

impl Exporter for Prometheus {
    fn export(&mut self, message: &MonitorMessage) -> Result<()> {
        self.page
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .update(message);
        Ok(())
    }
}
