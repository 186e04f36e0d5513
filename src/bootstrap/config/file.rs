//! Reads the TOML file of settings.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use toml::{Table, Value};

use crate::types::error::{Error, Result, error, require};

const FORMAT_VERSION: &str = "1";
const MAX_BYTES: u64 = 1 << 20;

/// The keys and values in the file, as text. A key in the table `[BACKEND]` is returned as `BACKEND.NAME`.
pub(super) fn read(path: &Path) -> Result<Vec<(String, String)>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|cause| error!(InvalidArgument, "cannot be read: {cause}"))?;
    require!(bytes.len() as u64 <= MAX_BYTES, "is larger than the limit of 1 MiB");
    // `decode` drops a byte order mark, and switches to UTF-16 if that says so, as in files from PowerShell's `>`.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    require!(!is_malformed, "is not valid Unicode text; save it as UTF-8");
    require!(!text.contains('\0'), "has zero bytes, as UTF-16 and UTF-32 do; save it as UTF-8");
    let table: Table = text.parse().map_err(|cause| syntax_error(&text, &cause))?;

    let mut settings = Vec::new();
    for (key, value) in table {
        match value {
            // A table is named after a backend. `[anyccl]` is a heading that does not belong in the file.
            Value::Table(table) if !key.trim().eq_ignore_ascii_case("anyccl") => {
                for (name, value) in table {
                    let key = format!("{key}.{name}");
                    settings.push((key.clone(), as_text(&key, value, "a string, a number or a boolean")?));
                }
            }
            value => {
                let text = as_text(&key, value, "top-level `key = value` lines")?;
                if key.trim().eq_ignore_ascii_case("version") {
                    require!(
                        text.trim() == FORMAT_VERSION,
                        "has version = {text}; expected version = {FORMAT_VERSION}"
                    );
                } else {
                    settings.push((key, text));
                }
            }
        }
    }
    Ok(settings)
}

/// Gives the line's number but not its text, which the parser's own report quotes and which may hold the secret.
fn syntax_error(text: &str, cause: &toml::de::Error) -> Error {
    let index = text.bytes().take(cause.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
    let error = error!(InvalidArgument, "is not valid TOML: line {}: {}", index + 1, cause.message());
    // A line that is pasted from a web page may look right and still have a no-break space in it.
    let line = text.lines().nth(index).unwrap_or_default();
    match line.chars().find(|c| c.is_whitespace() && !c.is_ascii()) {
        Some(space) => error.noting(format_args!("replace U+{:04X} in that line with a plain space", u32::from(space))),
        None if line.contains('\\') => error.noting("put a Windows path in single quotes"),
        None => error,
    }
}

/// The value as an environment variable would hold it. `expected` completes the error for a list, a table or a date.
fn as_text(key: &str, value: Value, expected: &str) -> Result<String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        Value::Boolean(switch) => Ok(switch.to_string()),
        other => Err(error!(InvalidArgument, "{key} has type {}; expected {expected}", other.type_str())),
    }
}
