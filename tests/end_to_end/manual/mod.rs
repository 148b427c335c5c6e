//! Checks that the README and the pages under docs/ are true: their commands run, and their samples of output are real.

mod commands;
mod pages;
mod samples;
mod terminal;
mod translations;
