//! The job comes first: whatever happens to it or to the tracer, and wherever it runs.

mod ambush;
mod borrowing;
mod containers;
mod doctor;
mod job_faults;
mod kernels;
mod leaks;
mod no_bpf;
mod old_cann;
mod support;
mod torture;
mod tracer_faults;
mod untrusted;
