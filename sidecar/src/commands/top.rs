//! `foreread top`: the status, redrawn each second. It is laid out for 80 by 24, and uses more if given.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use foreread_host::mount_table::{MountEntry, MountTable};
use foreread_proto::control::Stream;
use foreread_proto::units::format_count;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Wrap};
use ratatui::{DefaultTerminal, Frame};

use super::advice::advice;
use super::{verdict, wording};
use crate::cache_dir;
use crate::control::client::Client;
use crate::control::report::Report;

const REFRESH: Duration = Duration::from_secs(1);
const BAR_CELLS: usize = 20;
const HOTTEST_ROWS: usize = 5;

#[derive(Args)]
pub struct TopArgs {
    /// The mount point, or any path in the mount
    mountpoint: PathBuf,
}

impl TopArgs {
    pub fn run(self) -> anyhow::Result<()> {
        let (mount, _) = MountTable::read()?.find(&self.mountpoint)?;
        ensure!(io::stdout().is_terminal(), "top needs a terminal; use `foreread status` in scripts");
        // A signal must not leave the terminal in raw mode.
        let stop = Arc::new(AtomicBool::new(false));
        for signal in [libc::SIGTERM, libc::SIGINT] {
            signal_hook::flag::register(signal, stop.clone())?;
        }
        let mut terminal = ratatui::try_init().context("cannot take over the terminal")?;
        let outcome = watch(&mut terminal, &mount, &stop);
        let _ = ratatui::try_restore();
        outcome
    }
}

fn watch(terminal: &mut DefaultTerminal, mount: &MountEntry, stop: &AtomicBool) -> anyhow::Result<()> {
    let mut view = View::default();
    while !stop.load(Ordering::Relaxed) {
        ensure!(cache_dir::is_locked(mount.cache_dir()), "the mount has ended");
        // A fresh connection each time rides through a restart of the server.
        let report = || Client::connect(mount)?.report();
        view.report = report().or_else(|_| report())?;
        terminal.draw(|frame| view.draw(frame))?;
        if !event::poll(REFRESH)? {
            continue;
        }
        let Some(key) = event::read()?.as_key_press_event() else { continue };
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => break,
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => break,
            KeyCode::Up => view.first_job = view.first_job.saturating_sub(1),
            KeyCode::Down => view.first_job += 1,
            _ => {}
        }
    }
    Ok(())
}

#[derive(Default)]
struct View {
    report: Report,
    first_job: usize,
}

impl View {
    fn draw(&mut self, frame: &mut Frame) {
        let (report, status) = (&self.report, &self.report.status);
        self.first_job = self.first_job.min(status.streams.len().saturating_sub(1));
        let overview = overview(report);
        let hottest: Vec<Line> = (status.hottest.iter().take(HOTTEST_ROWS))
            .map(|file| format!("{:>8} {}", format_count(file.opens), file.path).into())
            .collect();
        let mut jobs: Vec<Line> = wording::remarks(status).into_iter().map(remark).collect();
        jobs.extend(advice(report).map(|advice| remark(("Advice", &advice))));
        jobs.extend(status.streams.iter().skip(self.first_job).flat_map(|stream| job(report, stream)));
        if status.streams.is_empty() {
            jobs.push("No job is reading.".dim().into());
        }

        // The most opened files get only the rows that the jobs leave. Each section has a row for its title.
        let spare = usize::from(frame.area().height).saturating_sub(overview.len() + jobs.len() + 1);
        let [top, middle, bottom] = Layout::vertical([
            Constraint::Length(overview.len() as u16),
            Constraint::Fill(1),
            Constraint::Length((hottest.len() + 1).min(spare) as u16),
        ])
        .areas(frame.area());

        let section = |title: String| Block::new().borders(Borders::TOP).title(title.bold());
        let keys = Line::from(" ↑↓ scroll, q quits").right_aligned();
        let jobs_block = section(format!("Jobs: {} ", status.streams.len())).title(keys);
        frame.render_widget(Paragraph::new(overview), top);
        frame.render_widget(Paragraph::new(jobs).wrap(Wrap { trim: false }).block(jobs_block), middle);
        frame.render_widget(Paragraph::new(hottest).block(section("Most opened ".into())), bottom);
    }
}

