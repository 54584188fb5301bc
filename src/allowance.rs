//! Rations the time for work that can wait, such as reading red zones.

use std::time::{Duration, Instant};

/// In any stretch of a run, the work may take this long, and beyond it one part in `SHARE`.
const BURST: Duration = Duration::from_millis(2);
const SHARE: u32 = 400;

/// Unused time is not saved up: after a long wait or a compilation, it would slow the next steps down.
#[derive(Default)]
pub struct Allowance {
    /// When all that was spent will have been earned.
    even_at: Option<Instant>,
}

impl Allowance {
    pub fn permits(&self, now: Instant) -> bool {
        self.even_at.is_none_or(|even_at| even_at <= now + BURST * SHARE)
    }

    pub fn spend(&mut self, now: Instant, time: Duration) {
        self.even_at = Some(self.even_at.unwrap_or(now).max(now) + time * SHARE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_pause_earns_no_more_than_a_short_one() {
        let scans_after = |pause| {
            let (mut allowance, start, cost) = (Allowance::default(), Instant::now(), Duration::from_micros(500));
            allowance.spend(start, cost);
            let steps = (0..1000).map(|step| start + Duration::from_secs(pause) + Duration::from_millis(4 * step));
            steps.filter(|&now| allowance.permits(now).then(|| allowance.spend(now, cost)).is_some()).count()
        };
        assert_eq!([1, 3600].map(scans_after), [24, 24]);
    }
}
