//! The copy of the Perfetto UI that shows the trace.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use hyper::Uri;
use tracer_analysis::formats::fs::open_regular;
use tracer_analysis::model::{Diagnose, Diagnostic, Usage};

pub const PUBLIC_UI: &str = "https://ui.perfetto.dev";
/// The content policy of the Perfetto UI lets it read from this port of the browser's computer, and from no other.
pub(super) const UI_PORT: u16 = 9001;
pub(super) const FIRST_PAGE: &str = "index.html";

const ADVICE: &str =
    "Give --ui the folder with the Perfetto UI's index.html, or an address such as https://ui.example.org.";

/// Where the browser gets the UI from.
pub(super) enum Ui {
    /// A web site.
    Hosted {
        /// Such as `https://ui.perfetto.dev`, in the form in which a browser sends it.
        origin: String,
        /// The path of its page.
        path: String,
    },
    /// A folder that we serve. Its path is absolute, and has no links.
    Local(PathBuf),
}

impl Ui {
    /// `named` is a folder or an address.
    pub fn find(named: &Path) -> Result<Self> {
        match named.to_str().filter(|text| text.contains("://")) {
            Some(address) => Ok(Self::at_address(address).ok_or_else(|| {
                Usage::new(
                    format!("{address} is not the plain address of a web page"),
                    ADVICE,
                )
            })?),
            None => Self::in_folder(named),
        }
    }

    fn at_address(address: &str) -> Option<Self> {
        let uri: Uri = address.parse().ok()?;
        let scheme = uri.scheme_str()?;
        let default_port = match scheme {
            "http" => ":80",
            "https" => ":443",
            _ => return None,
        };
        if address.contains(['@', '?', '#']) {
            return None;
        }
        let authority = uri.authority()?.as_str().to_ascii_lowercase();
        let authority = authority.strip_suffix(default_port).unwrap_or(&authority);
        Some(Self::Hosted {
            origin: format!("{scheme}://{authority}"),
            path: uri.path().into(),
        })
    }

    fn in_folder(named: &Path) -> Result<Self> {
        let problem = |text: String| Diagnostic::new(text).with_advice(ADVICE);
        let folder = named
            .canonicalize()
            .diagnose(|| problem(format!("cannot read {}", named.display())))?;
        if open_inside(&folder, FIRST_PAGE).is_none() {
            bail!(problem(format!(
                "{} has no {FIRST_PAGE} that can be read",
                named.display()
            )));
        }
        Ok(Self::Local(folder))
    }

    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local(_))
    }
}

/// Opens a file of the UI. It refuses hidden files, and any name or link that leads out of the folder.
pub(super) fn open_inside(folder: &Path, name: &str) -> Option<File> {
    // The UI's files have plain names, so nothing needs to be decoded.
    let is_plain = |part: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-+@".contains(&byte);
        !part.is_empty() && !part.starts_with('.') && part.bytes().all(is_allowed)
    };
    if !name.split('/').all(is_plain) {
        return None;
    }
    let mut path = folder.to_path_buf();
    path.extend(name.split('/'));
    let path = path.canonicalize().ok().filter(|path| path.starts_with(folder))?;
    open_regular(&path).ok()
}

/// A browser runs scripts, styles and WebAssembly only if they come with the right type.
pub(super) fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js" | "mjs") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("json" | "map") => "application/json",
        Some("wasm") => "application/wasm",
        Some("png") => "image/png",
        Some("svg") => "image/svg+xml",
        Some("woff2") => "font/woff2",
        _ => "application/octet-stream",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origin_and_path(address: &str) -> Option<String> {
        match Ui::find(Path::new(address)).ok()? {
            Ui::Hosted { origin, path } => Some(format!("{origin} {path}")),
            Ui::Local(_) => None,
        }
    }

    #[test]
    fn an_address_gives_the_origin_that_a_browser_sends() {
        assert_eq!(origin_and_path(PUBLIC_UI).unwrap(), "https://ui.perfetto.dev /");
        assert_eq!(
            origin_and_path("https://Tools.Example.org:443/perfetto/").unwrap(),
            "https://tools.example.org /perfetto/"
        );
        assert_eq!(origin_and_path("http://ui:8080").unwrap(), "http://ui:8080 /");
        for wrong in [
            "ftp://ui",
            "http://",
            "https://me@ui",
            "https://ui/#!/",
            "https://u i",
        ] {
            assert_eq!(origin_and_path(wrong), None, "{wrong}");
        }
    }
}
