//! Gathers the figures, and sets them against their goals.

use std::fmt::{Display, Write};

use crate::chart::Bar;

#[derive(Debug, Clone, Copy)]
pub enum Unit {
    PerSecond,
    Millis,
    GigabytesPerSecond,
    Mebibytes,
    Percent,
    Count,
    Plain,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::PerSecond if value < 100.0 => format!("{value:.1}/s"),
            Self::PerSecond => format!("{}/s", grouped(value.round() as usize)),
            Self::Millis if value < 100.0 => format!("{value:.2} ms"),
            Self::Millis => format!("{value:.0} ms"),
            Self::GigabytesPerSecond => format!("{value:.2} GB/s"),
            Self::Mebibytes => format!("{value:.0} MiB"),
            Self::Percent => format!("{value:.0}%"),
            Self::Count => grouped(value.round() as usize),
            Self::Plain => format!("{value:.2}"),
        }
    }
}

/// As in "10,000".
pub fn grouped(number: usize) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", grouped(number / 1000), number % 1000)
    }
}

/// The goal for a row. The first three compare it with its baseline.
#[derive(Debug, Clone, Copy)]
pub enum Reach {
    AtLeastTimes(f64),
    AtMostTimes(f64),
    AtMostMore(f64),
    AtLeast(f64),
    Under(f64),
}

impl Reach {
    fn show(self, unit: Unit) -> String {
        match self {
            Self::AtLeastTimes(ratio) => format!("at least {ratio}×"),
            Self::AtMostTimes(ratio) => format!("at most {ratio}×"),
            Self::AtMostMore(more) => format!("at most {} more", unit.show(more)),
            Self::AtLeast(bound) => format!("at least {}", unit.show(bound)),
            Self::Under(bound) => format!("under {}", unit.show(bound)),
        }
    }

    fn needs_baseline(self) -> bool {
        !matches!(self, Self::AtLeast(_) | Self::Under(_))
    }

    /// `None` if the baseline is needed and was not measured.
    fn is_met(self, row: &Row, baseline: Option<&Row>) -> Option<bool> {
        Some(match self {
            Self::AtLeastTimes(ratio) => row.ratio(baseline?) >= ratio,
            Self::AtMostTimes(ratio) => row.ratio(baseline?) <= ratio,
            Self::AtMostMore(more) => row.median() <= baseline?.median() + more,
            Self::AtLeast(bound) => row.median() >= bound,
            Self::Under(bound) => row.median() < bound,
        })
    }
}

/// One line of the table: a quantity, in one of the cases in which it is measured.
#[derive(Debug)]
pub struct Row {
    quantity: String,
    case: String,
    unit: Unit,
    /// Another case of the same quantity.
    baseline: Option<String>,
    reach: Option<Reach>,
    /// The heading that it has in the chart, if it is drawn there.
    chart_group: Option<String>,
    /// One for each round.
    samples: Vec<f64>,
}

impl Row {
    pub fn new(quantity: impl Display, case: impl Display, unit: Unit) -> Self {
        let (quantity, case) = (quantity.to_string(), case.to_string());
        Self { quantity, case, unit, baseline: None, reach: None, chart_group: None, samples: Vec::new() }
    }

    /// The baseline's own row gets no ratio, and no goal that would need one.
    pub fn against(mut self, baseline: impl Display) -> Self {
        self.baseline = Some(baseline.to_string()).filter(|baseline| *baseline != self.case);
        self
    }

    pub fn reach(mut self, reach: impl Into<Option<Reach>>) -> Self {
        self.reach = reach.into().filter(|reach| self.baseline.is_some() || !reach.needs_baseline());
        self
    }

    pub fn charted(mut self, group: Option<String>) -> Self {
        self.chart_group = group;
        self
    }

    fn median(&self) -> f64 {
        median(self.samples.clone())
    }

