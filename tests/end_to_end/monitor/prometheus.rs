//! A real Prometheus inside a host. It scrapes port 9410, and has the example rules.

use harness::{Host, Process, settings, wait_until};
use serde_json::{Value, json};

/// The running server, which ends when this is dropped.
pub struct Prometheus<'a> {
    host: &'a Host,
    _server: Process,
}

impl<'a> Prometheus<'a> {
    pub fn start(host: &'a Host) -> Self {
        let configuration = json!({
            "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
            "rule_files": [settings::repository().join("deploy/alerts.yaml")],
            "scrape_configs": [{ "job_name": "npu", "static_configs": [{ "targets": ["127.0.0.1:9410"] }] }],
        });
        host.write("/run/prometheus.yaml", &configuration.to_string());
        let program = settings::tool("prometheus/bin/prometheus");
        let options = "--config.file /run/prometheus.yaml --storage.tsdb.path /run/data --web.listen-address 127.0.0.1:9090";
        Self {
            host,
            _server: host.spawn(&format!("exec {} {options}", program.display())),
        }
    }

    /// The data of the answer to a request of its API.
    pub fn query(&self, path: &str) -> Value {
        let text = self.host.run(&format!(
            "{} {}/tests/readers/read.py http 'http://127.0.0.1:9090/api/v1/{path}'",
            settings::tool("tensorboard/bin/python").display(),
            settings::repository().display()
        ));
        serde_json::from_str::<Value>(&text).unwrap()["data"].take()
    }

    /// Waits until an alert of this name is pending.
    #[track_caller]
    pub fn await_alert(&self, name: &str) -> Value {
        wait_until("the alert is pending", || {
            let answer = self.query("alerts");
            let mut alerts = answer["alerts"].as_array()?.iter();
            alerts.find(|alert| alert["labels"]["alertname"] == name).cloned()
        })
    }
}
