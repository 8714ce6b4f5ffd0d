//! A list of paths, one to a line, in the order of the opens.

use anyhow::Context;
use foreread_text::{Line, has_extension, is_comment, is_path_header, trim, unquote};

use super::builder::{Access, Builder};
use super::lines::Lines;
use super::quoted;

/// More lines than this before the first path are no title.
const MAX_TITLE_LINES: usize = 8;

/// The path on the line, as an editor or a spreadsheet may have left it.
fn path_on(line: &Line) -> &[u8] {
    let end = line.text.iter().rposition(|byte| !b",; \t".contains(byte)).map_or(0, |last| last + 1);
    let text = &line.text[..end];
    if is_comment(text) { &[] } else { trim(unquote(text)) }
}

/// Whether the path has a directory, and whether it has an extension.
fn shape(path: &[u8]) -> (bool, bool) {
    (path.iter().any(|byte| b"/\\".contains(byte)), has_extension(path))
}

/// The number of the first line that is a path. A title is a leading line that is no file under the root, and
/// does not look as all the later lines do.
fn first_path(head: &[Line], builder: &Builder) -> u64 {
    let lines: Vec<&Line> = head.iter().filter(|line| !path_on(line).is_empty()).collect();
    let later = || lines[lines.len() / 2..].iter().map(|line| shape(path_on(line)));
    let (need_directory, need_extension) = (later().all(|shape| shape.0), later().all(|shape| shape.1));
    let later_have_spaces = lines[lines.len() / 2..].iter().any(|line| path_on(line).contains(&b' '));
    let is_path = |line: &&&Line| {
        let path = path_on(line);
        let (has_directory, has_extension) = shape(path);
        let is_prose = path.contains(&b' ') && !later_have_spaces;
        let is_alike = if need_extension { has_extension } else { has_directory || !need_directory };
        builder.exists(path).unwrap_or(false)
            || (is_alike && !(is_prose && has_directory != need_directory) && !is_path_header(path))
    };
    lines.iter().take(MAX_TITLE_LINES).find(is_path).map_or(0, |line| line.number)
}

pub fn read(head: &[Line], lines: &mut Lines, builder: &mut Builder) -> anyhow::Result<()> {
    let first = first_path(head, builder);
    while let Some(line) = lines.next()? {
        let path = path_on(line);
        if path.is_empty() {
            continue;
        } else if line.number < first {
            builder.warn(format!("line {}: {} is taken as a title", line.number, quoted(path)));
            continue;
        }
        builder.add_listed_open(path, Access::default()).with_context(|| format!("line {}", line.number))?;
    }
    Ok(())
}