fn overview(report: &Report) -> Vec<Line<'static>> {
    let status = &report.status;
    let plan = status.plan.clone().unwrap_or_default();
    let label = |text: &str| format!("{text:<9}").bold();
    let fill = |used: u64, size: u64| bar(used as f64 / size.max(1) as f64);
    let mut lines = vec![label("Mount") + wording::heading(status).into()];
    lines.extend(verdict::figures(report).into_iter().map(|(name, text)| label(name) + text.into()));
    lines.extend([
        label("Source") + wording::source(status).into(),
        label("Cache") + fill(plan.disk_bytes, status.cache_size) + Span::raw(wording::cache(status)),
        label("Memory") + fill(plan.memory_bytes, status.memory) + Span::raw(wording::memory(status)),
    ]);
    lines
}

fn job<'a>(report: &Report, stream: &'a Stream) -> Vec<Line<'a>> {
    let colour = if stream.locked_at_seconds.is_some() { Color::Green } else { Color::Reset };
    let mut lines = vec![
        wording::dataset(stream).bold().into(),
        stream.sentence.as_str().fg(colour).into(),
        stream.progress.map(bar).unwrap_or_default() + wording::epoch(stream).into(),
    ];
    lines.extend(wording::earlier_epochs(report, stream).map(Line::from));
    lines.extend(wording::why_slow(stream).map(|cause| remark(("Slow", cause))));
    lines.push(Line::default());
    lines
}

fn remark((label, text): (&str, &str)) -> Line<'static> {
    let colour = match label {
        "Problem" => Color::Red,
        "Slow" | "Advice" => Color::Yellow,
        _ => Color::Reset,
    };
    format!("{label}: {text}").fg(colour).into()
}

fn bar(share: f64) -> Span<'static> {
    let full = (share.clamp(0.0, 1.0) * BAR_CELLS as f64).round() as usize;
    format!("{}{} ", "█".repeat(full), "░".repeat(BAR_CELLS - full)).cyan()
}

#[cfg(test)]
mod tests {
    use foreread_proto::control::{Epoch, HotFile, Status, Usage};
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn screen(width: u16, height: u16) -> String {
        let stream = |root: &str, cause: &str| Stream {
            root: root.into(),
            sentence: "shuffled by torch with seed 42".into(),
            epoch: Some(Epoch { number: 1, ..Epoch::default() }),
            progress: Some(0.5),
            bottleneck: Some(cause.into()),
            ..Stream::default()
        };
        let status = Status {
            streams: vec![stream("coco", "bandwidth"), stream("faces", "cache_too_small")],
            problems: vec!["the cache disk is full".into()],
            hottest: vec![HotFile { path: "labels.csv".into(), opens: 1234 }; 10],
            uptime_seconds: 60.0,
            ..Status::default()
        };
        let usage = Usage { write_wait_seconds: 30.0, call_wait_seconds: Some(2.0), ..Usage::default() };
        let report = Report { status, usage };
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| View { report, first_job: 0 }.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn two_slow_jobs_and_a_problem_fit_a_small_terminal() {
        let screen = screen(80, 24);
        for text in ["coco", "at 50%", "come late", "faces", "too small", "disk is full", "1,234 labels.csv"]
        {
            assert!(screen.contains(text), "no {text} in\n{screen}");
        }
    }

    #[test]
    fn the_verdict_is_on_the_screen() {
        let screen = screen(80, 24);
        assert!(screen.contains("30 s for writes") && screen.contains("Advice: writes wait"), "{screen}");
        assert!(screen.contains("about 2 s in the mount itself"), "{screen}");
    }

    #[test]
    fn a_tiny_terminal_shows_what_fits() {
        assert!(screen(12, 3).contains("Mount"));
    }
}
