//! The commands. Each does its work and returns a typed result. None prints, and none parses flags.

pub mod compare;
pub mod convert;
pub mod documents;
pub mod open;
pub mod overwrite;
pub mod postmortem;
pub mod report;
pub mod stored_tensors;

// The commands above only read and write files. The others coordinate the hosts of a running job.
cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        pub mod attach;
        mod captures;
        pub mod diagnose;
        pub mod doctor;
        pub mod finish;
        pub mod hang;
        pub mod job;
        pub mod monitor;
        pub mod run;
        pub mod tensor_export;
        pub mod tensors;
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
