//! Stacks, read from outside while the job runs. No thread is stopped, and the job runs no code of ours.

pub mod native;
pub mod python;

pub use self::native::NativeStackReader;
pub use self::python::PythonReader;
