//! The DaemonSet in `deploy/`, with the user's choices filled in.

use serde_json::Value;

/// The default image, as the files have it.
pub const IMAGE: &str = "debian:stable-slim";
/// The default folder of the driver, as the files have it.
pub const DRIVER: &str = "/usr/local/Ascend/driver";

/// Each file ends with a container, this line, and that container's volumes.
const VOLUMES: &str = "      volumes:\n";
const DAEMON_SET: &str = include_str!("../../../deploy/daemonset.yaml");
const MONITOR: &str = include_str!("../../../deploy/monitor-container.yaml");

/// The user's choices for the DaemonSet.
pub struct Manifest<'a> {
    /// Whether each pod also runs `npu-trace monitor`.
    pub with_monitor: bool,
    pub image: &'a str,
    pub pull_secrets: &'a [String],
    /// The driver's folder on the nodes.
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
            for name in self.pull_secrets {
                yaml += &format!("        - name: {}\n", quoted(name));
            }
        }
        yaml
    }
}

/// Quotes any text for YAML, in which a JSON string is valid too.
fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
