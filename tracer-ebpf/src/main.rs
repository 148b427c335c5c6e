//! Two generic programs that turn probe hits into ring-buffer records.
//!
//! They know nothing of CANN or torch: the tracer fills `SITES` with what to record at each address.
//! They never wake the reader, because the job would pay for that, and a full ring drops and counts.

#![no_std]
#![no_main]

mod registers;

use aya_ebpf::bindings::{BPF_RB_NO_WAKEUP, bpf_pidns_info};
use aya_ebpf::helpers::generated::{
    bpf_get_ns_current_pid_tgid, bpf_ktime_get_ns, bpf_probe_read_user, bpf_probe_read_user_str,
};
use aya_ebpf::macros::{map, uprobe, uretprobe};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use aya_log_ebpf::{debug, warn};
use tracer_common::probe::{
    EntryHit, ExitHit, Hit, MAX_ARGS, MAX_SITES, RETURN_SITE, STRUCTURE_BYTES, Settings, Site, TEXT_BYTES,
    TextHit, hit_kind, text_kind,
};

use crate::registers::{ARGUMENTS, INSTRUCTION, RESULT, RETURN_ADDRESS_BYTES, STACK};

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
#[map]
static SITES: HashMap<u64, Site> = HashMap::with_max_entries(MAX_SITES, 0);
/// The tracer sets the real size.
#[map]
static HITS: RingBuf = RingBuf::with_byte_size(1 << 16, 0);
/// The hits for which the ring had no room.
#[map]
static DROPPED: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// A function's first instruction, or one of its exits.
#[uprobe]
pub fn instruction(context: ProbeContext) -> u32 {
    let Some(tid) = job_thread() else { return 0 };
    let address = registers::read(&context, INSTRUCTION);
    // SAFETY: the tracer only ever adds to this table, so the entry stays as it is.
    let Some(&site) = (unsafe { SITES.get(address) }) else {
        warn!(
            &context,
            "thread {} hit {:x}, which is not in the table of sites", tid, address
        );
        return 0;
    };
    let hit = Hit {
        time: now(),
        frame: registers::read(&context, STACK),
        tid,
        site: site.id,
    };
    debug!(&context, "thread {} hit site {}", tid, site.id);

    #[cfg(bpf_target_arch = "x86_64")]
    if site.hit_kind == hit_kind::BRANCH {
        emit(|branch: &mut tracer_common::probe::BranchHit| {
            branch.hit = hit;
            branch.flags = registers::read(&context, registers::FLAGS);
            for (value, register) in branch.registers.iter_mut().zip(registers::AT_BRANCH) {
                *value = registers::read(&context, register);
            }
        });
        return 0;
    }
    if site.hit_kind == hit_kind::EXIT {
        let result = registers::read(&context, RESULT);
        emit(|exit: &mut ExitHit| *exit = ExitHit { hit, result });
    } else if site.text_position == 0 {
        emit(|entry: &mut EntryHit| fill_entry(&context, site, hit, entry));
    } else {
        emit(|text_hit: &mut TextHit| {
            fill_entry(&context, site, hit, &mut text_hit.entry);
            fill_text(site, text_hit);
        });
    }
    0
}

/// A return probe's trampoline.
#[uretprobe]
pub fn function_return(context: RetProbeContext) -> u32 {
    let Some(tid) = job_thread() else { return 0 };
    let frame = registers::read(&context, STACK).wrapping_sub(RETURN_ADDRESS_BYTES);
    let hit = Hit {
        time: now(),
        frame,
        tid,
        site: RETURN_SITE,
    };
    let result = registers::read(&context, RESULT);
    emit(|exit: &mut ExitHit| *exit = ExitHit { hit, result });
    0
}

/// The current thread's id inside the job, unless the programs are off or this is another process.
#[inline(always)]
fn job_thread() -> Option<u32> {
    let settings = SETTINGS.get(0)?;
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes no more than the size that it is given.
    let error = unsafe {
        let size = size_of::<bpf_pidns_info>() as u32;
        bpf_get_ns_current_pid_tgid(
            settings.namespace_device,
            settings.namespace_inode,
            &raw mut ids,
            size,
        )
    };
    (error == 0 && u64::from(ids.tgid) == settings.pid).then_some(ids.pid)
}

#[inline(always)]
fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
fn emit<T: 'static>(fill: impl FnOnce(&mut T)) {
    match HITS.reserve::<T>(0) {
        Some(mut slot) => {
            // SAFETY: the slot is ours until it is submitted, and a hit is integers, valid for any bytes.
            fill(unsafe { &mut *slot.as_mut_ptr() });
            slot.submit(u64::from(BPF_RB_NO_WAKEUP));
        }
        None => {
            if let Some(dropped) = DROPPED.get_ptr_mut(0) {
                // SAFETY: this CPU's own counter, and a program does not migrate.
                unsafe { *dropped += 1 };
            }
        }
    }
}

#[inline(always)]
fn fill_entry(context: &ProbeContext, site: Site, hit: Hit, entry: &mut EntryHit) {
    entry.hit = hit;
    for (argument, register) in entry.args.iter_mut().zip(ARGUMENTS) {
        *argument = registers::read(context, register);
    }
    if site.reads_stack != 0 {
        const BYTES: u32 = 8 * (MAX_ARGS - ARGUMENTS.len()) as u32;
        let on_stack = entry.args[ARGUMENTS.len()..].as_mut_ptr();
        // SAFETY: the rest of `args` is `BYTES` long. The helper checks the source, and zeroes on a fault.
        unsafe { bpf_probe_read_user(on_stack.cast(), BYTES, (hit.frame + RETURN_ADDRESS_BYTES) as _) };
    }
}

#[inline(always)]
fn fill_text(site: Site, text_hit: &mut TextHit) {
    let mut text = text_hit
        .entry
        .args
        .get(usize::from(site.text_position - 1))
        .copied()
        .unwrap_or(0);
    // SAFETY: each destination is as long as its stated size. The helpers check the source, and zero on a fault.
    unsafe {
        if site.text_kind == text_kind::STRUCTURE {
            bpf_probe_read_user(
                text_hit.text.as_mut_ptr().cast(),
                STRUCTURE_BYTES as u32,
                text as _,
            );
            return;
        }
        if site.text_kind == text_kind::STD_STRING {
            bpf_probe_read_user((&raw mut text).cast(), 8, text as _);
        }
        bpf_probe_read_user_str(text_hit.text.as_mut_ptr().cast(), TEXT_BYTES as u32, text as _);
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // Never reached: the verifier would refuse a program that could get here.
    loop {}
}

/// The kernel offers the helpers that read user memory only to programs with a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
