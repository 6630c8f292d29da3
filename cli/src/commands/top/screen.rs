//! The full-screen terminal, which is restored on drop.

use std::{
    fs::File,
    io::{self, Write},
    thread,
};

use crossterm::{
    cursor,
    event::{self, Event, KeyCode, KeyEvent, KeyModifiers},
    execute, queue,
    style::{Attribute, Color, Print, SetAttribute, SetForegroundColor},
    terminal::{self, Clear, ClearType},
};
use tokio::sync::mpsc;

use super::view::{Line, Tone};
use crate::output;

pub(super) struct Screen {
    out: File,
    /// The thread that reads the keyboard closes this channel when the user quits.
    resizes: mpsc::Receiver<()>,
    has_colour: bool,
}

impl Screen {
    pub(super) fn enter() -> io::Result<Self> {
        let (resized, resizes) = mpsc::channel(1);
        let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let mut screen = Self { out: output::results()?, resizes, has_colour };
        terminal::enable_raw_mode()?;
        execute!(
            screen.out,
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        thread::Builder::new().name("keys".into()).spawn(move || {
            while let Ok(event) = event::read() {
                match event {
                    Event::Key(key) if is_quit(key) => return,
                    Event::Resize(..) => drop(resized.try_send(())),
                    _ => {}
                }
            }
        })?;
        Ok(screen)
    }

    pub(super) fn rows(&self) -> usize {
        terminal::size().ok().filter(|&(_, rows)| rows > 0).map_or(24, |(_, rows)| rows.into())
    }

    /// Returns false once the user has quit.
    pub(super) async fn wait_for_resize(&mut self) -> bool {
        self.resizes.recv().await.is_some()
    }

    pub(super) fn show(&mut self, lines: &[Line]) -> io::Result<()> {
        let mut frame = Vec::new();
        let rows = self.rows();
        for row in 0..rows {
            queue!(frame, cursor::MoveTo(0, row as u16), Clear(ClearType::CurrentLine))?;
            let Some(line) = lines.get(row) else { continue };
            match line.tone {
                Tone::Head => queue!(frame, SetAttribute(Attribute::Bold))?,
                Tone::Bad if self.has_colour => queue!(frame, SetForegroundColor(Color::Red))?,
                Tone::Bad | Tone::Plain => {}
            }
            queue!(frame, Print(&line.text), SetAttribute(Attribute::Reset))?;
        }
        self.out.write_all(&frame)
    }
}

fn is_quit(key: KeyEvent) -> bool {
    let is_ctrl_c = key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
    is_ctrl_c || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            self.out,
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}
