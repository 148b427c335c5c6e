mod jobs;
mod layout;
mod matrix;
mod mfu;
