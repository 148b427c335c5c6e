//! `npu-trace manifest`.

use crate::hosts::manifest::{DRIVER, IMAGE, Manifest};

/// The arguments of `manifest`.
#[derive(clap::Args)]
pub struct Args {
    /// Its pods also run `monitor --all`, with the image's npu-trace or else the node's /usr/bin/npu-trace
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
    // A registry may be an IPv6 address in brackets.
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[');
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "._-:/@[]".contains(character);
    if starts_well && text.chars().all(is_allowed) && !text.contains("//") {
        Ok(text.into())
    } else {
        Err("expected an image, such as registry.example.com/base/debian:12")
    }
}

fn parse_secret(text: &str) -> Result<String, &'static str> {
    let starts_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
    let is_allowed = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '.' | '-');
    if starts_well && text.chars().all(is_allowed) {
        Ok(text.into())
    } else {
        Err("expected a secret's name: lower-case letters, digits, - and .")
    }
}

fn parse_directory(text: &str) -> Result<String, &'static str> {
    if text.starts_with('/') && !text.contains(char::is_control) {
        Ok(text.into())
    } else {
        Err("expected an absolute path")
    }
}

impl Args {
    /// The manifest that these arguments ask for, as YAML.
    pub fn manifest(&self) -> String {
        let manifest = Manifest {
            with_monitor: self.monitor,
            image: &self.image,
            pull_secrets: &self.image_pull_secret,
            driver: &self.driver_dir,
        };
        manifest.to_yaml()
    }
}
