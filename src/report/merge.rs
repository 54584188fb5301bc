//! Many processes' logs as one report: repeats grouped by site, and the first cause first.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use super::log::{Line, Record};
use super::{Counts, Launches, Unchecked};
use crate::finding::{Finding, Severity};

#[derive(Debug, Serialize)]
pub struct Group {
    /// The earliest.
    #[serde(flatten)]
    pub finding: Finding,
    pub count: u64,
    pub pids: BTreeSet<u32>,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub findings: Vec<Group>,
    #[serde(flatten)]
    pub counts: Counts,
    /// By demangled name.
    pub kernels: BTreeMap<String, Launches>,
    pub unchecked: BTreeSet<Unchecked>,
}

impl Report {
    pub fn of(mut lines: Vec<Line<Record>>) -> Self {
        lines.sort_by_key(|line| line.time);
        let (mut report, mut positions, mut unsummarised) =
            (Self::default(), HashMap::new(), BTreeMap::<u32, Counts>::new());
        if lines.is_empty() {
            report
                .unchecked
                .insert(Unchecked { kernel: None, reason: "nothing was checked: no process logged".into() });
        }
        for Line { pid, record, .. } in lines {
            match record {
                Record::Summary(summary) => {
                    unsummarised.remove(&pid);
                    report.counts += summary.counts;
                    report.unchecked.extend(summary.unchecked);
                    summary
                        .kernels
                        .into_iter()
                        .for_each(|(name, launches)| *report.kernels.entry(name).or_default() += launches);
                }
                Record::Finding(finding) => {
                    let counts = unsummarised.entry(pid).or_default();
                    *if finding.severity == Severity::Error { &mut counts.errors } else { &mut counts.warnings } += 1;
                    let place = finding.file.clone().zip(finding.line).ok_or_else(|| finding.message.clone());
                    let position = *positions
                        .entry((finding.kind, finding.severity, finding.kernel.clone(), place))
                        .or_insert(report.findings.len());
                    if position == report.findings.len() {
                        report.findings.push(Group { finding: *finding, count: 0, pids: BTreeSet::new() });
                    }
                    report.findings[position].count += 1;
                    report.findings[position].pids.insert(pid);
                }
            }
        }
        for (pid, counts) in unsummarised {
            report.counts += counts;
            report.unchecked.insert(Unchecked {
                kernel: None,
                reason: format!("process {pid} ended without a summary, so its launches are not counted"),
            });
        }
        report
    }
}

impl Group {
    /// The finding, saying how often it was logged.
    pub fn described(&self) -> Finding {
        let processes = crate::finding::counted(self.pids.len() as u64, "process", "processes");
        let finding = self.finding.clone();
        if self.count > 1 { finding.note("seen", format!("{} times in {processes}", self.count)) } else { finding }
    }
}
