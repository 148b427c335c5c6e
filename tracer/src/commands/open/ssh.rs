//! Finds whether the user has logged in through ssh, and makes the command that forwards a port to this host.

use tracer_analysis::model::text::quoted;

const SSH_PORT: u16 = 22;

/// How the user's own computer reaches this host.
pub(super) struct SshLogin {
    /// Such as `ada@node1`.
    destination: String,
    port: u16,
}

impl SshLogin {
    pub fn find() -> Option<Self> {
        // It has the client's address and port, and then the server's.
        let connection = variable("SSH_CONNECTION")?;
        let mut of_server = connection.split_whitespace().skip(2);
        let address = of_server.next()?;
        let host = host_name().unwrap_or_else(|| address.into());
        let destination = match variable("USER").or_else(|| variable("USERNAME")) {
            Some(user) => format!("{}@{}", quoted(&user), quoted(&host)),
            None => quoted(&host),
        };
        let port = of_server.next().and_then(|port| port.parse().ok());
        Some(Self {
            destination,
            port: port.unwrap_or(SSH_PORT),
        })
    }

    /// The command that leads from `browser_port` of the user's computer to `port` of this host.
    pub fn forwarding_command(&self, browser_port: u16, port: u16) -> String {
        let mut command = format!("ssh -N -L {browser_port}:127.0.0.1:{port}");
        if self.port != SSH_PORT {
            command += &format!(" -p {}", self.port);
        }
        format!("{command} {}", self.destination)
    }
}

/// A variable of the user who typed the command. sudo removes those of ssh.
#[cfg(target_os = "linux")]
fn variable(name: &str) -> Option<String> {
    let caller = crate::os::Caller::find();
    let value = caller.variable(name)?.to_str()?;
    (!value.is_empty()).then(|| value.into())
}

#[cfg(not(target_os = "linux"))]
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The address that ssh has recorded is that of another host, if the user has gone on from there with `srun`.
#[cfg(target_os = "linux")]
fn host_name() -> Option<String> {
    nix::unistd::gethostname().ok()?.into_string().ok()
}

#[cfg(not(target_os = "linux"))]
fn host_name() -> Option<String> {
    None
}
