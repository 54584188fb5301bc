//! Guesses, from how a kernel's inputs change, a whole run of launches that one proof can cover.

use num_integer::Integer;

use crate::proof::SHAPE_INPUTS;

/// The most launches ahead that a proof tries to cover.
const LONGEST: u32 = 1 << 16;
const SHORTEST: u32 = 4;

/// Launches whose inputs are `first + n * steps`, for each `n` up to `count`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub first: Vec<i64>,
    pub steps: Vec<i64>,
    pub count: u32,
}

#[derive(Default)]
pub(super) struct Runs {
    proved: Option<Run>,
    /// How the inputs changed at the last miss.
    last_steps: Vec<i64>,
    /// Misses to let pass before trying again, and how many that was last time.
    patience: (u32, u32),
}

fn changed(steps: &[i64]) -> impl Iterator<Item = usize> {
    (0..steps.len()).filter(|&position| steps[position] != 0)
}

fn only_change(steps: &[i64]) -> Option<usize> {
    let mut changed = changed(steps);
    changed.next().filter(|_| changed.next().is_none())
}

impl Run {
    /// The positions of the inputs that are not the same throughout.
    pub fn changed(&self) -> impl Iterator<Item = usize> {
        changed(&self.steps)
    }

    fn covers(&self, inputs: &[i64]) -> bool {
        let moved = || inputs.iter().zip(&self.first).map(|(now, first)| now.wrapping_sub(*first)).zip(&self.steps);
        let nth = moved().find(|(_, step)| **step != 0).and_then(|(moved, &step)| moved.checked_div(step));
        let is_nth = |nth: i64| moved().all(|(moved, step)| step.checked_mul(nth) == Some(moved));
        nth.is_some_and(|nth| (0..=self.count.into()).contains(&nth) && is_nth(nth))
    }

    /// `inputs` with the one at `position` anywhere from the least to the greatest of `values`.
    fn spanning(inputs: &[i64], position: usize, values: &[i64]) -> Option<Self> {
        let (low, high) = (*values.iter().min()?, *values.iter().max()?);
        let span = high.checked_sub(low)?;
        let (mut first, mut steps) = (inputs.to_vec(), vec![0; inputs.len()]);
        (first[position], steps[position]) = (low, values.iter().fold(0, |step, value| step.gcd(&(value - low))));
        Some(Self { count: span.checked_div(steps[position])?.try_into().ok()?, first, steps })
    }
}

impl Runs {
    /// Whether the run that was last accepted includes `inputs`.
    pub fn covers(&self, inputs: &[i64]) -> bool {
        self.proved.as_ref().is_some_and(|run| run.covers(inputs))
    }

    /// After a miss: whether `prove` accepted a run that includes `inputs`.
    pub fn extend(&mut self, inputs: &[i64], previous: &[i64], mut prove: impl FnMut(&Run) -> bool) -> bool {
        let candidates = self.candidates(inputs, previous);
        if candidates.is_empty() || self.patience.0 > 0 {
            self.patience.0 = self.patience.0.saturating_sub(1);
            return false;
        }
        self.proved = candidates.into_iter().find(|run| prove(run));
        if self.proved.is_none() {
            let wait = (self.patience.1 * 4).clamp(4, 1 << 20);
            self.patience = (wait, wait);
        }
        self.proved.is_some()
    }

    /// Longest first.
    fn candidates(&mut self, inputs: &[i64], previous: &[i64]) -> Vec<Run> {
        let steps: Vec<_> = inputs.iter().zip(previous).map(|(now, before)| now.wrapping_sub(*before)).collect();
        let last_steps = std::mem::replace(&mut self.last_steps, steps.clone());
        let ahead = |steps: &[i64], longest: u32| -> Vec<Run> {
            let counts =
                std::iter::successors(Some(longest), |count| Some(count / 4)).take_while(|&count| count >= SHORTEST);
            counts.map(|count| Run { first: inputs.to_vec(), steps: steps.to_vec(), count }).collect()
        };
        match (&self.proved, only_change(&steps)) {
            _ if steps.iter().all(|&step| step == 0) => Vec::new(),
            // A loop's counter goes on as before, though its grid may shrink now and then.
            (Some(run), _)
                if run.steps[SHAPE_INPUTS..] == steps[SHAPE_INPUTS..]
                    && steps[SHAPE_INPUTS..].iter().any(|&step| step != 0) =>
            {
                ahead(&run.steps, run.count.saturating_mul(4).min(LONGEST))
            }
            _ if steps == last_steps => ahead(&steps, LONGEST),
            // One argument jumps about: cover all that lies between the values seen.
            (run, Some(position)) if only_change(&last_steps) == Some(position) => {
                let mut values = vec![inputs[position], previous[position]];
                if let Some(Run { first, steps, count }) =
                    run.as_ref().filter(|run| only_change(&run.steps) == Some(position))
                {
                    values.extend(
                        [0, 1, *count]
                            .map(|nth| first[position].wrapping_add(steps[position].wrapping_mul(nth.into()))),
                    );
                }
                Run::spanning(inputs, position, &values).into_iter().collect()
            }
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of the values needed a proof, if a run is provable exactly when it stays within `0..1000`.
    fn misses(values: impl Iterator<Item = i64>) -> usize {
        let (mut runs, mut previous) = (Runs::default(), Vec::new());
        let is_safe = |run: &Run| {
            [0, run.count].iter().all(|&nth| (0..1000).contains(&(run.first[7] + run.steps[7] * i64::from(nth))))
        };
        let miss = |value: &i64| {
            let inputs = vec![1, 1, 1, 32, 1, 1, 0, *value];
            let is_covered = runs.covers(&inputs);
            assert!(!is_covered || (0..1000).contains(value));
            _ = is_covered || runs.extend(&inputs, &previous, is_safe);
            previous = inputs;
            !is_covered
        };
        values.filter(miss).count()
    }

    #[test]
    fn counters_and_scattered_values_need_few_proofs() {
        assert!(misses(0..1000) < 20);
        assert!(misses((0..1000).rev()) < 20);
        assert!(misses((1..2000).map(|n| n * n * 7919 % 997)) < 30);
        assert!(misses(0..1100) >= 100);
    }
}