    /// Round by round, since a machine's speed drifts from one round to the next.
    fn ratio(&self, baseline: &Self) -> f64 {
        median(self.samples.iter().zip(&baseline.samples).map(|(own, other)| own / other).collect())
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

#[derive(Debug, Default)]
pub struct Report {
    rows: Vec<Row>,
    /// How many of the rows come from workloads that passed their checks.
    confirmed: usize,
    notes: Vec<String>,
}

impl Report {
    /// Adds one round's figure.
    pub fn record(&mut self, row: Row, value: f64) {
        self.record_with(row, value, "");
    }

    /// `detail` is printed now, and left out of the table.
    pub fn record_with(&mut self, row: Row, value: f64, detail: &str) {
        let line = format!("  {:<62} {:<20} {:>12}  {detail}", row.quantity, row.case, row.unit.show(value));
        eprintln!("{}", line.trim_end());
        let index = self.position(&row.quantity, &row.case).unwrap_or_else(|| {
            let last_alike = self.rows.iter().rposition(|other| other.quantity == row.quantity);
            let index = last_alike.map_or(self.rows.len(), |last| last + 1).max(self.confirmed);
            self.rows.insert(index, row);
            index
        });
        self.rows[index].samples.push(value);
    }

    /// A sentence for below the table.
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            eprintln!("  {note}");
            self.notes.push(note);
        }
    }

    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    pub fn confirm(&mut self) {
        self.confirmed = self.rows.len();
    }

    /// Drops the figures of a workload that failed a check.
    pub fn retract(&mut self, workload: &str, error: &anyhow::Error) {
        self.rows.truncate(self.confirmed);
        self.note(format!("**{workload} failed**, and has no figures: {error:#}"));
    }

    pub fn table(&self) -> String {
        let mut table = "| Workload | Case | Median | Spread | Ratio | Reach | Met |\n".to_owned();
        table += "|---|---|--:|--:|---|---|---|\n";
        let mut previous = "";
        for row in &self.rows {
            let quantity = if row.quantity == previous { "" } else { &row.quantity };
            previous = &row.quantity;
            let (median, unit) = (row.median(), row.unit);
            let mut samples = row.samples.clone();
            samples.sort_by(f64::total_cmp);
            let spread = match samples[..] {
                [least, .., most] => format!("{} to {}", unit.show(least), unit.show(most)),
                _ => String::new(),
            };
            let baseline = row.baseline.as_ref().and_then(|case| self.position(&row.quantity, case));
            let baseline = baseline.map(|index| &self.rows[index]);
            let ratio = baseline.filter(|baseline| baseline.median() > 0.0);
            let ratio = ratio.map_or(String::new(), |it| format!("{:.2}× {}", row.ratio(it), it.case));
            let reach = row.reach.map_or(String::new(), |reach| reach.show(unit));
            let met = row.reach.and_then(|reach| reach.is_met(row, baseline));
            let met = met.map_or("", |met| if met { "yes" } else { "**no**" });
            let (case, median) = (&row.case, unit.show(median));
            let _ =
                writeln!(table, "| {quantity} | {case} | {median} | {spread} | {ratio} | {reach} | {met} |");
        }
        table
    }

    pub fn bars(&self) -> Vec<Bar<'_>> {
        let bars = self.rows.iter().filter_map(|row| {
            Some(Bar {
                group: row.chart_group.as_deref()?,
                server: &row.case,
                median: row.median(),
                lowest: row.samples.iter().copied().reduce(f64::min)?,
                highest: row.samples.iter().copied().reduce(f64::max)?,
            })
        });
        bars.collect()
    }

    fn position(&self, quantity: &str, case: &str) -> Option<usize> {
        self.rows.iter().position(|row| row.quantity == quantity && row.case == case)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rounds_ratio_is_set_against_the_reach_and_failed_workloads_leave_no_rows() {
        let mut report = Report::default();
        let row =
            |case| Row::new("appends", case, Unit::PerSecond).against("peer").reach(Reach::AtLeastTimes(0.8));
        for (peer, near, far) in [(9000.0, 7200.0, 1500.0), (2000.0, 100.0, 1500.0), (1000.0, 900.0, 1500.0)]
        {
            report.record(row("peer"), peer);
            report.record(row("near"), near);
            report.record(row("far"), far);
        }
        report.confirm();
        report.record(Row::new("reads", "near", Unit::Millis), 1.0);
        report.retract("reads", &anyhow::anyhow!("a record was lost"));
        assert_eq!(
            report.table().lines().skip(2).collect::<Vec<_>>(),
            [
                "| appends | peer | 2,000/s | 1,000/s to 9,000/s |  |  |  |",
                "|  | near | 900/s | 100/s to 7,200/s | 0.80× peer | at least 0.8× | yes |",
                "|  | far | 1,500/s | 1,500/s to 1,500/s | 0.75× peer | at least 0.8× | **no** |",
            ]
        );
    }
}
