//! `uprobe_multi` links, which aya cannot make: one call attaches a file's probes, and one close removes them.
//!
//! A program for such a link must be loaded with that attach type, so the object is relocated a second time
//! against the maps that aya made.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use aya::maps::Map;
use aya_obj::Object;
use aya_obj::generated::bpf_attach_type::BPF_TRACE_UPROBE_MULTI;
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_prog_type};

use super::object::PROGRAMS;

/// Set this to use perf events as on kernels before 6.6.
const DISABLING_VARIABLE: &str = "NPU_TRACE_NO_UPROBE_MULTI";
const FLAG_RETURN: u32 = 1;

/// The descriptors of [`PROGRAMS`], loaded for `uprobe_multi` links.
pub struct MultiPrograms([OwnedFd; 2]);

impl MultiPrograms {
    /// Loads the programs of the BPF object `bytes`. It fails if the kernel's `uprobe_multi` is absent or faulty.
    pub fn load(bytes: &[u8], ebpf: &Ebpf) -> Result<Self> {
        ensure!(
            std::env::var_os(DISABLING_VARIABLE).is_none(),
            "{DISABLING_VARIABLE} is set"
        );
        let mut object = Object::parse(bytes)?;
        let definitions = std::mem::take(&mut object.maps);
        let mut maps = Vec::new();
        for (name, definition) in &definitions {
            let Some(Map::Array(map) | Map::HashMap(map) | Map::PerCpuArray(map) | Map::RingBuf(map)) =
                ebpf.map(name)
            else {
                bail!("map {name} was not created");
            };
            maps.push((name.as_str(), map.fd().as_fd().as_raw_fd(), definition));
        }
        let text_sections = object.functions.keys().map(|(section, _)| *section).collect();
        object.relocate_maps(maps.into_iter(), &text_sections)?;
        object.relocate_calls(&text_sections)?;

        let programs = Self([
            load_program(&object, PROGRAMS[0])?,
            load_program(&object, PROGRAMS[1])?,
        ]);
        // The first kernels with this link type matched one thread instead of the process. The fix also made
        // a negative pid invalid. A kernel without the link type calls everything invalid, even a directory.
        let error_for = |pid| {
            programs
                .link(c"/", &[0], pid, false)
                .err()
                .and_then(|error| error.raw_os_error())
        };
        ensure!(error_for(0) == Some(libc::EBADF), "this kernel lacks it");
        ensure!(
            error_for(u32::MAX) == Some(libc::EINVAL),
            "this kernel's would miss the job's other threads"
        );
        Ok(programs)
    }

    pub fn attach(&self, file: &Path, offsets: &[u64], pid: u32, on_return: bool) -> io::Result<OwnedFd> {
        self.link(
            &CString::new(file.as_os_str().as_bytes())?,
            offsets,
            pid,
            on_return,
        )
    }

    fn link(&self, file: &CStr, offsets: &[u64], pid: u32, on_return: bool) -> io::Result<OwnedFd> {
        // SAFETY: zeros are valid for every member of the union, and `file` and `offsets` outlive the call.
        unsafe {
            let mut attributes: bpf_attr = std::mem::zeroed();
            attributes.link_create.__bindgen_anon_1.prog_fd =
                self.0[usize::from(on_return)].as_raw_fd() as u32;
            attributes.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
            let link = &mut attributes.link_create.__bindgen_anon_3.uprobe_multi;
            link.path = file.as_ptr() as u64;
            link.offsets = offsets.as_ptr() as u64;
            link.cnt = offsets.len() as u32;
            link.pid = pid;
            link.flags = if on_return { FLAG_RETURN } else { 0 };
            bpf(bpf_cmd::BPF_LINK_CREATE, &attributes)
        }
    }
}

fn load_program(object: &Object, name: &str) -> Result<OwnedFd> {
    let program = object
        .programs
        .get(name)
        .with_context(|| format!("the BPF object has no program {name}"))?;
    let instructions = &object
        .functions
        .get(&program.function_key())
        .context("a program has no code")?
        .instructions;
    // SAFETY: zeros are valid for every member of the union, and `object` outlives the call.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        let load = &mut attributes.__bindgen_anon_3;
        load.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
        load.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        load.insns = instructions.as_ptr() as u64;
        load.insn_cnt = instructions.len() as u32;
        load.license = program.license.as_ptr() as u64;
        for (to, from) in load.prog_name.iter_mut().zip(b"npu_trace") {
            *to = *from as _;
        }
        bpf(bpf_cmd::BPF_PROG_LOAD, &attributes).with_context(|| format!("cannot load {name}"))
    }
}

/// # Safety
/// `command` returns a new descriptor, and every pointer in `attributes` is valid for it.
unsafe fn bpf(command: bpf_cmd, attributes: &bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees it.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<bpf_attr>()) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}
