//! Random numbers that depend only on a seed, on every machine and with every version of our dependencies.

use std::ops::{Range, RangeInclusive};

/// A SplitMix64 generator.
#[derive(Clone, Copy, Debug)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A generator that depends only on this one's state and on `key`. So a fault leaves the noise as it was.
    pub fn keyed(self, key: usize) -> Self {
        Self(Self(self.0 ^ (key as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)).bits())
    }

    /// A generator that is independent of this one's later numbers.
    pub fn fork(&mut self) -> Self {
        Self(self.bits())
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub fn uniform(&mut self, range: Range<f64>) -> f64 {
        range.start + (range.end - range.start) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A nearly normal number with mean 0 and deviation 1. It is the sum of four uniform ones, so it stays within 3.5.
    pub fn normal(&mut self) -> f64 {
        let bits = self.bits();
        let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        (sum as f64 / 65_535.0 - 2.0) * 3f64.sqrt()
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.uniform(0.0..1.0) < probability
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    pub fn among(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    /// One of `choices`, which must not be empty.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// One of `choices`, if there is any.
    pub fn try_pick<T>(&mut self, choices: impl IntoIterator<Item = T>) -> Option<T> {
        self.sample(choices, 1).pop()
    }

    /// Up to `count` different ones of `choices`, in random order.
    pub fn sample<T>(&mut self, choices: impl IntoIterator<Item = T>, count: usize) -> Vec<T> {
        let mut left: Vec<T> = choices.into_iter().collect();
        (0..count.min(left.len()))
            .map(|_| left.swap_remove(self.below(left.len())))
            .collect()
    }
}
