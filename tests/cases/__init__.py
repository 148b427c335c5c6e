"""Made-up captures with a known answer. `tracer/tests/cases.rs` checks the report on each."""
