//! Figures, and how they are printed.

use crate::protocol::Test;
use crate::session::Outcome;
use serde_json::{Value, json};

pub const JSON_VERSION: u32 = 1;

pub struct Measurement {
    test: Test,
    size: u32,
    iterations: u64,
    figures: Vec<Figure>,
}

struct Figure {
    key: &'static str,
    heading: &'static str,
    value: f64,
}

impl Measurement {
    pub fn new(test: Test, size: u32, iterations: u64, outcome: &Outcome) -> Self {
        let figure = |key, heading, value| Figure {
            key,
            heading,
            value,
        };
        let figures = if test.is_latency() {
            let legs = if test.is_ping_pong() { 2.0 } else { 1.0 };
            let gaps = outcome.times.windows(2).map(|pair| pair[1] - pair[0]);
            let mut samples: Vec<f64> =
                gaps.map(|gap| gap.as_nanos() as f64 / 1e3 / legs).collect();
            samples.sort_unstable_by(f64::total_cmp);
            vec![
                figure("min_us", "min us", samples[0]),
                figure("median_us", "median us", percentile(&samples, 500)),
                figure(
                    "mean_us",
                    "mean us",
                    samples.iter().sum::<f64>() / samples.len() as f64,
                ),
                figure("p99_us", "99% us", percentile(&samples, 990)),
                figure("p999_us", "99.9% us", percentile(&samples, 999)),
                figure("max_us", "max us", percentile(&samples, 1000)),
            ]
        } else {
            let rate = iterations as f64 / outcome.elapsed.as_secs_f64();
            vec![
                figure("gigabytes_per_second", "GB/s", rate * f64::from(size) / 1e9),
                figure("million_per_second", "million/s", rate / 1e6),
            ]
        };
        Self {
            test,
            size,
            iterations,
            figures,
        }
    }

    pub fn heading(&self) -> String {
        let figures: String = self
            .figures
            .iter()
            .map(|figure| format!("{:>11}", figure.heading))
            .collect();
        format!("{:<15}{:>11}{:>11}{figures}", "test", "bytes", "iterations")
    }

    pub fn row(&self) -> String {
        let figures: String = self
            .figures
            .iter()
            .map(|figure| format!("{:>11.3}", figure.value))
            .collect();
        format!(
            "{:<15}{:>11}{:>11}{figures}",
            self.test.name(),
            self.size,
            self.iterations
        )
    }

    pub fn to_json(&self) -> Value {
        let mut object =
            json!({ "test": self.test.name(), "bytes": self.size, "iterations": self.iterations });
        for figure in &self.figures {
            object[figure.key] = figure.value.into();
        }
        object
    }
}

/// The smallest of the sorted samples that at least this many thousandths of them do not exceed.
fn percentile(sorted: &[f64], thousandths: usize) -> f64 {
    sorted[(sorted.len() * thousandths).div_ceil(1000) - 1]
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, Instant};

    #[test]
    fn a_ping_pong_reports_one_way_and_a_read_the_round_trip() {
        let start = Instant::now();
        let times = [0, 2, 6, 26]
            .map(|micros| start + Duration::from_micros(micros))
            .to_vec();
        let outcome = Outcome {
            elapsed: Duration::from_secs(2),
            times,
        };
        let figures = |test| Measurement::new(test, 1000, 3, &outcome).to_json();
        assert_eq!(figures(Test::SendLat)["median_us"], 2.0);
        assert_eq!(figures(Test::SendLat)["p99_us"], 10.0);
        assert_eq!(figures(Test::ReadLat)["median_us"], 4.0);
        assert_eq!(figures(Test::SendBw)["gigabytes_per_second"], 1.5e-6);
    }
}
