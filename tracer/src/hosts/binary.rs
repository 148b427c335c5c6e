//! The binary that is copied to a host which lacks it.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::sync::{Arc, Mutex, PoisonError};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use tracer_analysis::model::Diagnostic;

/// A build of npu-trace that can be copied to a host.
pub struct Binary {
    /// Differs from build to build.
    pub name: String,
    pub bytes: Arc<[u8]>,
}

/// This very binary, or for another architecture `npu-trace-ARCH` beside it. Each is read once.
pub fn binary_for(architecture: &str) -> Result<Arc<Binary>> {
    static CACHE: Mutex<BTreeMap<String, Arc<Binary>>> = Mutex::new(BTreeMap::new());
    ensure!(
        ["x86_64", "aarch64"].contains(&architecture),
        "it is a {architecture} host, on which npu-trace does not run"
    );
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(binary) = cache.get(architecture) {
        return Ok(binary.clone());
    }
    let bytes = read_binary(architecture)?;
    let name = format!("npu-trace-{:08x}-{}", crc32c::crc32c(&bytes), bytes.len());
    let binary = Arc::new(Binary {
        name,
        bytes: bytes.into(),
    });
    cache.insert(architecture.into(), binary.clone());
    Ok(binary)
}

fn read_binary(architecture: &str) -> Result<Vec<u8>> {
    if architecture == ARCH {
        return fs::read("/proc/self/exe").context("cannot read our own binary");
    }
    let path = env::current_exe()?.with_file_name(format!("npu-trace-{architecture}"));
    fs::read(&path).map_err(|_| {
        let text = format!("it is an {architecture} host, and this npu-trace is built for {ARCH}");
        let advice = format!(
            "Install this version of npu-trace there, or put its {architecture} build at {}.",
            path.display()
        );
        Diagnostic::new(text).with_advice(advice).into()
    })
}
