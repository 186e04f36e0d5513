//! Draws time and bus bandwidth against size.

use anyhow::Result;
use plotters::prelude::*;

use super::measure::Row;

/// The label of a size, given its logarithm to base 2, which is what the axis plots.
fn size_label(exponent: &f64) -> String {
    let exponent = exponent.round() as u32;
    format!("{} {}", 1u64 << (exponent % 10), ["B", "KiB", "MiB", "GiB", "TiB"][exponent as usize / 10])
}

pub fn draw(rows: &[Row]) -> Result<String> {
    let x = |row: &Row| (row.bytes.max(1) as f64).log2();
    let extent = |value: &dyn Fn(&Row) -> f64| {
        rows.iter().map(value).fold((f64::MAX, f64::MIN), |(least, most), value| (least.min(value), most.max(value)))
    };
    let (smallest, largest) = extent(&x);
    let sizes = smallest.floor()..largest.ceil().max(smallest.floor() + 1.0);
    let ticks = ((sizes.end - sizes.start) as usize + 1).min(10);
    let log_time = |row: &Row| row.time_us.max(1e-3).log10();
    let (fastest, slowest) = extent(&log_time);
    let times = fastest.floor()..slowest.ceil().max(fastest.floor() + 1.0);
    let speeds = 0.0..(extent(&|row| row.busbw_gbs).1 * 1.1).max(0.01);

    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (1200, 500)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (left, right) = canvas.split_horizontally(600);
    let ranks = rows.first().map_or(0, |row| row.ranks);
    for (area, is_time, range) in [(left, true, times), (right, false, speeds)] {
        let (title, unit) = if is_time { ("Time", "microseconds") } else { ("Bus bandwidth", "GB/s") };
        let y_ticks = if is_time { (range.end - range.start) as usize + 1 } else { 10 };
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("{title}, {ranks} ranks"), ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(45)
            .y_label_area_size(70)
            .build_cartesian_2d(sizes.clone(), range)?;
        let y_label = |y: &f64| {
            if is_time { format!("{}", 10f64.powi(y.round() as i32) as f32) } else { format!("{}", *y as f32) }
        };
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(ticks).y_labels(y_ticks).max_light_lines(0).label_style(("sans-serif", 14));
        mesh.x_label_formatter(&size_label).y_label_formatter(&y_label).x_desc("size").y_desc(unit).draw()?;
        for (index, series) in rows.chunk_by(|a, b| a.series() == b.series()).enumerate() {
            let style = Palette99::pick(index).stroke_width(2);
            let points = series.iter().map(|row| (x(row), if is_time { log_time(row) } else { row.busbw_gbs }));
            chart
                .draw_series(LineSeries::new(points, style.filled()).point_size(2))?
                .label(series[0].series())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if is_time {
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::UpperLeft)
                .label_font(("sans-serif", 14))
                .background_style(WHITE.mix(0.8))
                .draw()?;
        }
    }
    canvas.present()?;
    drop(canvas);
    Ok(svg)
}
