//! SplitMix64, so that a seed gives the same series with any version of any crate.

/// A generator of repeatable random numbers.
pub struct Random {
    state: u64,
}

impl Random {
    /// Each `stream` of a seed is a series of its own.
    pub fn new(seed: u64, stream: u64) -> Self {
        let from_seed = Self { state: seed }.next();
        let from_stream = Self { state: !stream }.next();
        Self {
            state: from_seed ^ from_stream,
        }
    }

    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number in `0..limit`.
    pub fn below(&mut self, limit: u32) -> u32 {
        (self.next() % u64::from(limit)) as u32
    }

    /// One of the choices, each equally likely.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }
}
