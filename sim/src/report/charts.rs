//! The report's charts, as SVG. No text of a user's goes into them.

use foreread_predictor::Served;
use foreread_proto::units::format_count;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
pub use plotters::style::RGBColor as Colour;

use super::timeline::Timeline;
use crate::{Policy, Run};

type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const SEA: Colour = Colour(0, 114, 178);
const AMBER: Colour = Colour(230, 159, 0);
const RUST: Colour = Colour(213, 94, 0);
const LEAF: Colour = Colour(0, 158, 115);
const ROSE: Colour = Colour(204, 121, 167);
const GREY: Colour = Colour(120, 120, 120);
const FONT: (&str, u32) = ("sans-serif", 15);
/// The axis of cache sizes ends here, a little past where the dataset fits. More room changes nothing.
pub const MAX_PERCENT: f64 = 120.0;

pub const SERVED: [(Served, &str, Colour); 3] =
    [(Served::Hit, "hit", SEA), (Served::Late, "late prefetch", AMBER), (Served::Miss, "miss", RUST)];

pub fn colour_of(policy: Policy) -> Colour {
    match policy {
        Policy::Foreread => SEA,
        Policy::None => GREY,
        Policy::Lru => RUST,
        Policy::NeverReplace => AMBER,
        Policy::Belady => ROSE,
        Policy::Oracle => LEAF,
    }
}

/// Each axis is its label and its highest value.
fn chart(
    size: (u32, u32),
    x: (&str, f64),
    y: (&str, f64),
    draw: impl FnOnce(&mut Chart) -> anyhow::Result<()>,
) -> anyhow::Result<String> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(10).margin_right(20).x_label_area_size(42).y_label_area_size(78);
        let mut chart = builder.build_cartesian_2d(0.0..x.1.max(1e-3), 0.0..y.1.max(1e-3))?;
        let number = |value: &f64| {
            if *value >= 1000.0 {
                format_count(*value as u64)
            } else {
                format!("{}", (value * 1e4).round() / 1e4)
            }
        };
        let mut mesh = chart.configure_mesh();
        mesh.x_desc(x.0)
            .y_desc(y.0)
            .label_style(FONT)
            .y_labels(6)
            .x_label_formatter(&number)
            .y_label_formatter(&number);
        mesh.disable_x_mesh().max_light_lines(0).bold_line_style(BLACK.mix(0.08)).axis_style(GREY).draw()?;
        draw(&mut chart)?;
        area.present()?;
    }
    Ok(svg.replacen("<svg ", &format!("<svg role=\"img\" aria-label=\"{} against {}\" ", y.0, x.0), 1))
}

pub fn percent_of_dataset(run: &Run, dataset_bytes: u64) -> f64 {
    run.cache_bytes as f64 / dataset_bytes.max(1) as f64 * 100.0
}

pub fn epoch_time(runs: &[Run], epoch: usize, dataset_bytes: u64) -> anyhow::Result<String> {
    let point =
        |run: &Run| (percent_of_dataset(run, dataset_bytes).min(MAX_PERCENT), run.epochs[epoch].seconds);
    let (right, top) = runs.iter().map(point).fold((0.0, 0.0), |most, (x, y)| (x.max(most.0), y.max(most.1)));
    let label = format!("epoch {}, seconds", epoch + 1);
    chart((550, 280), ("cache, percent of the dataset", right), (&label, top * 1.08), |chart| {
        // Thinner lines are drawn later, so that curves which coincide all show.
        let widths = [
            (Policy::Foreread, 6),
            (Policy::None, 6),
            (Policy::NeverReplace, 4),
            (Policy::Belady, 2),
            (Policy::Lru, 2),
            (Policy::Oracle, 2),
        ];
        for (policy, width) in widths {
            let points = || runs.iter().filter(|run| run.policy == policy).map(point);
            chart.draw_series(LineSeries::new(points(), colour_of(policy).stroke_width(width)))?;
            chart
                .draw_series(points().map(|at| Circle::new(at, 2 + width / 2, colour_of(policy).filled())))?;
        }
        Ok(())
    })
}

fn end_of(run: &Run) -> f64 {
    run.epochs.last().map_or(0.0, |epoch| epoch.start_seconds + epoch.seconds)
}

fn mark_events(chart: &mut Chart, run: &Run, top: f64) -> anyhow::Result<()> {
    let line = |at: f64, style| PathElement::new([(at, 0.0), (at, top)], style);
    chart.draw_series(run.epochs.iter().map(|epoch| line(epoch.start_seconds, GREY.stroke_width(1))))?;
    let lock_ons = || run.streams.iter().filter_map(|stream| stream.locked_at_seconds);
    chart.draw_series(lock_ons().map(|at| line(at, LEAF.stroke_width(2))))?;
    let label =
        |at| EmptyElement::at((at, top)) + Text::new("locked on", (6, 0), FONT.into_font().color(&LEAF));
    chart.draw_series(lock_ons().map(label))?;
    Ok(())
}

pub fn stalls(timeline: &Timeline, run: &Run) -> anyhow::Result<String> {
    let end = end_of(run);
    let points = || timeline.readers_waiting().filter(move |&(at, _)| at <= end);
    let top = points().map(|(_, waiting)| waiting).fold(1.0, f64::max) * 1.15;
    chart((1100, 190), ("seconds", end), ("readers waiting", top), |chart| {
        chart.draw_series(AreaSeries::new(points(), 0.0, RUST.mix(0.35)).border_style(RUST))?;
        mark_events(chart, run, top)
    })
}

pub fn opens(timeline: &Timeline, run: &Run) -> anyhow::Result<String> {
    let opens = timeline.opens();
    let top = opens.iter().map(|&(_, index, _)| index).fold(1.0, f64::max) * 1.12;
    chart((1100, 250), ("seconds", end_of(run)), ("file, in order of path", top), |chart| {
        for (kind, _, colour) in SERVED {
            let (radius, opacity) = if kind == Served::Hit { (1, 0.6) } else { (2, 1.0) };
            let dots = opens.iter().filter(|open| open.2 == kind);
            chart.draw_series(
                dots.map(|&(at, index, _)| Circle::new((at, index), radius, colour.mix(opacity).filled())),
            )?;
        }
        mark_events(chart, run, top)
    })
}
