//! The job comes first: whatever happens to it or to the tracer, and wherever it runs.

mod borrowing;
mod containers;
mod debuggers;
mod doctor;
mod exits;
mod intercept;
mod job_faults;
mod kernels;
mod leaks;
mod mspti_use;
mod no_bpf;
mod old_cann;
mod support;
mod torture;
mod tracer_faults;
mod untrusted;
