//! Draws the rates of appends as an SVG bar chart.

use std::fmt::Write;

use crate::report::grouped;

const WIDTH: usize = 760;
const MARGIN: usize = 20;
const LINE_HEIGHT: usize = 26;
/// Where the bars start. The servers' names stand to the left of it.
const AXIS: f64 = 130.0;
/// How far from the axis the highest round of all is drawn.
const FULL_LENGTH: f64 = 540.0;
const INK: &str = "#1f2328";
const TAILWATER_BLUE: &str = "#4c9be8";
const OTHER_GREY: &str = "#afb8c1";

/// One server's rate in one workload, over all rounds.
#[derive(Debug)]
pub struct Bar<'a> {
    /// Neighbours of the same group stand under one heading.
    pub group: &'a str,
    pub server: &'a str,
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
}

/// All groups share one scale, which starts at zero.
pub fn svg(title: &str, bars: &[Bar], captions: &[String]) -> String {
    let highest = bars.iter().map(|bar| bar.highest).fold(1.0, f64::max);
    let title = escaped(title);
    let mut y = MARGIN + 14;
    let mut body = format!("<text x='{MARGIN}' y='{y}' font-size='18' font-weight='bold'>{title}</text>\n");
    for group in bars.chunk_by(|one, next| one.group == next.group) {
        y += LINE_HEIGHT + 8;
        let heading = escaped(group[0].group);
        let _ = writeln!(body, "<text x='{MARGIN}' y='{y}' font-weight='bold'>{heading}</text>");
        for bar in group {
            y += LINE_HEIGHT;
            body += &draw(bar, y, FULL_LENGTH / highest);
        }
    }
    y += LINE_HEIGHT / 2;
    for caption in captions {
        y += 18;
        let _ = writeln!(body, "<text x='{MARGIN}' y='{y}' font-size='12'>{}</text>", escaped(caption));
    }
    let height = y + MARGIN;
    // It has a background of its own, so that it can be read on a dark page too.
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' role='img' font-family='sans-serif' font-size='14' fill='{INK}'>\n\
         <title>{title}</title>\n\
         <rect width='100%' height='100%' rx='6' fill='#fff'/>\n\
         {body}</svg>\n"
    )
}

/// The server's name, its bar, a line for the spread, and the median in figures.
fn draw(bar: &Bar, y: usize, scale: f64) -> String {
    let colour = if matches!(bar.server, "peer" | "nothing" | "url") { OTHER_GREY } else { TAILWATER_BLUE };
    let (server, median) = (escaped(bar.server), grouped(bar.median.round() as usize));
    let (length, from, to) = (bar.median * scale, AXIS + bar.lowest * scale, AXIS + bar.highest * scale);
    let (name_end, median_start) = (AXIS - 10.0, to + 8.0);
    format!(
        "<g transform='translate(0 {y})'>\
         <text x='{name_end}' text-anchor='end'>{server}</text>\
         <rect x='{AXIS}' y='-15' width='{length:.1}' height='20' fill='{colour}'/>\
         <path d='M{from:.1} -10v10m0 -5H{to:.1}m0 -5v10' fill='none' stroke='{INK}'/>\
         <text x='{median_start:.1}'>{median}</text></g>\n"
    )
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{Report, Row, Unit};

    #[test]
    fn bars_show_the_medians_and_spreads_of_charted_rows_on_one_scale() {
        let mut report = Report::default();
        for (group, server, rounds) in [
            ("1 stream", "peer", [4000.0, 5400.0, 1000.0]),
            ("1 stream", "postgres", [3000.0, 2000.0, 3500.0]),
            ("1,000 streams", "peer", [500.0, 700.0, 600.0]),
        ] {
            for rate in rounds {
                report.record(Row::new(group, server, Unit::PerSecond).charted(Some(group.to_owned())), rate);
            }
        }
        report.record(Row::new("reads", "sqlite", Unit::PerSecond), 9000.0);

        let svg = svg("Appends", &report.bars(), &["<R&D>".to_owned()]);
        let bars: Vec<_> = svg.lines().filter(|line| line.starts_with("<g ")).collect();
        assert_eq!(bars.len(), 3, "{svg}");
        let expected = [
            [">peer<", "width='400.0'", "M230.0 ", "H670.0", ">4,000<"],
            [">postgres<", "width='300.0'", "M330.0 ", "H480.0", ">3,000<"],
            [">peer<", "width='60.0'", "M180.0 ", "H200.0", ">600<"],
        ];
        for (bar, parts) in bars.iter().zip(expected) {
            assert!(parts.iter().all(|part| bar.contains(part)), "{bar} lacks one of {parts:?}");
        }
        for text in [">1 stream<", ">1,000 streams<", ">&lt;R&amp;D&gt;<"] {
            assert_eq!(svg.matches(text).count(), 1, "{text} in {svg}");
        }
    }
}
