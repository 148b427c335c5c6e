//! `npu-trace manifest`

use crate::hosts::manifest::{DRIVER, IMAGE, Manifest};

#[derive(clap::Args)]
pub struct Args {
    /// Its pods also run `monitor --all`, with the node's /usr/bin/npu-trace
    #[arg(long)]
    monitor: bool,

    /// The pods' image; any with glibc and a POSIX shell will do
    #[arg(long, default_value = IMAGE, value_parser = parse_image)]
    image: String,

    /// A secret in the namespace npu-trace with the login for that image's registry; may be repeated
    #[arg(long, value_name = "NAME", value_parser = parse_secret)]
    image_pull_secret: Vec<String>,

    /// Where the nodes have the NPU's driver
    #[arg(long, value_name = "DIR", default_value = DRIVER, value_parser = parse_directory)]
    driver_dir: String,
}

fn parse_image(text: &str) -> Result<String, &'static str> {
    let is_reference = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-:/@[]".contains(c))
        && !text.contains("//");
    is_reference
        .then(|| text.into())
        .ok_or("expected an image, such as registry.example.com/base/debian:12")
}

fn parse_secret(text: &str) -> Result<String, &'static str> {
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || ".-".contains(c));
    is_name
        .then(|| text.into())
        .ok_or("expected a secret's name: lower-case letters, digits, - and .")
}

fn parse_directory(text: &str) -> Result<String, &'static str> {
    let is_path = text.starts_with('/') && !text.contains(char::is_control);
    is_path.then(|| text.into()).ok_or("expected an absolute path")
}

impl Args {
    pub fn manifest(&self) -> String {
        let Self {
            monitor,
            image,
            image_pull_secret,
            driver_dir,
        } = self;
        Manifest {
            with_monitor: *monitor,
            image,
            pull_secrets: image_pull_secret,
            driver: driver_dir,
        }
        .to_yaml()
    }
}
