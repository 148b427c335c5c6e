//! The DaemonSet in `deploy/`, with the user's choices filled in.

use serde_json::Value;

/// As the files have them.
pub const IMAGE: &str = "debian:stable-slim";
pub const DRIVER: &str = "/usr/local/Ascend/driver";

/// Each ends with a container, this line, and its volumes.
const VOLUMES: &str = "      volumes:\n";
const DAEMON_SET: &str = include_str!("../../../deploy/daemonset.yaml");
const MONITOR: &str = include_str!("../../../deploy/monitor-container.yaml");

pub struct Manifest<'a> {
    pub with_monitor: bool,
    pub image: &'a str,
    pub pull_secrets: &'a [String],
    /// On the nodes.
    pub driver: &'a str,
}

impl Manifest<'_> {
    pub fn to_yaml(&self) -> String {
        let files = std::iter::once(DAEMON_SET).chain(self.with_monitor.then_some(MONITOR));
        let (containers, volumes): (String, String) =
            files.filter_map(|file| file.split_once(VOLUMES)).unzip();
        let containers = containers.replace(
            &format!("image: {IMAGE}"),
            &format!("image: {}", quoted(self.image)),
        );
        let volumes = volumes.replace(DRIVER, &quoted(self.driver));
        let mut yaml = format!("{containers}{VOLUMES}{volumes}");
        if !self.pull_secrets.is_empty() {
            yaml += "      imagePullSecrets:\n";
            yaml.extend(
                self.pull_secrets
                    .iter()
                    .map(|name| format!("        - name: {}\n", quoted(name))),
            );
        }
        yaml
    }
}

/// A JSON string is a YAML string too, whatever it looks like.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
